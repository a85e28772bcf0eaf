package limitry_test

// These tests contain snippets of docs/quotas.md, docs/recipes.md, docs/redis.md and docs/registry.md.

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"testing"
	"time"

	"limitry"
)

func TestRulesFileSnippetChecksAKey(t *testing.T) {
	t.Chdir(t.TempDir())
	if err := os.WriteFile("rules.toml", []byte("limit.adlist.rules = 'sliding-window 2/5s'"), 0o600); err != nil {
		t.Fatal(err)
	}
	checkKey := func(ctx context.Context) error {
		registry, err := limitry.WatchRegistry("rules.toml")
		if err != nil {
			return err
		}
		defer registry.Close()
		adlist := registry.Limit("adlist")
		decision, err := adlist.Check(ctx, limitry.Text("alice"))
		if !decision.Allowed() || decision.Remaining() != 1 {
			t.Errorf("got %v with %d remaining, expected allow with 1", decision.Verdict(), decision.Remaining())
		}
		return err
	}
	if err := checkKey(t.Context()); err != nil {
		t.Error(err)
	}
}

func TestRedisSnippetChecksAKey(t *testing.T) {
	checkKey := func(ctx context.Context, user string) error {
		store, err := limitry.NewStore(os.Getenv("REDIS_URL"), limitry.StoreSettings{})
		if err != nil {
			return err
		}
		defer store.Close()
		users, err := limitry.NewSharedLimiter(store, "downloads", "sliding-window 2/5s", "fixed-window 1000/day")
		if err != nil {
			return err
		}
		decision, err := users.Check(ctx, limitry.Text(user))
		// On a loaded machine, the default deadline can leave the decision to the fallback.
		if !decision.Allowed() || decision.Source() == limitry.SourceLocal {
			t.Errorf("got %v from %v, expected allow from Redis or its fallback", decision.Verdict(), decision.Source())
		}
		return err
	}
	if err := checkKey(t.Context(), fmt.Sprint("user-", time.Now().UnixNano())); err != nil {
		t.Error(err)
	}
}

func TestCustomRulesSnippetChargesTheCost(t *testing.T) {
	tokens, err := limitry.NewLimit("tokens", "[]", limitry.LimitSettings{}, limitry.WithClock(limitry.NewManualClock()))
	if err != nil {
		t.Fatal(err)
	}
	chargeCustomer := func(ctx context.Context, expectedRemaining uint64) error {
		quota, err := tokens.WithRules("fixed-window 1M/month anchor 2026-08-15")
		if err != nil {
			return err
		}
		decision, err := quota.CheckN(ctx, limitry.Text("acme"), 400_000)
		if decision.Remaining() != expectedRemaining {
			t.Errorf("%d tokens remain, expected %d", decision.Remaining(), expectedRemaining)
		}
		return err
	}
	if err := errors.Join(chargeCustomer(t.Context(), 600_000), chargeCustomer(t.Context(), 200_000)); err != nil {
		t.Error(err)
	}
}

func TestInFlightSnippetDeniesAConcurrentUpload(t *testing.T) {
	uploads, err := limitry.NewKeyedLimiter("in-flight 1")
	if err != nil {
		t.Fatal(err)
	}
	ctx, customer := t.Context(), limitry.Text("alice")
	serveUpload := func(storeFile func() int) int {
		permit, err := uploads.Enter(ctx, customer, 1)
		defer permit.Release()
		if err != nil || !permit.Decision().Allowed() {
			return http.StatusTooManyRequests
		}
		return storeFile()
	}
	succeed := func() int { return http.StatusOK }
	if status := serveUpload(func() int { return serveUpload(succeed) }); status != http.StatusTooManyRequests {
		t.Errorf("an upload during another got %d, expected 429", status)
	}
	if status := serveUpload(succeed); status != http.StatusOK {
		t.Errorf("an upload after the others got %d, expected 200", status)
	}
}
