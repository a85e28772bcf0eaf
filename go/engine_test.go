package limitry_test

import (
	"context"
	"fmt"
	"path/filepath"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"limitry"
)

// loadLimit returns a registry of rules, and its limit called "api".
func loadLimit(t *testing.T, rules string, options ...limitry.Option) (*limitry.Registry, *limitry.Limit) {
	t.Helper()
	registry, err := limitry.NewRegistry([]byte(rules), options...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { registry.Close() })
	return registry, must(registry.RequireLimit("api"))
}

func expectRemaining(t *testing.T, limit *limitry.Limit, key limitry.Key, expected uint64) {
	t.Helper()
	if decision, err := limit.PeekN(t.Context(), key, 0); err != nil || decision.Remaining() != expected {
		t.Errorf("%d tokens remain (%v), expected %d", decision.Remaining(), err, expected)
	}
}

func TestEveryUnknownPlanNameFollowsAReloadThatDefinesIt(t *testing.T) {
	const nameCount = 260
	rules := "limit.api.rules = 'token-bucket 10/day'\n"
	registry, api := loadLimit(t, rules)
	key := limitry.Text("alice")
	for index := range nameCount {
		name := fmt.Sprint("plan-", index)
		expectRemaining(t, api.Plan(name), key, 10)
		rules += fmt.Sprintf("limit.api.plans.%s = 'token-bucket %d/day'\n", name, 100+index)
	}
	if err := registry.Reload([]byte(rules)); err != nil {
		t.Fatal(err)
	}
	for index := range nameCount {
		expectRemaining(t, api.Plan(fmt.Sprint("plan-", index)), key, uint64(100+index))
	}
}

func TestAPlanOutlivesTheHandleThatItCameFrom(t *testing.T) {
	settings := limitry.LimitSettings{Plans: map[string]limitry.Rule{"pro": "token-bucket 20/day"}}
	pro := must(limitry.NewLimit("api", "token-bucket 10/day", settings)).Plan("pro")
	for range 3 {
		runtime.GC()
		expectRemaining(t, pro, limitry.Text("alice"), 20)
	}
}

func TestLocalReservationsPermitsAndPlansDoNotAllocate(t *testing.T) {
	const bucket = "token-bucket 0/s burst 1000000"
	settings := limitry.LimitSettings{Plans: map[string]limitry.Rule{"pro": bucket + "; in-flight 5"}}
	named := must(limitry.NewLimit("api", bucket+"; lockout 1min", settings))
	onHost := must(limitry.NewLimit("api", bucket, limitry.LimitSettings{HostPath: filepath.Join(t.TempDir(), "limits")}, limitry.WithMaxKeys(1000)))
	keyed, single := must(limitry.NewKeyedLimiter(bucket)), must(limitry.NewLimiter(bucket))
	ctx, key := context.Background(), limitry.Text("alice")
	for name, call := range map[string]func() bool{
		"a named reservation": func() bool {
			reservation, _ := named.Reserve(ctx, key, 10, 0)
			reservation.Settle(4)
			return reservation.Decision().Allowed()
		},
		"an overrun in a host's file": func() bool {
			reservation, _ := onHost.Reserve(ctx, key, 4, 0)
			reservation.Settle(10)
			return reservation.Decision().Allowed()
		},
		"a denied reservation": func() bool {
			reservation, _ := onHost.Reserve(ctx, key, 2_000_000, 0)
			return reservation.Decision().Verdict() == limitry.Never
		},
		"a keyed reservation": func() bool {
			reservation := keyed.Reserve(key, 10, 0)
			reservation.Cancel()
			return reservation.Decision().Allowed()
		},
		"a single reservation": func() bool {
			reservation := single.Reserve(10, 0)
			reservation.Cancel()
			return reservation.Decision().Allowed()
		},
		"a permit under a plan": func() bool {
			permit, _ := named.Plan("pro").Enter(ctx, key, 1)
			permit.Release()
			return permit.Decision().Allowed()
		},
	} {
		isAsExpected := true
		if allocationCount := testing.AllocsPerRun(1000, func() { isAsExpected = call() && isAsExpected }); allocationCount != 0 || !isAsExpected {
			t.Errorf("%s: %v allocations for each call; the verdicts were as expected: %v", name, allocationCount, isAsExpected)
		}
	}
}

