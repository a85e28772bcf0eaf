package promlimit_test

import (
	"context"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"

	"limitry"
	"limitry/promlimit"
)

func TestTheCollectorMatchesTheTextFormat(t *testing.T) {
	const rules = "limit.'a \"b\"\\' = { rules = 'gcra 1/h', plans.pro = 'gcra 9/h' }\nguard.backend = {}\n"
	registry, err := limitry.NewRegistry([]byte(rules))
	if err != nil {
		t.Fatal(err)
	}
	gatherer := prometheus.NewPedanticRegistry()
	gatherer.MustRegister(promlimit.Collector(registry))
	for _, plan := range []string{"", "", "pro"} {
		registry.Limit(`a "b"\`).Plan(plan).Check(t.Context(), limitry.Text("alice"))
		limitry.Do(t.Context(), registry.Guard("backend"), func(context.Context) (int, error) { return 0, nil }, nil)
		if err := registry.Reload([]byte(rules + "limit.later" + plan + ".rules = []")); err != nil {
			t.Fatal(err)
		}
		text := registry.Metrics()
		// The parser keeps the last bucket, which client_golang leaves implied.
		var lines []string
		for line := range strings.Lines(text) {
			if !strings.Contains(line, `le="+Inf"`) {
				lines = append(lines, line)
			}
		}
		if err := testutil.GatherAndCompare(gatherer, strings.NewReader(strings.Join(lines, ""))); err != nil {
			t.Error(err)
		}
	}
	if !strings.Contains(registry.Metrics(), "limitry_guard_latency_seconds_count{guard=\"backend\"} 3\n") {
		t.Error(registry.Metrics())
	}
	registry.Close()
	if count, err := testutil.GatherAndCount(gatherer); count != 0 || err != nil {
		t.Error(count, err)
	}
}
