package limitry_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"log/slog"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"limitry"
	"limitry/rate"
)

func newGuard(adjust func(*limitry.GuardSettings), options ...limitry.Option) *limitry.Guard {
	settings := limitry.DefaultGuardSettings()
	adjust(&settings)
	return must(limitry.NewGuard(settings, options...))
}

func newWork(value int, err error) func(context.Context) (int, error) {
	return func(context.Context) (int, error) { return value, err }
}

func returnNine(context.Context, error) (int, error) { return 9, nil }

func waitUntilIdle(guard *limitry.Guard) {
	for guard.Snapshot().InFlight > 0 {
		runtime.Gosched()
	}
}

func TestEveryOutcomeIsCountedAndOnlyErrorsFallBack(t *testing.T) {
	for _, inline := range []bool{false, true} {
		clock := limitry.NewManualClock()
		var cancel context.CancelFunc
		for _, c := range []struct {
			work    func(context.Context) (int, error)
			outcome limitry.Outcome
			value   int
			err     error
		}{
			{newWork(1, nil), limitry.Success, 1, nil},
			{newWork(1, io.EOF), limitry.Failure, 9, nil},
			{func(context.Context) (int, error) { panic("boom") }, limitry.Failure, 9, nil},
			{func(context.Context) (int, error) { clock.Advance(time.Hour); return 1, nil }, limitry.Timeout, 9, nil},
			{newWork(1, limitry.BadRequest(io.EOF)), limitry.WasBadRequest, 0, io.EOF},
			{func(ctx context.Context) (int, error) { cancel(); return 1, ctx.Err() }, limitry.Cancelled, 0, context.Canceled},
		} {
			outcomes := make(chan limitry.Outcome, 2)
			guard := newGuard(func(s *limitry.GuardSettings) { s.Inline, s.Timeout = inline, time.Hour },
				limitry.WithClock(clock), limitry.WithListener(func(e limitry.Event) { outcomes <- e.Outcome }))
			ctx, cancelCall := context.WithCancel(t.Context())
			cancel = cancelCall
			value, err := limitry.Submit(ctx, guard, c.work, returnNine).Collect()
			cancelCall()
			waitUntilIdle(guard)
			if value != c.value || !errors.Is(err, c.err) || <-outcomes != c.outcome || guard.Snapshot().Counts[c.outcome] != 1 {
				t.Errorf("%v, inline %v: got %d, %v and %v", c.outcome, inline, value, err, guard.Snapshot())
			}
		}
	}
}

func TestAGuardErrorHasItsOutcomeAndCause(t *testing.T) {
	guard := newGuard(func(s *limitry.GuardSettings) { s.MaxFallbacks, s.Breaker.MinCalls = 1, 4 })
	var failure *limitry.GuardError
	_, err := limitry.Do(t.Context(), guard, newWork(0, io.EOF), func(ctx context.Context, cause error) (int, error) {
		if _, err := limitry.Do(ctx, guard, newWork(0, io.EOF), returnNine); !errors.Is(err, limitry.ErrRejected) || !errors.Is(cause, io.EOF) {
			t.Errorf("%v, after %v", err, cause)
		}
		return 0, io.ErrClosedPipe
	})
	if !errors.As(err, &failure) || failure.Outcome != limitry.Failure || !errors.Is(err, io.EOF) || !errors.Is(err, io.ErrClosedPipe) {
		t.Errorf("%v", err)
	}
	for _, work := range []func(context.Context) (int, error){
		func(context.Context) (int, error) { panic("boom") },
		func(context.Context) (int, error) { runtime.Goexit(); return 0, nil },
	} {
		if _, err := limitry.Do(t.Context(), guard, work, nil); !errors.As(err, new(*limitry.PanicError)) {
			t.Errorf("%v", err)
		}
	}
	if _, err := limitry.Do(t.Context(), guard, newWork(1, nil), nil); !errors.Is(err, limitry.ErrOpen) {
		t.Errorf("%v", err)
	}
	if _, err := limitry.Do(t.Context(), nil, newWork(1, nil), returnNine); !errors.Is(err, limitry.ErrClosed) {
		t.Errorf("%v", err)
	}
}

