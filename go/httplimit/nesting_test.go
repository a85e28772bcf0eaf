package httplimit_test

import (
	"bytes"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"

	"limitry"
	"limitry/httplimit"
)

// countServed sends 20 requests to handler, one at a time, and returns the number that got status
// 200.
func countServed(handler http.Handler) (count int) {
	for range 20 {
		if strings.HasPrefix(sendRequest(handler, peer), "200") {
			count++
		}
	}
	return count
}

func withFixedCost(cost uint64) httplimit.Option {
	return httplimit.WithCost(func(*http.Request) uint64 { return cost })
}

func TestAnUpstreamHeaderRefundsNothing(t *testing.T) {
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("X-Limitry-Refused", "1")
		w.Header().Set("Limitry", "Refused")
	}))
	defer upstream.Close()
	target, _ := url.Parse(upstream.URL)
	registry, _ := loadRegistry(t, "limit.a.rules = 'gcra 3/day'")
	expectEqual(t, fmt.Sprint(countServed(httplimit.Middleware(registry.Limit("a"))(httputil.NewSingleHostReverseProxy(target)))), "3")
}

func TestTheSameLimitAndKeyAreChargedOnceAtTheHighestCost(t *testing.T) {
	for _, row := range []struct {
		rules                string
		outerCost, innerCost uint64
		expected             int
	}{
		{"'gcra 10/day'", 1, 1, 10},
		{"'in-flight 1'", 1, 1, 20},
		{"['gcra 10/day', 'in-flight 2']", 1, 5, 2},
		{"['gcra 10/day', 'in-flight 1']", 3, 1, 3},
		{"['gcra 10/day', 'in-flight 1']", 1, 3, 3},
	} {
		for _, shape := range []string{"nested", "three deep", "outer group", "inner group", "one group"} {
			registry, _ := loadRegistry(t, "limit.other.rules = 'gcra 99/day'\nlimit.a.rules = "+row.rules)
			outerCost, innerCost := withFixedCost(row.outerCost), withFixedCost(row.innerCost)
			outer, inner := httplimit.Middleware(registry.Limit("a"), outerCost), httplimit.Middleware(registry.Limit("a"), innerCost)
			other := registry.Limit("other")
			handler := map[string]http.Handler{
				"nested":      outer(inner(okHandler)),
				"three deep":  outer(inner(inner(okHandler))),
				"outer group": httplimit.Middleware(other, httplimit.And(registry.Limit("a"), outerCost))(inner(okHandler)),
				"inner group": outer(httplimit.Middleware(other, httplimit.And(registry.Limit("a"), innerCost))(okHandler)),
				"one group":   httplimit.Middleware(registry.Limit("a"), outerCost, httplimit.And(registry.Limit("a"), innerCost))(okHandler),
			}[shape]
			if count := countServed(handler); count != row.expected {
				t.Errorf("%v, %s: served %d", row, shape, count)
			}
		}
	}
}

func TestTheSameLimitIsChargedForEachKeyAndEachPartOfABatch(t *testing.T) {
	registry, _ := loadRegistry(t, "limit.a.rules = 'gcra 10/day'")
	byAddress := httplimit.Middleware(registry.Limit("a"))
	byName := httplimit.Middleware(registry.Limit("a"), httplimit.WithKey(func(*http.Request) (limitry.Key, bool) { return limitry.Text("alice"), true }))
	registry.Limit("a").CheckN(t.Context(), limitry.Text("alice"), 7)
	expectEqual(t, fmt.Sprint(countServed(byAddress(byName(okHandler)))), "3")

	partCount := 0
	part := byAddress(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { partCount++ }))
	sendRequest(byAddress(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		for range 20 {
			part.ServeHTTP(httptest.NewRecorder(), r)
		}
	})), "192.0.2.2:1")
	expectEqual(t, fmt.Sprint(partCount), "10")
}

func TestARefundedRequestIsCountedAsCancelled(t *testing.T) {
	for _, rules := range []string{"'gcra 10/day'", "['gcra 10/day', 'in-flight 1']"} {
		registry, _ := loadRegistry(t, "limit.in.rules = 'gcra 4/day'\nlimit.out.rules = "+rules)
		outer := httplimit.Middleware(registry.Limit("out"))
		countServed(outer(outer(httplimit.Middleware(registry.Limit("in"))(okHandler))))
		for _, line := range []string{`{limit="out",outcome="allowed"} 4`, `{limit="out",outcome="cancelled"} 16`} {
			if !strings.Contains(registry.Metrics(), line+"\n") {
				t.Errorf("%s: no %s in the metrics", rules, line)
			}
		}
	}
}

