// Package differential compares limitry/rate with golang.org/x/time/rate, through their public
// APIs.
package differential

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os/exec"
	"reflect"
	"regexp"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	xrate "golang.org/x/time/rate"

	"limitry/rate"
)

func TestExportedNamesAndSignaturesMatch(t *testing.T) {
	listDeclarations := func(path string) []string {
		text, err := exec.Command("go", "doc", "-short", path).Output()
		if err != nil {
			t.Fatal(err)
		}
		return regexp.MustCompile(`(const|var|func|type) \w+`).FindAllString(string(text), -1)
	}
	if limitryValue, originalValue := listDeclarations("limitry/rate"), listDeclarations("golang.org/x/time/rate"); len(originalValue) < 8 || !slices.Equal(limitryValue, originalValue) {
		t.Errorf("ours are %v, theirs are %v", limitryValue, originalValue)
	}
	listMembers := func(value any) (all []string) {
		for method := range reflect.TypeOf(value).Methods() {
			all = append(all, fmt.Sprint(method.Name, method.Type))
		}
		for field := range reflect.TypeOf(value).Elem().Fields() {
			if field.IsExported() {
				all = append(all, fmt.Sprint(field.Name, field.Type))
			}
		}
		return all
	}
	for _, pair := range [][2]any{
		{new(rate.Limiter), new(xrate.Limiter)}, {new(rate.Reservation), new(xrate.Reservation)}, {new(rate.Sometimes), new(xrate.Sometimes)},
	} {
		if limitryValue, originalValue := listMembers(pair[0]), listMembers(pair[1]); !slices.Equal(limitryValue, originalValue) {
			t.Errorf("ours are %v, theirs are %v", limitryValue, originalValue)
		}
	}
	for _, interval := range []time.Duration{-1, 0, 1, 7 * time.Millisecond, rate.InfDuration} {
		if float64(rate.Every(interval)) != float64(xrate.Every(interval)) {
			t.Errorf("Every(%v) differs", interval)
		}
	}
}

func TestRandomSequencesAgree(t *testing.T) {
	startTimes := []time.Time{time.Now(), time.Unix(0, 0), time.Time{}.Add(time.Hour), time.Date(2500, 1, 1, 0, 0, 0, 0, time.UTC)}
	compared := 0
	for seed := range uint64(1000) {
		rng := rand.New(rand.NewPCG(seed, 0))
		randomLimit := func() float64 {
			return []float64{1, 8, 10, 1 / 3.0, 1000 / 7.0, 0.01 + 50*rng.Float64()}[rng.IntN(6)]
		}
		now, first, burst := startTimes[seed%4], randomLimit(), rng.IntN(10)
		limitryValue, originalValue := rate.NewLimiter(rate.Limit(first), burst), xrate.NewLimiter(xrate.Limit(first), burst)
		for step := range 100 {
			expectClose := func(name string, actual, expected, tolerance float64) {
				t.Helper()
				compared++
				if !(math.Abs(actual-expected) <= tolerance) {
					t.Fatalf("seed %d, step %d: %s is %v, and %v in the original", seed, step, name, actual, expected)
				}
			}
			now = now.Add(time.Duration(rng.IntN(2) * rng.IntN(int(3e9/originalValue.Limit()))))
			n, action := rng.IntN(originalValue.Burst()+2), rng.IntN(8)
			if action > 4 {
				n -= rng.IntN(2)
			}
			later := now.Add(time.Duration(rng.IntN(1e9)))
			expectClose("TokensAt", limitryValue.TokensAt(later), originalValue.TokensAt(later), 1e-4)
			// Floating-point rounding may decide either way when n almost equals the available
			// tokens.
			if difference := math.Abs(originalValue.TokensAt(now) - float64(n)); difference > 0 && difference < 1e-4 {
				continue
			}
			switch action {
			case 0:
				next := randomLimit()
				limitryValue.SetLimitAt(now, rate.Limit(next))
				originalValue.SetLimitAt(now, xrate.Limit(next))
			case 1:
				next := rng.IntN(10)
				limitryValue.SetBurstAt(now, next)
				originalValue.SetBurstAt(now, next)
			case 2, 3, 4:
				actual, expected := limitryValue.ReserveN(now, n), originalValue.ReserveN(now, n)
				expectClose("the delay", actual.DelayFrom(now).Seconds(), expected.DelayFrom(now).Seconds(), 1e-4/float64(originalValue.Limit()))
				if actual.OK() != expected.OK() {
					t.Fatalf("seed %d, step %d: OK differs", seed, step)
				}
				if rng.IntN(2) == 0 {
					now = now.Add(time.Duration(rng.IntN(2) * rng.IntN(1e9)))
					actual.CancelAt(now)
					expected.CancelAt(now)
				}
			default:
				if limitryValue.AllowN(now, n) != originalValue.AllowN(now, n) {
					t.Fatalf("seed %d, step %d: AllowN(%d) differs", seed, step, n)
				}
			}
			expectClose("Limit", float64(limitryValue.Limit()), float64(originalValue.Limit()), 0)
			expectClose("Burst", float64(limitryValue.Burst()), float64(originalValue.Burst()), 0)
		}
	}
	if compared < 250_000 {
		t.Errorf("%d values were compared, expected at least 250000", compared)
	}
}

