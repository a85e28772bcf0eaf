package limitry_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"limitry"
)

func TestASuccessRemovesTheTimeout(t *testing.T) {
	runInBothModes(t, time.Minute, func(t *testing.T, guard *limitry.Guard) {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithCancel(t.Context())
			kept := must(limitry.Do(ctx, guard, func(ctx context.Context) (context.Context, error) { ctx.Done(); return ctx, nil }, nil))
			time.Sleep(time.Hour)
			if _, hasDeadline := kept.Deadline(); hasDeadline || kept.Err() != nil {
				t.Error(hasDeadline, kept.Err())
			}
			cancel()
			if kept.Err() != context.Canceled {
				t.Error(kept.Err())
			}
		})
	})
}

func TestCallerDeadlinesOpenTheBreakerOnlyOnAHungBackend(t *testing.T) {
	for _, c := range []struct {
		timeout, deadline time.Duration
		cancels           bool
		expected          limitry.BreakerState
	}{
		{time.Second, 500 * time.Millisecond, false, limitry.Open},
		{0, 500 * time.Millisecond, false, limitry.Open},
		{time.Second, time.Millisecond, false, limitry.Closed},
		{time.Second, 500 * time.Millisecond, true, limitry.Closed},
	} {
		for _, inline := range []bool{false, true} {
			synctest.Test(t, func(t *testing.T) {
				clock := limitry.NewManualClock()
				guard := newGuard(func(s *limitry.GuardSettings) { s.Inline, s.Timeout = inline, c.timeout }, limitry.WithClock(clock))
				breaker := must(limitry.NewBreaker(guard.Settings().Breaker, limitry.WithClock(clock)))
				withDeadline := func(call func(ctx context.Context, hang func(context.Context) error)) {
					ctx, cancel := context.WithTimeout(t.Context(), c.deadline)
					defer cancel()
					call(ctx, func(ctx context.Context) error {
						clock.Advance(c.deadline)
						if c.cancels {
							cancel()
						}
						<-ctx.Done()
						return ctx.Err()
					})
					synctest.Wait()
				}
				for call := range 25 {
					withDeadline(func(ctx context.Context, hang func(context.Context) error) {
						value, err := limitry.Do(ctx, guard, func(ctx context.Context) (int, error) { return 0, hang(ctx) }, returnNine)
						if fellBack := value == 9; fellBack != (c.expected == limitry.Open && call >= 20) || !errors.Is(err, ctx.Err()) {
							t.Fatalf("%+v, inline %v, call %d: got %d and %v", c, inline, call, value, err)
						}
					})
				}
				for range 25 {
					withDeadline(func(ctx context.Context, hang func(context.Context) error) { _ = breaker.DoContext(ctx, hang) })
				}
				if guard.Snapshot().State != c.expected || breaker.State() != c.expected {
					t.Errorf("%+v, inline %v: %v and %v", c, inline, guard.Snapshot().State, breaker.State())
				}
			})
		}
	}
}
