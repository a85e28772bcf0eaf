package limitry_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"limitry"
)

// longQuota has a window that no test run crosses the end of before 2036.
const longQuota limitry.Rule = "fixed-window 1000/10years anchor 2026-08-15"

func createLimitInEachBackend(t *testing.T) []*limitry.Limit {
	limits := createLocalAndRedisLimits(t, "gcra 1/day")
	settings := limitry.LimitSettings{HostPath: filepath.Join(t.TempDir(), "limits")}
	return append(limits[:], must(limitry.NewLimit("a", "[]", settings, limitry.WithMaxKeys(1000))))
}

func expectUsed(t *testing.T, limit *limitry.Limit, key limitry.Key, expected uint64) {
	t.Helper()
	if usage, err := limit.Usage(t.Context(), key); err != nil || usage[0].Used != expected {
		t.Errorf("the usage is %v (%v), expected %d used", usage, err, expected)
	}
}

func TestCustomRulesKeepUsageAndReportIt(t *testing.T) {
	ctx, key := t.Context(), limitry.Text("acme")
	for _, limit := range createLimitInEachBackend(t) {
		customer := must(limit.WithRules(longQuota + "; in-flight 2"))
		if decision := must(customer.CheckN(ctx, key, 300)); decision.Remaining() != 700 {
			t.Errorf("the decision is %v, expected 700 remaining", decision)
		}
		reservation := must(customer.Reserve(ctx, key, 600, 0))
		runtime.GC()
		usage := must(reservation.SettleWithUsage(ctx, 900))
		if first := usage[0]; first.Limit != 1000 || first.Used != 1200 || first.Remaining != 0 || first.ResetAfter < time.Hour {
			t.Errorf("the quota's usage is %v", first)
		}
		if expected := (limitry.RuleUsage{Rule: "in-flight 2 hold 30s", Limit: 2, Remaining: 2, ResetAfter: math.MaxInt64}); usage[1] != expected {
			t.Errorf("the permits' usage is %v, expected %v", usage[1], expected)
		}
		if usage, err := reservation.SettleWithUsage(ctx, 0); usage != nil || err != nil {
			t.Errorf("a second settlement returned %v and %v", usage, err)
		}
		upgraded := must(limit.WithRules("fixed-window 5000/10years anchor 2026-08-15"))
		expectRemaining(t, upgraded, key, 3800)
		must(limit.Reset(ctx, key))
		expectUsed(t, upgraded, key, 0)
		if !upgraded.IsSameLimit(limit.Plan("pro")) {
			t.Error("custom rules made another limit")
		}
	}
}

func TestInvalidArgumentsOfQuotaCalls(t *testing.T) {
	registry, limit := loadLimit(t, "limit.api.rules = 'gcra 1/day'")
	if _, err := limit.WithRules("fixed-window 5/fortnite"); !errors.Is(err, limitry.ErrRule) || !strings.Contains(err.Error(), "fortnite") {
		t.Errorf("the error is %v, expected ErrRule with the invalid word", err)
	}
	if _, err := limit.WithRules(""); !errors.Is(err, limitry.ErrRule) {
		t.Errorf("the error for empty rules is %v, expected ErrRule", err)
	}
	if _, err := limit.Usage(t.Context(), limitry.Address(netip.Addr{})); !errors.Is(err, limitry.ErrKey) {
		t.Errorf("the error is %v, expected ErrKey", err)
	}
	if _, err := registry.Limit("missing").Usage(t.Context(), limitry.Text("acme")); !errors.Is(err, limitry.ErrUnknownLimit) {
		t.Errorf("the error is %v, expected ErrUnknownLimit", err)
	}
	if err := limit.SetMode(limitry.ModeOff); err == nil || !strings.Contains(err.Error(), "rules file") {
		t.Errorf("the error is %v, expected one that names the rules file", err)
	}
}

func TestLimitersReportUsage(t *testing.T) {
	clock := limitry.WithClock(limitry.NewManualClock())
	single, keyed := must(limitry.NewLimiter("gcra 10/10s", clock)), must(limitry.NewKeyedLimiter("gcra 10/10s", clock))
	single.Charge(12)
	keyed.Charge(limitry.Text("acme"), 12)
	expected := []limitry.RuleUsage{{Rule: "token-bucket 10/10s", Limit: 10, Used: 12, ResetAfter: 12 * time.Second}}
	for _, usage := range [][]limitry.RuleUsage{single.Usage(), keyed.Usage(limitry.Text("acme"))} {
		if !slices.Equal(usage, expected) {
			t.Errorf("the usage is %v, expected %v", usage, expected)
		}
	}
}