// limiter is what the two packages' limiters have in common.
type limiter interface {
	Allow() bool
	AllowN(time.Time, int) bool
	WaitN(context.Context, int) error
	SetBurst(int)
	Tokens() float64
}

func TestEdgeCasesAgreeOnTheRealClock(t *testing.T) {
	timeoutCtx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	cancelledCtx, cancelNow := context.WithCancel(t.Context())
	cancelNow()
	runScenario := func(l limiter) string {
		transcript := fmt.Sprint(l.WaitN(cancelledCtx, 0), l.Allow(), l.WaitN(timeoutCtx, 9), l.WaitN(timeoutCtx, 1), l.Allow(), l.WaitN(timeoutCtx, 1), l.AllowN(time.Now(), 0))
		l.SetBurst(5)
		return fmt.Sprint(transcript, l.Allow(), math.Round(l.Tokens()))
	}
	for _, pair := range [][2]limiter{
		{new(rate.Limiter), new(xrate.Limiter)},
		{rate.NewLimiter(0, 2), xrate.NewLimiter(0, 2)},
		{rate.NewLimiter(-1, 9), xrate.NewLimiter(-1, 9)},
		{rate.NewLimiter(rate.Every(time.Hour), 2), xrate.NewLimiter(xrate.Every(time.Hour), 2)},
		{rate.NewLimiter(rate.Inf, 0), xrate.NewLimiter(xrate.Inf, 0)},
	} {
		if actual, expected := runScenario(pair[0]), runScenario(pair[1]); actual != expected {
			t.Errorf("ours:   %s\ntheirs: %s", actual, expected)
		}
	}
}

func TestSynctestsClockIsFollowed(t *testing.T) {
	runScenario := func(l limiter) (transcript string) {
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			for range 10 {
				transcript += fmt.Sprint(l.WaitN(t.Context(), 1), time.Since(start))
			}
			transcript += fmt.Sprint(l.Allow(), l.Tokens())
			time.Sleep(time.Second)
			transcript += fmt.Sprint(l.Tokens(), l.Allow(), l.Allow())
		})
		return transcript
	}
	if actual, expected := runScenario(rate.NewLimiter(1, 1)), runScenario(xrate.NewLimiter(1, 1)); actual != expected {
		t.Errorf("ours:   %s\ntheirs: %s", actual, expected)
	}
}

func TestARefusalDoesNotAdvanceTheClock(t *testing.T) {
	start := time.Now().Add(-2 * time.Minute)
	timeoutCtx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	canReserve := func(l limiter, at time.Time, n int) bool {
		if limitryValue, ok := l.(*rate.Limiter); ok {
			return limitryValue.ReserveN(at, n).OK()
		}
		return l.(*xrate.Limiter).ReserveN(at, n).OK()
	}
	for name, refused := range map[string]func(limiter) bool{
		"above the burst": func(l limiter) bool { return l.AllowN(start.Add(time.Hour), 1001) },
		"too soon":        func(l limiter) bool { return l.AllowN(start.Add(time.Minute), 1000) },
		"a reservation":   func(l limiter) bool { return canReserve(l, start.Add(time.Hour), 1001) },
		"a wait":          func(l limiter) bool { return l.WaitN(timeoutCtx, 1000) == nil },
	} {
		runScenario := func(l limiter) string {
			transcript := fmt.Sprint(l.AllowN(start.Add(time.Hour), 1001), l.AllowN(start, 1000), refused(l))
			for _, seconds := range []time.Duration{0, 1, 1, 2} {
				transcript += fmt.Sprint(" ", l.AllowN(start.Add(seconds*time.Second), 1))
			}
			return transcript
		}
		if actual, expected := runScenario(rate.NewLimiter(1, 1000)), runScenario(xrate.NewLimiter(1, 1000)); actual != expected {
			t.Errorf("%s\nours:   %s\ntheirs: %s", name, actual, expected)
		}
	}
}