func TestWhicheverDeadlineComesFirstDecidesTheOutcome(t *testing.T) {
	for _, c := range []struct {
		guard, caller, overrun time.Duration
		expected               limitry.Outcome
	}{
		{time.Hour, time.Millisecond, 0, limitry.Cancelled},
		{time.Millisecond, 50 * time.Millisecond, 60 * time.Millisecond, limitry.Timeout},
	} {
		guard := newGuard(func(s *limitry.GuardSettings) { s.Inline, s.Timeout = true, c.guard })
		for range 3 {
			ctx, cancel := context.WithTimeout(t.Context(), c.caller)
			_, _ = limitry.Do(ctx, guard, func(ctx context.Context) (int, error) {
				for deadline, _ := ctx.Deadline(); time.Since(deadline) < c.overrun; {
				}
				return 0, io.EOF
			}, nil)
			cancel()
		}
		if counts := guard.Snapshot().Counts; counts[c.expected] == 0 || counts[limitry.Failure] > 0 {
			t.Errorf("expected %v, got %v", c.expected, counts)
		}
	}
}

func TestHungWorkKeepsItsPermit(t *testing.T) {
	guard := newGuard(func(s *limitry.GuardSettings) { s.Timeout, s.MaxConcurrent = 5*time.Millisecond, 1 })
	release := make(chan struct{})
	hang := func(ctx context.Context) (int, error) { <-ctx.Done(); <-release; return 1, nil }
	for _, expected := range []error{limitry.ErrTimeout, limitry.ErrRejected} {
		if _, err := limitry.Do(t.Context(), guard, hang, nil); !errors.Is(err, expected) {
			t.Errorf("got %v, expected %v", err, expected)
		}
	}
	settings := guard.Settings()
	settings.MaxConcurrent, settings.Timeout = 2, 0
	if err := guard.SetSettings(settings); err != nil || must(limitry.Do(t.Context(), guard, newWork(1, nil), nil)) != 1 {
		t.Error(err)
	}
	close(release)
	waitUntilIdle(guard)
	if s := guard.Snapshot(); s.Counts[limitry.Timeout] != 1 || s.Counts[limitry.Success] != 1 || s.Max < 4*time.Millisecond {
		t.Errorf("%+v", s)
	}
}

func TestCompletionAndTimeoutTogetherGiveOneOutcome(t *testing.T) {
	guard := newGuard(func(s *limitry.GuardSettings) {
		s.Timeout, s.Breaker.ForceClosed, s.MaxConcurrent = 30*time.Microsecond, true, 1000
	})
	var served, fellBack atomic.Uint64
	var group sync.WaitGroup
	for range 4 {
		group.Go(func() {
			for call := range 500 {
				spin := func(context.Context) (int, error) {
					for start := time.Now(); time.Since(start) < time.Duration(call%50)*time.Microsecond; {
					}
					return 1, nil
				}
				value, _ := limitry.Do(t.Context(), guard, spin, func(context.Context, error) (int, error) { fellBack.Add(1); return 0, nil })
				served.Add(uint64(value))
			}
		})
	}
	group.Wait()
	waitUntilIdle(guard)
	counts := guard.Snapshot().Counts
	if counts[limitry.Success] != served.Load() || counts[limitry.Timeout]+counts[limitry.Rejected] != fellBack.Load() || served.Load()+fellBack.Load() != 2000 {
		t.Errorf("%v, with %d served and %d fallbacks", counts, served.Load(), fellBack.Load())
	}
}

