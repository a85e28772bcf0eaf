package limitry_test

import (
	"context"
	"errors"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"limitry"
)

func TestAWatchedFileUpdatesLimitsAndGuards(t *testing.T) {
	waitForLogLine, ctx, path := captureLog(t), t.Context(), filepath.Join(t.TempDir(), "rules.toml")
	writeRules := func(text string) {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	if _, err := limitry.WatchRegistry(path); !errors.Is(err, limitry.ErrRule) || !strings.Contains(err.Error(), path) {
		t.Fatal(err)
	}
	writeRules("limit.adlist.rules = ['token-bucket 1/h']\nguard.backend.min_calls = 1")
	registry, err := limitry.WatchRegistry(path)
	if err != nil {
		t.Fatal(err)
	}
	adlist, backend := registry.Limit("adlist"), registry.Guard("backend")
	decision, err := adlist.Check(ctx, limitry.Text("alice"))
	if !decision.Allowed() || err != nil {
		t.Error(decision, err)
	}
	if allocations := testing.AllocsPerRun(99, func() { decision, _ = adlist.Check(ctx, limitry.Text("alice")) }); allocations > 0 || decision.Allowed() {
		t.Error(allocations, decision)
	}
	limitry.Do(ctx, backend, func(context.Context) (int, error) { return 0, errors.New("down") }, nil)
	waitForLogLine("WARN", "is now open")

	writeRules("[limit.adlist]\nmod = 'off'")
	waitForLogLine("ERROR", "line 2")
	writeRules("limit.adlist.mode = 'off'\nguard.backend.force_closed = true")
	waitForLogLine("INFO", "reloaded")
	if decision, _ = adlist.Check(ctx, limitry.Text("alice")); decision.Remaining() != math.MaxUint64 || adlist.Mode().String() != "off" {
		t.Error(decision, adlist.Mode())
	}
	if !backend.Settings().Breaker.ForceClosed || !strings.Contains(registry.Metrics(), `{limit="adlist",outcome="refused"} 100`) {
		t.Error(registry.Metrics())
	}
	if _, hasRedis := registry.StoreHealth(); hasRedis || !errors.Is(registry.Reload(nil), limitry.ErrRule) {
		t.Error("StoreHealth reports a Redis, or Reload accepted empty rules")
	}
}

func TestClosingARegistryEndsItsCalls(t *testing.T) {
	for _, redis := range []string{"", "[redis]\ndeadline = '10s'\nprefix = '" + time.Now().Format("150405.000000") + "'\nurl = '" + os.Getenv("REDIS_URL") + "'"} {
		registry, err := limitry.NewRegistry([]byte("limit.a.rules = 'leaky-bucket 1/h queue 9'\n" + redis))
		if err != nil {
			t.Fatal(err)
		}
		limit, key := registry.Limit("a"), limitry.Integer(1)
		if _, headers, err := limit.Admit(t.Context(), key, 1); err != nil || headers != (limitry.Headers{HasLimit: true, Limit: 9, Remaining: 8, Reset: 3600}) {
			t.Error(headers, err)
		}
		if health, hasRedis := registry.StoreHealth(); hasRedis != (redis != "") || health.Problem != "" {
			t.Error(health)
		}
		time.AfterFunc(50*time.Millisecond, func() { registry.Close() })
		for _, limit := range []*limitry.Limit{limit, limit, (*limitry.Registry)(nil).Limit("a"), {}} {
			if decision, _, err := limit.Admit(t.Context(), key, 1); decision.Allowed() || !errors.Is(err, limitry.ErrClosed) {
				t.Error(decision, err)
			}
		}
		if _, err := limitry.Do(t.Context(), registry.Guard("g"), func(context.Context) (int, error) { return 1, nil }, nil); !errors.Is(err, limitry.ErrClosed) {
			t.Error(err)
		}
	}
}

func TestAnUnknownLimitFailsAndALimitInUseCannotBeRemoved(t *testing.T) {
	const rules = "limit.adlist.rules = 'gcra 1/h'\n"
	waitForLogLine, registry, key := captureLog(t), must(limitry.NewRegistry([]byte(rules))), limitry.Text("alice")
	defer registry.Close()
	if _, err := registry.RequireLimit("adlsit"); !errors.Is(err, limitry.ErrUnknownLimit) || !strings.Contains(err.Error(), `"adlist"`) {
		t.Error(err)
	}
	limit := registry.Limit("adlsit")
	waitForLogLine("ERROR", "the nearest is")
	if decision, err := limit.Check(t.Context(), key); decision.Allowed() || !errors.Is(err, limitry.ErrUnknownLimit) {
		t.Error(decision, err)
	}
	if err := limit.Wait(t.Context(), key); !errors.Is(err, limitry.ErrUnknownLimit) {
		t.Error(err)
	}
	if err := registry.Reload([]byte(rules + "limit.adlsit.rules = 'gcra 1/h'")); err != nil {
		t.Fatal(err)
	}
	if err := registry.Reload([]byte(rules)); !errors.Is(err, limitry.ErrRule) || !strings.Contains(err.Error(), `mode = "off"`) {
		t.Error(err)
	}
	if decision, err := limit.Check(t.Context(), key); !decision.Allowed() || err != nil {
		t.Error(decision, err)
	}
}