func TestAnAdmissionSettlesEachLimitByItself(t *testing.T) {
	inputs, outputs, key := createLimitInEachBackend(t), createLimitInEachBackend(t), limitry.Text("acme")
	for index := range inputs {
		input, output := must(inputs[index].WithRules(longQuota+"; in-flight 1")), must(outputs[index].WithRules(longQuota))
		admission := must(limitry.EnterAll(t.Context(),
			limitry.Request{}, limitry.Request{Limit: input, Key: key, Cost: 100}, limitry.Request{Limit: output, Key: key, Cost: 200}))
		admission.Settle(inputs[index], 130)
		reservation := admission.TakeReservation(outputs[index])
		admission.Release()
		reservation.Settle(40)
		admission.Settle(inputs[index], 0)
		expectUsed(t, input, key, 130)
		expectUsed(t, output, key, 40)
		if permits := must(input.Usage(t.Context(), key))[1]; permits.Used != 0 {
			t.Errorf("the permits' usage is %v after Release", permits)
		}
	}
}

func TestALimitThatIsBuiltInCodeChangesAndIsReported(t *testing.T) {
	key := limitry.Text("acme")
	api := must(limitry.NewLimit("api", "gcra 2/day", limitry.LimitSettings{HeaderSuffix: "Calls"}))
	registry := must(limitry.NewEmptyRegistry())
	_, headers, _ := api.Admit(t.Context(), key, 2)
	if fields := api.FormatHeaders(key, headers); fields[0] != (limitry.HeaderField{Name: "X-RateLimit-Limit-Calls", Value: "2"}) {
		t.Errorf("the headers are %v", fields)
	}
	err := errors.Join(
		registry.Register(api),
		api.SetRules("gcra 5/day"),
		api.SetPlan("pro", "gcra 50/day"),
		api.SetMode(limitry.ModeShadow),
	)
	if err != nil || api.Mode() != limitry.ModeShadow {
		t.Fatal(err, api.Mode())
	}
	expectUsed(t, api.Plan("pro"), key, 2)
	if limit := must(api.Usage(t.Context(), key))[0].Limit; limit != 5 {
		t.Errorf("the limit is %d, expected 5", limit)
	}
	if metrics := registry.Metrics(); !strings.Contains(metrics, `{limit="api",outcome="allowed"} 1`) {
		t.Error(metrics)
	}
	if err := registry.Register(must(limitry.NewLimit("api", "gcra 1/s", limitry.LimitSettings{}))); !errors.Is(err, limitry.ErrSettings) {
		t.Errorf("the error for a duplicate name is %v, expected ErrSettings", err)
	}
}

func TestCallsThatWaitForRedisEndWithTheirContext(t *testing.T) {
	key := limitry.Text("acme")
	limit := must(createLocalAndRedisLimits(t, "gcra 1/day")[1].WithRules(longQuota))
	if decision, err := limitry.CheckAllContext(t.Context(), limit.Claim(key, 100)); err != nil || decision.Remaining() != 900 {
		t.Fatal(decision, err)
	}
	if _, err := limitry.CheckAllContext(t.Context(), limit.Claim(limitry.Address(netip.Addr{}), 1)); !errors.Is(err, limitry.ErrKey) {
		t.Errorf("the error is %v, expected ErrKey", err)
	}
	store := newStore(t, 50*time.Millisecond)
	shortDeadlineLimiter := newSharedLimiter(t, store, longQuota)
	suspendRedis(t)
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if decision, err := limitry.CheckAllContext(ctx, limit.Claim(key, 1)); decision.Allowed() || !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("the result is %v and %v, expected a refusal and the context's error", decision, err)
	}
	if _, err := shortDeadlineLimiter.Usage(t.Context(), key); !errors.Is(err, limitry.ErrUnavailable) {
		t.Errorf("the error is %v, expected ErrUnavailable", err)
	}
}

func ExampleNewDecision() {
	denial := limitry.NewDecision(limitry.DecisionFields{
		Verdict: limitry.Deny, Wait: 3 * time.Second, Reason: limitry.ReasonLockedOut, Source: limitry.SourceRedis, RefusedBy: 2, RefusingRule: 1,
	})
	fmt.Println(denial.Allowed(), denial.RetryAfter(), denial.Reason(), denial.Source(), denial.RefusedBy(), denial.RefusingRule())
	// Output: false 3s locked out redis 2 1
}
