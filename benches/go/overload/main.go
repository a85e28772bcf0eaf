// Overload has the contenders for benches/overload: overload call NAME, overload serve NAME, or
// overload simulate NAME MAILBOX.
package main

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"runtime"

	"limitry"
	"limitry-peers/turns"
	"limitry/httplimit"
)

// workIterations is WORK_ITERATIONS in benches/overload/real_servers.rs.
const workIterations = 2_500_000

func createCall(name string) func(int) bool {
	if name == "limitry" {
		shedder := turns.Must(limitry.NewLoadShedder(limitry.LoadShedderSettings{}))
		return func(int) bool {
			permit, err := shedder.Acquire(context.Background(), limitry.PermitRequest{})
			permit.Release()
			return err == nil
		}
	}
	limiter := createPeer(name)
	return func(int) bool {
		permit := limiter.acquire()
		if permit != nil {
			limiter.release(permit)
		}
		return permit != nil
	}
}

func runWork(http.ResponseWriter, *http.Request) {
	state := uint64(1)
	for range workIterations {
		state ^= state << 13
		state ^= state >> 7
		state ^= state << 17
	}
	runtime.KeepAlive(state)
}

func createHandler(name string) http.Handler {
	switch name {
	case "none":
		return http.HandlerFunc(runWork)
	case "limitry":
		return httplimit.Shed(turns.Must(limitry.NewLoadShedder(limitry.LoadShedderSettings{})))(http.HandlerFunc(runWork))
	}
	limiter := createPeer(name)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		permit := limiter.acquire()
		if permit == nil {
			w.WriteHeader(http.StatusServiceUnavailable)
			return
		}
		defer limiter.release(permit)
		runWork(w, r)
	})
}

// serve responds to each line of stdin with the server's port.
func serve(name string) {
	listener := turns.Must(net.Listen("tcp", "127.0.0.1:0"))
	go http.Serve(listener, createHandler(name))
	fmt.Println("ready")
	for {
		if _, err := fmt.Scanln(new(string)); err != nil {
			return
		}
		fmt.Println(listener.Addr().(*net.TCPAddr).Port)
	}
}

func main() {
	switch mode, name := os.Args[1], os.Args[2]; mode {
	case "call":
		turns.Serve(createCall(name), 1<<16)
	case "serve":
		serve(name)
	case "simulate":
		simulate(name, os.Args[3])
	}
}