func TestSometimesAgrees(t *testing.T) {
	for _, interval := range []time.Duration{0, time.Hour} {
		for settings := range 16 {
			first, every := settings%4, settings/4
			limitryValue, originalValue := rate.Sometimes{First: first, Every: every, Interval: interval}, xrate.Sometimes{First: first, Every: every, Interval: interval}
			var actual, expected []int
			for call := range 10 {
				limitryValue.Do(func() { actual = append(actual, call) })
				originalValue.Do(func() { expected = append(expected, call) })
			}
			if !slices.Equal(actual, expected) {
				t.Errorf("First %d, Every %d: got %v, expected %v", first, every, actual, expected)
			}
		}
	}
}

func TestAStaleTimeAddsTokensOnlyInTheOriginal(t *testing.T) {
	countAdmitted := func(l limiter) (count int) {
		for call := range 100 {
			if l.AllowN(time.Unix(int64(100-10*(call%2)), 0), 1) {
				count++
			}
		}
		return count
	}
	if limitryValue, originalValue := countAdmitted(rate.NewLimiter(1, 10)), countAdmitted(xrate.NewLimiter(1, 10)); limitryValue != 10 || originalValue != 100 {
		t.Errorf("%d and %d passed", limitryValue, originalValue)
	}
}

func TestOtherDeliberateDifferences(t *testing.T) {
	now := time.Unix(0, 0)
	queue := rate.NewLimiter(1, 5)
	queue.AllowN(now, 5)
	middle := queue.ReserveN(now, 5)
	queue.ReserveN(now, 1)
	middle.CancelAt(now)
	if queue.TokensAt(now) != -6 {
		t.Errorf("a cancel in mid-queue left %v", queue.TokensAt(now))
	}
	if zeroRate := rate.NewLimiter(0, 1); !zeroRate.Allow() || zeroRate.Reserve().OK() {
		t.Error("a limiter with a limit of 0 reserved more than its burst")
	}
	for _, limit := range []float64{math.NaN(), math.Inf(-1), 1e-300, 1e-8, math.Pi, 1e300, math.Inf(1)} {
		for _, burst := range []int{math.MinInt, 1, math.MaxInt} {
			l := rate.NewLimiter(rate.Limit(limit), burst)
			if l.Allow() != (burst > 0) || l.Burst() != burst {
				t.Errorf("limit %v, burst %d", limit, burst)
			}
		}
	}
	jumpingLimiter := rate.NewLimiter(1, 1)
	today := time.Now()
	if !jumpingLimiter.AllowN(time.Time{}, 1) || !jumpingLimiter.AllowN(today, 1) || jumpingLimiter.AllowN(today, 1) || !jumpingLimiter.AllowN(today.Add(time.Second), 1) {
		t.Error("the limiter decided wrongly after a jump from the zero time")
	}
}

func TestSetLimitLosesNoTokensAndDoesNotAnchorTheClock(t *testing.T) {
	l, now := rate.NewLimiter(1, 1), time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC)
	l.SetLimit(10)
	for range 50 {
		now = now.Add(time.Second)
		if !l.AllowN(now, 1) {
			t.Fatalf("refused at %v", now)
		}
		waiting := l.ReserveN(now, 1)
		l.SetLimitAt(now, l.Limit()+1)
		waiting.CancelAt(now)
		waiting.CancelAt(now)
		if math.Abs(l.TokensAt(now)) > 1e-6 {
			t.Fatalf("%v tokens", l.TokensAt(now))
		}
	}
}

func TestWaitSleepsAndCancels(t *testing.T) {
	l, start := rate.NewLimiter(200, 1), time.Now()
	for i := range 6 {
		if err := l.Wait(t.Context()); err != nil {
			t.Fatal(err)
		}
		if i == 2 {
			l.AllowN(time.Now(), 0)
		}
	}
	if elapsed := time.Since(start); elapsed < 24*time.Millisecond {
		t.Errorf("6 waits took %v, expected at least 24ms", elapsed)
	}
	slow := rate.NewLimiter(rate.Every(time.Hour), 1)
	slow.Allow()
	ctx, cancel := context.WithCancel(t.Context())
	time.AfterFunc(5*time.Millisecond, cancel)
	if err := slow.Wait(ctx); !errors.Is(err, context.Canceled) || slow.Tokens() < 0 {
		t.Errorf("%v, with %v tokens", err, slow.Tokens())
	}
}

func TestGoroutinesAdmitExactlyTheBurst(t *testing.T) {
	l := rate.NewLimiter(0, 5000)
	var admitted atomic.Int64
	var group sync.WaitGroup
	for i := range 8 {
		group.Go(func() {
			for call := range 1000 {
				if call%100 == 99 {
					l.SetBurst(5000 + i)
				}
				if (i == 0 && call > 500 && l.AllowN(time.Now(), 1)) || l.Allow() {
					admitted.Add(1)
				}
			}
		})
	}
	group.Wait()
	if admitted.Load() != 5000 {
		t.Errorf("%d calls were admitted, expected 5000", admitted.Load())
	}
}
