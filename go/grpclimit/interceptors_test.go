package grpclimit_test

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"limitry"
	"limitry/grpclimit"
	"limitry/httplimit"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func loadRegistry(rules string) (*limitry.Registry, *limitry.ManualClock) {
	clock := limitry.NewManualClock()
	return must(limitry.NewRegistry([]byte(rules), limitry.WithClock(clock))), clock
}

func connectClient(
	t *testing.T, server *grpc.Server, serve func(net.Listener) error, options ...grpc.DialOption,
) grpc_health_v1.HealthClient {
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	go serve(listener)
	connection := must(grpc.NewClient(listener.Addr().String(), append(options, grpc.WithTransportCredentials(insecure.NewCredentials()))...))
	t.Cleanup(func() { connection.Close(); listener.Close() })
	return grpc_health_v1.NewHealthClient(connection)
}

// summarizeStatus formats the code of err, and the retry time from trailer and from the details.
func summarizeStatus(err error, trailer metadata.MD) string {
	text := fmt.Sprint(status.Code(err), trailer.Get("grpc-retry-pushback-ms"))
	for _, detail := range status.Convert(err).Details() {
		text += " " + detail.(*errdetails.RetryInfo).RetryDelay.AsDuration().String()
	}
	return text
}

func expectCheckStatus(t *testing.T, client grpc_health_v1.HealthClient, expected string, headers ...string) {
	t.Helper()
	var trailer metadata.MD
	_, err := client.Check(metadata.AppendToOutgoingContext(t.Context(), headers...), &grpc_health_v1.HealthCheckRequest{}, grpc.Trailer(&trailer))
	if actual := summarizeStatus(err, trailer); actual != expected {
		t.Errorf("got %q, expected %q", actual, expected)
	}
}

func openWatchStream(ctx context.Context, client grpc_health_v1.HealthClient) string {
	stream := must(client.Watch(ctx, &grpc_health_v1.HealthCheckRequest{}))
	if _, err := stream.Recv(); err != nil {
		return summarizeStatus(err, stream.Trailer())
	}
	return "open"
}

func getUserKey(call grpclimit.Call) (limitry.Key, bool) {
	if ids := metadata.ValueFromIncomingContext(call.Context, "user"); len(ids) > 0 {
		return limitry.Text(ids[0]), true
	}
	return limitry.Key{}, false
}

func TestCallsAndStreams(t *testing.T) {
	registry, _ := loadRegistry("limit.api = { rules = ['gcra 2/3s', 'in-flight 1'], blocked = 'mallory' }\nhttp.trusted_proxies = '127.0.0.1'")
	api := registry.Limit("api")
	server := grpc.NewServer(
		grpc.ChainUnaryInterceptor(grpclimit.Unary(api, grpclimit.WithKey(getUserKey))),
		grpc.ChainStreamInterceptor(grpclimit.Stream(api, grpclimit.WithKey(getUserKey))))
	client := connectClient(t, server, server.Serve)
	for _, headers := range [][]string{nil, {"user", "alice"}, {"x-forwarded-for", "192.0.2.1"}} {
		for _, expected := range []string{"OK []", "OK []", "ResourceExhausted [1500] 1.5s"} {
			expectCheckStatus(t, client, expected, headers...)
		}
	}
	expectCheckStatus(t, client, "ResourceExhausted [-1]", "user", "mallory")

	bob := metadata.AppendToOutgoingContext(t.Context(), "user", "bob")
	ctx, cancel := context.WithCancel(bob)
	if first, second := openWatchStream(ctx, client), openWatchStream(bob, client); first != "open" || second != "ResourceExhausted [10] 10ms" {
		t.Error(first, second)
	}
	cancel()
	for start := time.Now(); openWatchStream(bob, client) != "open"; time.Sleep(time.Millisecond) {
		if time.Since(start) > 10*time.Second {
			t.Fatal("the stream is still in flight")
		}
	}
	registry.Close()
	expectCheckStatus(t, client, "Unavailable []")
}

func TestALaterRefusalConsumesNothing(t *testing.T) {
	registry, clock := loadRegistry("limit.out.rules = 'gcra 1/h'\nlimit.out.plans.pro = 'gcra 4/h'\nlimit.in.rules = 'gcra 1/s'")
	isAnonymous := func(call grpclimit.Call) bool { _, hasUser := getUserKey(call); return !hasUser }
	server := grpc.NewServer(grpc.ChainUnaryInterceptor(
		grpclimit.Unary(registry.Limit("out"), grpclimit.WithPlan(func(grpclimit.Call) string { return "pro" }),
			grpclimit.WithCost(func(grpclimit.Call) uint64 { return 2 })),
		grpclimit.Unary(registry.Limit("in"), grpclimit.And(registry.Limit("absent"), grpclimit.WithSkip(isAnonymous)))))
	client := connectClient(t, server, server.Serve)
	expectCheckStatus(t, client, "Internal []", "user", "alice")
	expectCheckStatus(t, client, "OK []")
	expectCheckStatus(t, client, "ResourceExhausted [1000] 1s")
	clock.Advance(time.Second)
	expectCheckStatus(t, client, "OK []")
	expectCheckStatus(t, client, "ResourceExhausted [1799000] 29m59s")
}

func TestARetryingClientWaitsForThePushback(t *testing.T) {
	registry := must(limitry.NewRegistry([]byte("limit.api.rules = 'gcra 1/200ms'")))
	server := grpc.NewServer(grpc.UnaryInterceptor(grpclimit.Unary(registry.Limit("api"))))
	client := connectClient(t, server, server.Serve, grpc.WithDefaultServiceConfig(`{"methodConfig": [{"name": [{}], "retryPolicy": {"maxAttempts": 2,
		"initialBackoff": "0.001s", "maxBackoff": "0.001s", "backoffMultiplier": 1, "retryableStatusCodes": ["RESOURCE_EXHAUSTED"]}}]}`))
	for range 3 {
		expectCheckStatus(t, client, "OK []")
	}
}

func TestBehindTheHTTPMiddleware(t *testing.T) {
	registry, _ := loadRegistry("limit.api.rules = 'gcra 2/3s'")
	server := grpc.NewServer()
	web := &http.Server{Handler: httplimit.Middleware(registry.Limit("api"))(server), Protocols: new(http.Protocols)}
	web.Protocols.SetUnencryptedHTTP2(true)
	client := connectClient(t, server, web.Serve)
	expectCheckStatus(t, client, "OK []")
	if first, second := openWatchStream(t.Context(), client), openWatchStream(t.Context(), client); first != "open" || second != "ResourceExhausted [1500]" {
		t.Error(first, second)
	}
	expectCheckStatus(t, client, "ResourceExhausted [1500]")
}