func TestAStandaloneBreaker(t *testing.T) {
	clock, settings := limitry.NewManualClock(), limitry.DefaultGuardSettings().Breaker
	settings.MinCalls = 2
	var states []limitry.BreakerState
	breaker := must(limitry.NewBreaker(settings, limitry.WithClock(clock), limitry.WithListener(func(e limitry.Event) { states = append(states, e.To) })))
	for _, err := range []error{context.Canceled, limitry.BadRequest(io.EOF), io.EOF, io.EOF} {
		if actual := breaker.Do(func() error { return err }); actual != err {
			t.Errorf("got %v, expected %v", actual, err)
		}
	}
	succeed := func() error { return nil }
	if err := breaker.Do(succeed); !errors.Is(err, limitry.ErrOpen) {
		t.Error(err)
	}
	clock.Advance(settings.OpenTime)
	func() {
		defer func() { _ = recover() }()
		_ = breaker.Do(func() error { panic("boom") })
	}()
	clock.Advance(settings.OpenTime)
	if allocations := testing.AllocsPerRun(10, func() { _ = breaker.Do(succeed) }); allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
	settings.ForceOpen = true
	if err := breaker.SetSettings(settings); err != nil || breaker.Settings() != settings || breaker.State() != limitry.ForcedOpen {
		t.Error(err, breaker.Settings())
	}
	if expected := []limitry.BreakerState{limitry.Open, limitry.HalfOpen, limitry.Open, limitry.HalfOpen, limitry.Closed, limitry.ForcedOpen}; !slices.Equal(states, expected) {
		t.Errorf("%v", states)
	}
	if _, err := limitry.NewBreaker(limitry.BreakerSettings{}); !errors.Is(err, limitry.ErrSettings) {
		t.Error(err)
	}
}

func TestARefusedWaitDoesNotCountAgainstTheBreaker(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	exhausted, other := must(limitry.NewLimiter("token-bucket 1/day")), rate.NewLimiter(rate.Every(time.Hour), 1)
	exhausted.Check()
	other.Allow()
	for _, refused := range []error{exhausted.Wait(ctx), exhausted.WaitN(ctx, 2), limitry.ErrFull, other.Wait(ctx), other.WaitN(ctx, 2)} {
		guard := newGuard(func(s *limitry.GuardSettings) { s.Breaker.MinCalls = 1 })
		breaker := must(limitry.NewBreaker(guard.Settings().Breaker))
		wrapped := fmt.Errorf("fetching: %w", refused)
		_, err := limitry.Do(ctx, guard, newWork(0, wrapped), nil)
		value, _ := limitry.Do(ctx, guard, newWork(0, wrapped), returnNine)
		_ = breaker.Do(func() error { return wrapped })
		if s := guard.Snapshot(); !errors.Is(err, refused) || value != 9 || s.Counts[limitry.Cancelled] != 2 || breaker.State() != limitry.Closed {
			t.Errorf("%v: got %v, %d, %v and %v", refused, err, value, s, breaker.State())
		}
	}
}

// A panickingHandler sends each log message to messages, and then panics.
type panickingHandler struct {
	slog.Handler
	messages chan string
}

func (h panickingHandler) Handle(_ context.Context, record slog.Record) error {
	select {
	case h.messages <- record.Message:
	default:
	}
	panic("the handler")
}

func installPanickingHandler(t *testing.T) <-chan string {
	before, messages := slog.Default(), make(chan string, 100)
	writer, flags := log.Writer(), log.Flags()
	slog.SetDefault(slog.New(panickingHandler{slog.NewTextHandler(io.Discard, nil), messages}))
	t.Cleanup(func() {
		slog.SetDefault(before)
		log.SetOutput(writer)
		log.SetFlags(flags)
	})
	return messages
}

func TestAListenerPanicIsLoggedAndTheCallContinues(t *testing.T) {
	messages := installPanickingHandler(t)
	guard := newGuard(func(*limitry.GuardSettings) {}, limitry.WithListener(func(limitry.Event) { panic("the listener") }))
	if value, err := limitry.Submit(t.Context(), guard, newWork(1, nil), returnNine).Collect(); value != 1 || err != nil {
		t.Error(value, err)
	}
	for !strings.Contains(<-messages, "a listener panicked") {
	}
}

func TestTheLogSurvivesAHandlersPanic(t *testing.T) {
	messages := installPanickingHandler(t)
	registry := must(limitry.NewRegistry([]byte("[limit]")))
	defer registry.Close()
	for range 2 {
		if err := registry.Reload([]byte("[limit]")); err != nil {
			t.Fatal(err)
		}
		for !strings.Contains(<-messages, "reloaded") {
		}
	}
}

func TestAStandaloneBulkhead(t *testing.T) {
	bulkhead := limitry.NewBulkhead(1)
	nested := func() error { return bulkhead.Do(func() error { return bulkhead.Do(func() error { return nil }) }) }
	first := nested()
	bulkhead.Resize(2)
	if second := nested(); !errors.Is(first, limitry.ErrRejected) || second != nil || bulkhead.InFlight() != 0 {
		t.Error(first, second)
	}
}
