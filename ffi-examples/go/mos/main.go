// Command mos is a set-top-box backend whose three heavy endpoints are limited for each user.
package main

import (
	"context"
	_ "embed"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"limitry"
	"limitry/httplimit"
	"limitry/promlimit"
)

//go:embed rules.toml
var bundledRules []byte

// getUserKey returns the key in X-User-Id, which an authenticating proxy is assumed to set. Text
// keys and address keys never share a count, so a user cannot drain an address's limit by using it
// as a name.
func getUserKey(r *http.Request) (limitry.Key, bool) {
	id := r.Header.Get("X-User-Id")
	return limitry.Text(id), id != ""
}

// getPlanName returns the plan in X-Plan, which an authenticating proxy is assumed to set.
func getPlanName(r *http.Request) string { return r.Header.Get("X-Plan") }

func newStaticHandler(name string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `["%s-1","%s-2"]`, name, name)
	}
}

func newBackendHandler(guard *limitry.Guard, backend string) http.HandlerFunc {
	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 100, Proxy: http.ProxyFromEnvironment}}
	fetch := func(ctx context.Context) ([]byte, error) {
		request, err := http.NewRequestWithContext(ctx, http.MethodGet, backend, nil)
		if err != nil {
			return nil, err
		}
		response, err := client.Do(request)
		if err != nil {
			return nil, err
		}
		defer response.Body.Close()
		if response.StatusCode >= http.StatusBadRequest {
			return nil, fmt.Errorf("the backend's status is %s, expected one below 400", response.Status)
		}
		return io.ReadAll(response.Body)
	}
	return func(w http.ResponseWriter, r *http.Request) {
		body, _ := limitry.Do(r.Context(), guard, fetch, func(context.Context, error) ([]byte, error) { return nil, nil })
		w.Header().Set("Content-Type", "application/json")
		if body == nil {
			w.Header().Set("X-Fallback", "1")
			body = []byte("[]")
		}
		w.Write(body)
	}
}

func loadRegistry(path string) (*limitry.Registry, error) {
	if path == "" {
		return limitry.NewRegistry(bundledRules)
	}
	return limitry.WatchRegistry(path)
}

func main() {
	address := flag.String("listen", "127.0.0.1:8080", "the `address` to listen on")
	rules := flag.String("rules", "", "the rules `file` to watch, instead of the bundled rules")
	backend := flag.String("backend", "", "the `URL` that each endpoint fetches")
	flag.Parse()
	if parsed, err := url.Parse(*backend); flag.NArg() > 0 || (*backend != "" && (err != nil || parsed.Host == "")) {
		log.Fatal("usage: mos-go [--listen ADDR] [--rules FILE] [--backend URL]")
	}
	registry, err := loadRegistry(*rules)
	if err != nil {
		log.Fatal(err)
	}

	var site []httplimit.Option
	if limit, err := registry.RequireLimit("site"); err == nil {
		everyone := httplimit.WithKey(func(*http.Request) (limitry.Key, bool) { return limitry.Text("everyone"), true })
		site = []httplimit.Option{httplimit.And(limit, everyone)}
	}
	shed := func(handler http.Handler, _ limitry.Priority) http.Handler { return handler }
	if registry.HasLoadShedder("server") {
		shed = func(handler http.Handler, priority limitry.Priority) http.Handler {
			withPriority := httplimit.WithPriority(func(*http.Request) limitry.Priority { return priority })
			return httplimit.Shed(registry.LoadShedder("server"), httplimit.WithTenant(getUserKey), withPriority)(handler)
		}
	}
	mux := http.NewServeMux()
	for _, name := range []string{"adlist", "app_recommend", "screens"} {
		endpoint := newStaticHandler(name)
		if *backend != "" {
			endpoint = newBackendHandler(registry.Guard("backend"), *backend)
		}
		limited := httplimit.Middleware(registry.Limit(name), append(site, httplimit.WithKey(getUserKey), httplimit.WithPlan(getPlanName))...)
		mux.Handle("GET /v2/mos/"+name, limited(shed(endpoint, limitry.PriorityNormal)))
	}
	prometheus.MustRegister(promlimit.Collector(registry))
	mux.Handle("GET /metrics", shed(promhttp.Handler(), limitry.PriorityHigh))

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
