package grpclimit_test

import (
	"net"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health/grpc_health_v1"

	"limitry/grpclimit"
)

func TestTheSameLimitAndKeyAreChargedOnce(t *testing.T) {
	registry, _ := loadRegistry("limit.a.rules = ['gcra 3/3s', 'in-flight 1']")
	unary, stream := grpclimit.Unary(registry.Limit("a")), grpclimit.Stream(registry.Limit("a"))
	server := grpc.NewServer(grpc.ChainUnaryInterceptor(unary, unary), grpc.ChainStreamInterceptor(stream, stream))
	client := connectClient(t, server, func(listener net.Listener) error { return server.Serve(listener) })
	expectCheckStatus(t, client, "OK []")
	expectCheckStatus(t, client, "OK []")
	if _, err := must(client.Watch(t.Context(), &grpc_health_v1.HealthCheckRequest{})).Recv(); err != nil {
		t.Error(err)
	}
}

func TestAHigherInnerCostIsNotDeniedByTheCallsOwnPermit(t *testing.T) {
	registry, _ := loadRegistry("limit.a.rules = ['gcra 10/day', 'in-flight 1']")
	inner := grpclimit.Unary(registry.Limit("a"), grpclimit.WithCost(func(grpclimit.Call) uint64 { return 3 }))
	server := grpc.NewServer(grpc.ChainUnaryInterceptor(grpclimit.Unary(registry.Limit("a")), inner))
	client := connectClient(t, server, func(listener net.Listener) error { return server.Serve(listener) })
	for index := range 5 {
		if _, err := client.Check(t.Context(), &grpc_health_v1.HealthCheckRequest{}); (err == nil) != (index < 3) {
			t.Errorf("call %d: %v", index, err)
		}
	}
}
