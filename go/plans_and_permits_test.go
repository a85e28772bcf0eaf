package limitry_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"runtime"
	"sync"
	"testing"
	"time"

	"limitry"
)

func TestUsageFollowsAKeyFromPlanToPlan(t *testing.T) {
	for _, store := range []*limitry.Store{nil, newStore(t, 10*time.Second)} {
		plans := map[string]limitry.Rule{"pro": "fixed-window 1k/year zone Europe/Paris"}
		api, err := limitry.NewLimit("api", "fixed-window 100/year zone Europe/Paris", limitry.LimitSettings{Plans: plans, Store: store})
		if err != nil {
			t.Fatal(err)
		}
		ctx, customer, plan := t.Context(), limitry.Text("alice"), "pro"
		api.CheckN(ctx, customer, 100)
		decision, err := api.Plan(plan).Check(ctx, customer)
		if err != nil || decision.Remaining() != 899 || api.Plan(plan) != api.Plan(plan).Plan(plan) {
			t.Error(decision, err)
		}
		for i := range 300 {
			if decision, _ := api.Plan(fmt.Sprint("junk-", i)).Check(ctx, customer); decision.Reason() != limitry.ReasonOverLimit {
				t.Fatal(decision)
			}
		}
	}
	if _, err := limitry.NewLimit("api", "gcra 1/s", limitry.LimitSettings{Plans: map[string]limitry.Rule{"pro": "1/s"}}); !errors.Is(err, limitry.ErrRule) {
		t.Error(err)
	}
}

type enterer interface {
	Enter(context.Context, limitry.Key, uint64) (*limitry.Permit, error)
}

func TestAPermitIsReleasedOnce(t *testing.T) {
	keyed, _ := limitry.NewKeyedLimiter("in-flight 2")
	combined, _ := limitry.NewKeyedLimiter("gcra 99/day; in-flight 2")
	named, _ := limitry.NewLimit("uploads", "in-flight 2", limitry.LimitSettings{})
	for _, uploads := range []enterer{keyed, combined, named, newSharedLimiter(t, newStore(t, 10*time.Second), "in-flight 2")} {
		ctx, customer := t.Context(), limitry.Text("alice")
		permit, err := uploads.Enter(ctx, customer, 1)
		defer permit.Release()
		second, _ := uploads.Enter(ctx, customer, 1)
		third, _ := uploads.Enter(ctx, customer, 1)
		if err != nil || !second.Decision().Allowed() || third.Decision().Reason() != limitry.ReasonInFlight || third.Headers().RetryAfter != 1 {
			t.Fatal(second.Decision(), third.Decision(), err)
		}
		var group sync.WaitGroup
		for _, release := range []func(){second.Release, second.Release, third.Release} {
			group.Go(release)
		}
		group.Wait()
		next, _ := uploads.Enter(ctx, customer, 1)
		defer next.Release()
		if last, _ := uploads.Enter(ctx, customer, 1); !next.Decision().Allowed() || last.Decision().Allowed() {
			t.Errorf("%T: %v, %v", uploads, next.Decision(), last.Decision())
		}
	}
}

func TestAnUnreachablePermitReleasesItsLease(t *testing.T) {
	limiter, key := newSharedLimiter(t, newStore(t, 10*time.Second), "in-flight 1"), limitry.Text("alice")
	func() { limiter.Enter(t.Context(), key, 1) }()
	for end := time.Now().Add(10 * time.Second); time.Now().Before(end); runtime.GC() {
		if decision, _ := limiter.Peek(t.Context(), key); decision.Allowed() {
			return
		}
	}
	t.Error("the lease is still held after 10 s, expected the garbage collector to release it")
}

func logIn(ctx context.Context, logins *limitry.Limit, user string, isPasswordCorrect func() bool) int {
	attempt, _ := logins.Reserve(ctx, limitry.Text(user), 1, 0)
	if !attempt.Decision().Allowed() {
		return http.StatusTooManyRequests
	}
	if !isPasswordCorrect() {
		return http.StatusUnauthorized
	}
	attempt.Cancel()
	return http.StatusOK
}

func TestALoginFormCountsOnlyFailures(t *testing.T) {
	clock := limitry.NewManualClock()
	logins, _ := limitry.NewLimit("login", "sliding-window 2/min; lockout 15min", limitry.LimitSettings{}, limitry.WithClock(clock))
	for i, step := range []struct {
		minutes           time.Duration
		isPasswordCorrect bool
		expected          int
	}{{0, true, 200}, {0, true, 200}, {0, false, 401}, {0, true, 200}, {0, false, 401}, {0, true, 429}, {14, true, 429}, {1, true, 200}} {
		clock.Advance(step.minutes * time.Minute)
		if actual := logIn(t.Context(), logins, "alice", func() bool { return step.isPasswordCorrect }); actual != step.expected {
			t.Errorf("step %d: status is %d, expected %d", i, actual, step.expected)
		}
	}
}

func TestCancelledInlineWorkIsNotATimeout(t *testing.T) {
	settings := limitry.DefaultGuardSettings()
	settings.Inline, settings.Timeout = true, 20*time.Millisecond
	guard, _ := limitry.NewGuard(settings)
	ctx, cancel := context.WithCancel(t.Context())
	_, err := limitry.Do(ctx, guard, func(ctx context.Context) (int, error) {
		cancel()
		time.Sleep(2 * settings.Timeout)
		return 0, ctx.Err()
	}, nil)
	if err != context.Canceled {
		t.Error(err)
	}
}
