// Command gateway sells access to a language model. Each customer has its own limits and billing
// day, and a request's cost is known only when its stream ends. The model is a stand-in that
// repeats the prompt, and a token is a word.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
	"time"

	"limitry"
	"limitry/httplimit"
)

const (
	maxPromptBytes   = 1 << 20
	bytesPerToken    = 4
	defaultMaxTokens = 16
	noticePercent    = 80
)

type gateway struct{ requests, inputTokens, outputTokens, notices *limitry.Limit }

func estimateInputTokens(r *http.Request) uint64 {
	return uint64(max(r.ContentLength, 0)/bytesPerToken) + 1
}

func getMaxOutputTokens(r *http.Request) uint64 {
	if count, err := strconv.ParseUint(r.URL.Query().Get("max_tokens"), 10, 64); err == nil {
		return count
	}
	return defaultMaxTokens
}

// createMiddleware admits a request under all of its customer's limits, or under none.
func (g *gateway) createMiddleware() func(http.Handler) http.Handler {
	byCustomer := httplimit.WithKey(func(r *http.Request) (limitry.Key, bool) {
		return limitry.Text(getCustomer(r).Name), true
	})
	return httplimit.Middleware(g.requests, byCustomer,
		httplimit.WithRules(func(r *http.Request) limitry.Rule { return getCustomer(r).formatRequestRules() }),
		httplimit.And(g.inputTokens, byCustomer, httplimit.WithCost(estimateInputTokens),
			httplimit.WithRules(func(r *http.Request) limitry.Rule { return getCustomer(r).formatInputRule() })),
		httplimit.And(g.outputTokens, byCustomer, httplimit.WithCost(getMaxOutputTokens),
			httplimit.WithRules(func(r *http.Request) limitry.Rule { return getCustomer(r).formatOutputRule() })))
}

// runModel streams the response to r, and returns the numbers of tokens that it read and wrote.
func runModel(w http.ResponseWriter, r *http.Request) (inputCount, outputCount uint64) {
	prompt, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxPromptBytes))
	if err != nil {
		http.Error(w, "cannot read the prompt: "+err.Error(), http.StatusBadRequest)
		return 0, 0
	}
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	words, maxCount := strings.Fields(string(prompt)), getMaxOutputTokens(r)
	for _, word := range words {
		if outputCount == maxCount || r.Context().Err() != nil {
			break
		}
		fmt.Fprintln(w, word)
		outputCount++
		if http.NewResponseController(w).Flush() != nil {
			break
		}
	}
	return uint64(len(words)), outputCount
}

func (g *gateway) serveCompletion(w http.ResponseWriter, r *http.Request) {
	inputCount, outputCount := runModel(w, r)

	// The client may have gone, and the notice is due all the same.
	ctx := context.WithoutCancel(r.Context())
	admission := httplimit.AdmissionFromContext(ctx)
	admission.Settle(g.inputTokens, inputCount)
	usage, err := admission.SettleWithUsage(ctx, g.outputTokens, outputCount)
	if err == nil && len(usage) > 0 && usage[0].Used*100 >= usage[0].Limit*noticePercent {
		g.sendNoticeOnce(ctx, getCustomer(r))
	}
}

// sendNoticeOnce logs a notice for customer, unless any instance has in this billing month.
func (g *gateway) sendNoticeOnce(ctx context.Context, customer *customer) {
	oncePerMonth, err := g.notices.WithRules(customer.formatMonthlyRule(1))
	if err != nil {
		log.Print(err)
		return
	}
	if decision, _ := oncePerMonth.Check(ctx, limitry.Text(customer.Name)); decision.Allowed() {
		log.Printf("notice: %s has used %d%% of its output tokens", customer.Name, noticePercent)
	}
}

// serveUsage responds with the data for the customer's dashboard.
func (g *gateway) serveUsage(w http.ResponseWriter, r *http.Request) {
	customer := getCustomer(r)
	getUsage := func(limit *limitry.Limit, rule limitry.Rule) ([]limitry.RuleUsage, error) {
		quota, err := limit.WithRules(rule)
		if err != nil {
			return nil, err
		}
		return quota.Usage(r.Context(), limitry.Text(customer.Name))
	}
	requests, requestsErr := getUsage(g.requests, customer.formatRequestRules())
	input, inputErr := getUsage(g.inputTokens, customer.formatInputRule())
	output, outputErr := getUsage(g.outputTokens, customer.formatOutputRule())
	if err := errors.Join(requestsErr, inputErr, outputErr); err != nil {
		log.Print(err)
		http.Error(w, "the usage is not available", http.StatusServiceUnavailable)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	json.NewEncoder(w).Encode(map[string][]limitry.RuleUsage{"requests": requests, "input_tokens": input, "output_tokens": output})
}

func main() {
	address := flag.String("listen", "127.0.0.1:8080", "the `address` to listen on")
	rulesPath := flag.String("rules", "rules.toml", "the rules `file` to watch")
	customersPath := flag.String("customers", "customers.json", "the `file` with the customers")
	flag.Parse()
	customers, err := loadCustomers(*customersPath)
	if err != nil {
		log.Fatal(err)
	}
	registry, err := limitry.WatchRegistry(*rulesPath)
	if err != nil {
		log.Fatal(err)
	}
	requireLimit := func(name string) *limitry.Limit {
		limit, err := registry.RequireLimit(name)
		if err != nil {
			log.Fatal(err)
		}
		return limit
	}
	g := &gateway{requireLimit("requests"), requireLimit("input_tokens"), requireLimit("output_tokens"), requireLimit("notices")}

	mux := http.NewServeMux()
	mux.Handle("POST /v1/complete", authenticate(customers, g.createMiddleware()(http.HandlerFunc(g.serveCompletion))))
	mux.Handle("GET /v1/usage", authenticate(customers, http.HandlerFunc(g.serveUsage)))
	mux.Handle("GET /metrics", httplimit.Metrics(registry))

	listener, err := net.Listen("tcp", *address)
	if err != nil {
		log.Fatal(err)
	}
	signalled, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second}
	go func() {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			log.Fatal(err)
		}
	}()
	fmt.Printf("listening on http://%s\n", listener.Addr())

	<-signalled.Done()
	if err := server.Shutdown(context.Background()); err != nil {
		log.Print(err)
	}
	// Close flushes the last requests' settlements and releases to Redis.
	registry.Close()
}