// A call that loses the race for the only permit has already charged the bucket, and must roll the
// charge back.
func TestACallThatLosesARaceConsumesNothing(t *testing.T) {
	const burst = 1_000_000_000
	limit := must(limitry.NewLimit("api", limitry.Rule(fmt.Sprintf("token-bucket 0/s burst %d; in-flight 1", burst)), limitry.LimitSettings{}))
	key := limitry.Text("alice")
	var admittedCount atomic.Uint64
	var group sync.WaitGroup
	for range 4 {
		group.Go(func() {
			for range 100_000 {
				permit, _ := limit.Enter(context.Background(), key, 1)
				permit.Release()
				if permit.Decision().Allowed() {
					admittedCount.Add(1)
				}
			}
		})
	}
	group.Wait()
	expectRemaining(t, limit, key, burst-admittedCount.Load())
}

func TestConcurrentSettlementsReturnTokensOnce(t *testing.T) {
	for _, limit := range createLocalAndRedisLimits(t, "token-bucket 1000/3650days") {
		key := limitry.Text("alice")
		must(limit.CheckN(t.Context(), key, 500))
		for range 100 {
			reservation := must(limit.Reserve(t.Context(), key, 10, 0))
			var group sync.WaitGroup
			for range 3 {
				group.Go(func() { reservation.Settle(1) })
			}
			group.Wait()
		}
		expectRemaining(t, limit, key, 400)
	}
}

func TestABusyBucketReturnsUnusedTokens(t *testing.T) {
	clock := limitry.NewManualClock()
	_, api := loadLimit(t, "limit.api.rules = 'token-bucket 60000/min'", limitry.WithClock(clock))
	key := limitry.Text("alice")
	// Each reservation is settled after five seconds, behind later ones. The first two minutes are
	// a warm-up.
	var openReservations [5][]*limitry.Reservation
	consumed := 0
	for second := range 180 {
		batch := &openReservations[second%len(openReservations)]
		for _, reservation := range *batch {
			reservation.Settle(200)
			if second >= 120 {
				consumed += 200
			}
		}
		*batch = nil
		for {
			reservation := must(api.Reserve(t.Context(), key, 2000, 0))
			if !reservation.Decision().Allowed() {
				break
			}
			*batch = append(*batch, reservation)
		}
		clock.Advance(time.Second)
	}
	if consumed < 54_000 || consumed > 66_000 {
		t.Errorf("%d tokens were consumed in a minute, expected about 60000", consumed)
	}
}

func TestHeadersOnTheFastAndGeneralPaths(t *testing.T) {
	_, api := loadLimit(t, "limit.api.rules = ['token-bucket 100/3650days', 'in-flight 1']\nlimit.api.lockout = '15min'\nlimit.api.exempt = ['admin']")
	ctx, key := t.Context(), limitry.Text("alice")
	// A key's first call takes the general path, and most later ones the fast path.
	for round := range uint64(50) {
		if decision, headers, err := api.Admit(ctx, limitry.Text("admin"), 1); err != nil || !decision.Allowed() || headers.HasLimit {
			t.Fatal("an exempt key:", decision, headers, err)
		}
		held, denied := must(api.Enter(ctx, key, 1)), must(api.Enter(ctx, key, 1))
		if headers := held.Headers(); !headers.HasLimit || headers.Limit != 100 || headers.Remaining != 99-round {
			t.Fatal("an admission:", held.Decision(), headers)
		}
		expected := limitry.Headers{HasLimit: true, Limit: 1, Reset: 1, RetryAfter: 1}
		if denied.Decision().Reason() != limitry.ReasonInFlight || denied.Headers() != expected {
			t.Fatal("an in-flight denial:", denied.Decision(), denied.Headers())
		}
		expectRemaining(t, api, key, 99-round)
		held.Release()
	}
}

func TestShadowModeReportsADenialOnEveryCall(t *testing.T) {
	_, api := loadLimit(t, "limit.api.rules = 'token-bucket 1/day'\nlimit.api.mode = 'shadow'")
	for call := range 50 {
		decision, headers, err := api.Admit(t.Context(), limitry.Text("alice"), 1)
		if err != nil || !decision.Allowed() || decision.WouldRefuse() != (call > 0) || headers.HasLimit {
			t.Fatal(call, decision, headers, err)
		}
	}
}