func TestARefusalRefundsAHigherInnerCost(t *testing.T) {
	registry, _ := loadRegistry(t, "limit.a.rules = 'gcra 20/day'\nlimit.b.rules = 'gcra 4/day'")
	outer, middle := httplimit.Middleware(registry.Limit("a")), httplimit.Middleware(registry.Limit("a"), withFixedCost(3))
	expectEqual(t, fmt.Sprint(countServed(outer(middle(httplimit.Middleware(registry.Limit("b"))(okHandler))))), "4")
	for _, line := range []string{`{limit="a",outcome="allowed"} 4`, `{limit="a",outcome="cancelled"} 16`} {
		if !strings.Contains(registry.Metrics(), line+"\n") {
			t.Errorf("no %s in the metrics", line)
		}
	}
	expectEqual(t, fmt.Sprint(countServed(outer(okHandler))), "8")
}

func TestTwoPlansChargeTheirSharedCounterOnce(t *testing.T) {
	const rules = `[limit.a]
rules = 'fixed-window 10/day; in-flight 1'
plans.pro = 'fixed-window 20/day; in-flight 2'
plans.trial = 'fixed-window 6/day; in-flight 1'
plans.hourly = 'gcra 4/h'`
	for _, row := range []struct {
		outerPlan, innerPlan string
		innerCost            uint64
		expected             int
	}{{"", "pro", 1, 10}, {"pro", "", 1, 10}, {"", "trial", 1, 6}, {"", "pro", 3, 3}, {"", "hourly", 1, 4}, {"hourly", "", 1, 4}} {
		registry, _ := loadRegistry(t, rules)
		outer := httplimit.Middleware(registry.Limit("a").Plan(row.outerPlan))
		inner := httplimit.Middleware(registry.Limit("a").Plan(row.innerPlan), withFixedCost(row.innerCost))
		if count := countServed(outer(inner(okHandler))); count != row.expected {
			t.Errorf("%+v: served %d", row, count)
		}
	}
}

func TestTheOuterHandlerKeepsItsPermitAndItsCostAfterAnInnerCall(t *testing.T) {
	registry, _ := loadRegistry(t, "limit.a.rules = 'gcra 10/day; in-flight 1'")
	outer, inner := httplimit.Middleware(registry.Limit("a")), httplimit.Middleware(registry.Limit("a"), withFixedCost(6))
	handler := outer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		inner(okHandler).ServeHTTP(httptest.NewRecorder(), r)
		expectEqual(t, fmt.Sprint(countServed(outer(okHandler))), "0")
	}))
	// The first request costs 6. The inner cost of the next four is denied, so they cost 1.
	expectEqual(t, fmt.Sprint(countServed(handler)), "5")
}

func TestAnOversizedBodyClosesTheConnection(t *testing.T) {
	registry, _ := loadRegistry(t, "limit.a.rules = 'gcra 99/day'")
	for _, row := range []struct {
		bodyLength, status int
		isClosed           bool
	}{{1000, http.StatusRequestEntityTooLarge, true}, {1000, http.StatusBadRequest, true}, {5, http.StatusBadRequest, false}} {
		server := httptest.NewServer(httplimit.Middleware(registry.Limit("a"))(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			io.ReadAll(http.MaxBytesReader(w, r.Body, 10))
			w.WriteHeader(row.status)
		})))
		response, err := server.Client().Post(server.URL, "text/plain", bytes.NewReader(make([]byte, row.bodyLength)))
		if err != nil {
			t.Fatal(err)
		}
		response.Body.Close()
		if response.Close != row.isClosed {
			t.Errorf("%+v: Connection: close is %v", row, response.Close)
		}
		server.Close()
	}
}

func TestTheOuterRequestGetsThePatternAndTheForm(t *testing.T) {
	registry, _ := loadRegistry(t, "limit.a.rules = 'gcra 99/day'")
	router := http.NewServeMux()
	router.HandleFunc("POST /upload", func(_ http.ResponseWriter, r *http.Request) { r.ParseMultipartForm(1 << 10) })
	var body bytes.Buffer
	form := multipart.NewWriter(&body)
	form.WriteField("name", "alice")
	form.Close()
	request := httptest.NewRequest(http.MethodPost, "/upload", &body)
	request.Header.Set("Content-Type", form.FormDataContentType())
	httplimit.Middleware(registry.Limit("a"))(router).ServeHTTP(httptest.NewRecorder(), request)
	expectEqual(t, fmt.Sprint(request.Pattern, request.MultipartForm.Value["name"]), "POST /upload[alice]")
}

func TestTheContextOfAFinishedRequestCoversNoOtherRequest(t *testing.T) {
	registry, _ := loadRegistry(t, "limit.a.rules = 'gcra 1/day'")
	var finished *http.Request
	handler := httplimit.Middleware(registry.Limit("a"))(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { finished = r }))
	handler.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil))
	response := httptest.NewRecorder()
	handler.ServeHTTP(response, finished)
	expectEqual(t, fmt.Sprint(response.Code), "429")
}
