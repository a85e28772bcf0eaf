package limitry_test

import (
	"errors"
	"net/netip"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"limitry"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func expectDecision(
	t *testing.T,
	actual limitry.Decision,
	verdict limitry.Verdict,
	remaining uint64,
	wait time.Duration,
) {
	t.Helper()
	if actual.Verdict() != verdict || actual.Remaining() != remaining || actual.Delay()+actual.RetryAfter() != wait {
		t.Errorf("got %v, %d left, wait %v; expected %v, %d left, wait %v",
			actual.Verdict(), actual.Remaining(), actual.Delay()+actual.RetryAfter(), verdict, remaining, wait)
	}
	if expected := verdict == limitry.Allow || verdict == limitry.Delay; actual.Allowed() != expected {
		t.Errorf("Allowed() is %v for %v", actual.Allowed(), verdict)
	}
}

func TestTypedRules(t *testing.T) {
	for _, c := range []struct {
		rule        limitry.Rule
		second      limitry.Verdict
		delay, wait time.Duration
	}{
		{limitry.TokenBucket(1, 90*time.Minute, 2), limitry.Allow, 0, 90 * time.Minute},
		{limitry.TokenBucket(1, 1500*time.Nanosecond, 2), limitry.Allow, 0, 1500},
		{limitry.LeakyBucket(10, time.Second, 2), limitry.Delay, 100 * time.Millisecond, 100 * time.Millisecond},
		{limitry.FixedWindow(2, 24*time.Hour, 8*time.Hour), limitry.Allow, 0, 16 * time.Hour},
		{limitry.FixedWindow(2, 24*time.Hour, -30*time.Minute), limitry.Allow, 0, 30 * time.Minute},
		{limitry.SlidingWindow(2, 5*time.Second, 5), limitry.Allow, 0, 6 * time.Second},
	} {
		t.Run(string(c.rule), func(t *testing.T) {
			clock := limitry.NewManualClock()
			limiter := must(limitry.NewLimiter(c.rule, limitry.WithClock(clock)))
			expectDecision(t, limiter.CheckN(3), limitry.Never, 2, 0)
			expectDecision(t, limiter.Check(), limitry.Allow, 1, 0)
			expectDecision(t, limiter.Check(), c.second, 0, c.delay)
			expectDecision(t, limiter.Check(), limitry.Deny, 0, c.wait)
			clock.Advance(c.wait)
			if !limiter.Check().Allowed() || !clock.Now().Equal(time.Unix(0, int64(c.wait))) {
				t.Errorf("refused at %v", clock.Now())
			}
		})
	}
}

func TestErrorsForInvalidRulesNameTheCause(t *testing.T) {
	for rule, word := range map[limitry.Rule]string{
		"token-bucket 5/fortnight":              "fortnight",
		"token-bucket 5/s\x00 burst 1":          "NUL",
		"":                                      "algorithm",
		limitry.TokenBucket(5, -time.Second, 5): "-1s",
		limitry.FixedWindow(5, time.Hour, 1500e6):   "1.5s",
		limitry.SlidingWindow(5, time.Second, -100): "-100",
	} {
		limiter, err := limitry.NewKeyedLimiter(rule)
		if limiter != nil || !errors.Is(err, limitry.ErrRule) || !strings.Contains(err.Error(), word) {
			t.Errorf("%q gave %v", rule, err)
		}
	}
	for _, option := range []limitry.Option{limitry.WithMaxKeys(0), limitry.WithClock(nil), limitry.WithClock(&limitry.ManualClock{})} {
		if _, err := limitry.NewKeyedLimiter("token-bucket 5/s", option); err == nil {
			t.Error("a bad option was accepted")
		}
	}
}

func TestKindsOfKey(t *testing.T) {
	limiter := must(limitry.NewKeyedLimiter("token-bucket 0/s burst 1", limitry.WithMaxKeys(5)))
	address := func(text string) limitry.Key { return limitry.Address(netip.MustParseAddr(text)) }
	for _, same := range [][2]limitry.Key{
		{limitry.Text("1"), limitry.Bytes([]byte("1"))},
		{limitry.Text(""), limitry.Bytes(nil)},
		{limitry.Integer(1), limitry.Integer(1)},
		{address("0.0.0.1"), address("::ffff:0.0.0.1")},
		{address("fe80::1"), address("fe80::1%lo")},
	} {
		expectDecision(t, limiter.Check(same[0]), limitry.Allow, 0, 0)
		expectDecision(t, limiter.Check(same[1]), limitry.Never, 0, 0)
	}
	expectDecision(t, limiter.Check(limitry.Text("one too many")), limitry.Allow, 0, 0)
	expectDecision(t, limiter.Check(limitry.Text("one too many")), limitry.Full, 0, 0)
	expectDecision(t, limiter.Check(limitry.Address(netip.Addr{})), limitry.Invalid, 0, 0)
	if limiter.KeyCount() != 5 || limiter.MemoryBytes() == 0 {
		t.Errorf("%d keys in %d bytes", limiter.KeyCount(), limiter.MemoryBytes())
	}
}

func TestZeroValuesRefuse(t *testing.T) {
	expectDecision(t, new(limitry.Limiter).Check(), limitry.Invalid, 0, 0)
	expectDecision(t, (*limitry.Limiter)(nil).Peek(), limitry.Invalid, 0, 0)
	expectDecision(t, new(limitry.KeyedLimiter).Check(limitry.Key{}), limitry.Invalid, 0, 0)
}

func isRaceBuild() bool {
	info, _ := debug.ReadBuildInfo()
	return slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

func TestChecksDoNotAllocate(t *testing.T) {
	single := must(limitry.NewLimiter("token-bucket 1/h burst 10"))
	keyed := must(limitry.NewKeyedLimiter("sliding-window 10/h"))
	address := netip.MustParseAddr("192.0.2.1")
	allocations := testing.AllocsPerRun(100, func() {
		var onStack [8]byte
		single.Check()
		keyed.Check(limitry.Bytes(onStack[:]))
		keyed.Check(limitry.Text("carol"))
		keyed.Check(limitry.Address(address))
		keyed.Peek(limitry.Bytes(onStack[:]))
		keyed.Refund(alice, 1)
		_ = keyed.Wait(t.Context(), alice)
		limitry.CheckAll(single.Claim(1), keyed.Claim(limitry.Text("bob"), 1))
		keyed.CheckBatch(make([]limitry.Decision, 0, 2), []limitry.Key{limitry.Integer(1), {}})
	})
	// The race detector empties pools at random, and a new group of claims takes a few allocations.
	if allocations != 0 && !(isRaceBuild() && allocations < 3) {
		t.Errorf("%v allocations", allocations)
	}
}

func TestGoroutinesAdmitExactlyTheLimitUnderCollections(t *testing.T) {
	const keyCount, burst = 500, 7
	// Only a copy of the limiter stays reachable, and the clock is dropped immediately.
	limiter := *must(limitry.NewKeyedLimiter(limitry.TokenBucket(1, time.Second, burst), limitry.WithClock(limitry.NewManualClock())))
	var admitted atomic.Int64
	var group sync.WaitGroup
	for range 16 {
		group.Go(func() {
			runtime.GC()
			for key := range uint64(keyCount) {
				if limiter.Check(limitry.Integer(key)).Allowed() {
					admitted.Add(1)
				}
			}
		})
	}
	group.Wait()
	if admitted.Load() != keyCount*burst {
		t.Errorf("%d admitted, expected %d", admitted.Load(), keyCount*burst)
	}
}
