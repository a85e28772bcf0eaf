package limitry_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"testing"
	"time"

	"limitry"
)

// createLocalAndRedisLimits returns two named limits with rule: one in this process, and one in
// Redis.
func createLocalAndRedisLimits(t *testing.T, rule string) (limits [2]*limitry.Limit) {
	redis := fmt.Sprintf("[redis]\nurl = %q\ndeadline = '10s'\nprefix = 'p%d'", os.Getenv("REDIS_URL"), time.Now().UnixNano())
	for i, redisSection := range []string{"", redis} {
		registry, err := limitry.NewRegistry(fmt.Appendf(nil, "limit.a.rules = %q\n%s", rule, redisSection))
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { registry.Close() })
		limits[i] = registry.Limit("a")
	}
	return limits
}

func TestANamedLimitHasEveryOperation(t *testing.T) {
	ctx, key := context.Background(), limitry.Text("alice")
	cancelledCtx, cancel := context.WithCancel(ctx)
	cancel()
	for _, limit := range createLocalAndRedisLimits(t, "fixed-window 100/1000days") {
		expectRemainingAfter := func(stepName string, expected uint64) {
			t.Helper()
			if actual, err := limit.PeekN(ctx, key, 0); err != nil || actual.Remaining() != expected {
				t.Errorf("after %s, %d tokens remain (%v), expected %d", stepName, actual.Remaining(), err, expected)
			}
		}
		for _, step := range [][3]uint64{{80, 10, 90}, {5, 20, 70}, {50, 0, 70}} {
			reservation, err := limit.Reserve(ctx, key, step[0], 0)
			if err != nil || !reservation.Decision().Allowed() {
				t.Fatal(reservation.Decision(), err)
			}
			reservation.Settle(step[1])
			reservation.Cancel()
			expectRemainingAfter("settling", step[2])
		}
		limit.Reserve(ctx, key, 10, 0)
		runtime.GC()
		expectRemainingAfter("a forgotten reservation", 60)
		limit.Charge(cancelledCtx, key, 10)
		expectRemainingAfter("a charge", 50)
		if reservation, err := limit.Reserve(cancelledCtx, key, 1, 0); !errors.Is(err, context.Canceled) || reservation.Decision().Allowed() {
			t.Errorf("a reservation under a context that has ended: %v", err)
		}

		site, _ := limitry.NewLimiter("token-bucket 9/day; fixed-window 1/1000days")
		first, second := limitry.CheckAll(limit.Claim(key, 5), site.Claim(1)), limitry.CheckAll(limit.Claim(key, 5), site.Claim(1))
		if !first.Allowed() || second.Allowed() || second.RefusedBy() != 1 {
			t.Error(first, second)
		}
		expectRemainingAfter("claims", 45)
		if _, headers, _ := site.Admit(ctx, 1); headers.Limit != 1 || headers.RetryAfter == 0 {
			t.Error(headers)
		}

		keys := make([]limitry.Key, 40)
		for i := range keys {
			keys[i] = key
		}
		if decisions, err := limit.CheckBatch(ctx, nil, keys); err != nil || decisions[39].Remaining() != 5 {
			t.Error(decisions, err)
		}
		if granted, _, err := limit.TakeUpTo(ctx, key, 9); err != nil || granted != 5 {
			t.Error(granted, err)
		}
	}
}
