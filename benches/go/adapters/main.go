// Adapters is a contender for benches/service.rs: adapters grpc|transport limited|none. Each call
// crosses loopback.
package main

import (
	"context"
	"io"
	"net"
	"net/http"
	"os"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"

	"limitry"
	"limitry-peers/turns"
	"limitry/grpclimit"
	"limitry/httplimit"
)

func newGRPCCall(listener net.Listener, registry *limitry.Registry) func(int) bool {
	var options []grpc.ServerOption
	if registry != nil {
		options = append(options, grpc.UnaryInterceptor(grpclimit.Unary(registry.Limit("a"))))
	}
	server := grpc.NewServer(options...)
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	go server.Serve(listener)
	client := grpc_health_v1.NewHealthClient(turns.Must(grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))))
	return func(int) bool {
		_, err := client.Check(context.Background(), &grpc_health_v1.HealthCheckRequest{})
		return err == nil
	}
}

func newHTTPCall(listener net.Listener, registry *limitry.Registry) func(int) bool {
	go http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, "[]") }))
	client, url := &http.Client{Transport: &http.Transport{}}, "http://"+listener.Addr().String()
	if registry != nil {
		client.Transport = httplimit.Transport(registry.Limit("a"), registry.Guard("a"), client.Transport)
	}
	return func(int) bool {
		response := turns.Must(client.Get(url))
		defer response.Body.Close()
		return turns.Must(io.Copy(io.Discard, response.Body)) == 2
	}
}

func main() {
	var registry *limitry.Registry
	if os.Args[2] == "limited" {
		registry = turns.Must(limitry.NewRegistry([]byte("limit.a.rules = 'token-bucket 100M/h'")))
	}
	newCall := map[string]func(net.Listener, *limitry.Registry) func(int) bool{"grpc": newGRPCCall, "transport": newHTTPCall}[os.Args[1]]
	turns.Serve(newCall(turns.Must(net.Listen("tcp", "127.0.0.1:0")), registry), 1000)
}
