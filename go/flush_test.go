package limitry_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"limitry"
)

// A flakyProxy forwards connections to the test's Redis, or while it is down, closes them.
type flakyProxy struct {
	url    string
	isDown atomic.Bool
}

func startFlakyProxy(t *testing.T) *flakyProxy {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { listener.Close() })
	proxy := &flakyProxy{url: "redis://" + listener.Addr().String()}
	forward := func(from, to net.Conn) {
		defer from.Close()
		defer to.Close()
		buffer := make([]byte, 1<<16)
		for {
			length, err := from.Read(buffer)
			if err != nil || proxy.isDown.Load() {
				return
			}
			to.Write(buffer[:length])
		}
	}
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			server, err := net.Dial("tcp", strings.TrimPrefix(os.Getenv("REDIS_URL"), "redis://"))
			if err != nil {
				client.Close()
				continue
			}
			go forward(client, server)
			go forward(server, client)
		}
	}()
	return proxy
}

func TestSettlementsSurviveAnOutage(t *testing.T) {
	for _, method := range []string{"Flush", "Close"} {
		proxy, ctx, key := startFlakyProxy(t), t.Context(), limitry.Text("alice")
		settings := limitry.StoreSettings{Prefix: fmt.Sprint(time.Now().UnixNano()), Deadline: 10 * time.Second}
		connect := func(url string) (*limitry.Store, *limitry.SharedLimiter) {
			store, err := limitry.NewStore(url, settings)
			if err != nil {
				t.Fatal(err)
			}
			t.Cleanup(func() { store.Close() })
			limiter, err := limitry.NewSharedLimiter(store, "budget", "token-bucket 1/day burst 10000")
			if err != nil {
				t.Fatal(err)
			}
			return store, limiter
		}
		store, limiter := connect(proxy.url)
		_, observer := connect(os.Getenv("REDIS_URL"))
		var reservations []*limitry.Reservation
		for range 20 {
			reservation, _ := limiter.Reserve(ctx, key, 100, 0)
			reservations = append(reservations, reservation)
		}

		proxy.isDown.Store(true)
		var settlements sync.WaitGroup
		for _, reservation := range reservations {
			settlements.Go(func() { reservation.Settle(10) })
		}
		settlements.Wait()
		briefCtx, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
		if err := store.Flush(briefCtx); !errors.Is(err, context.DeadlineExceeded) || store.Health().UnsyncedChanges != 20 {
			t.Errorf("Flush during the outage: %v, with %+v", err, store.Health())
		}
		cancel()
		proxy.isDown.Store(false)
		if method == "Close" {
			store.Close()
			if err := store.Flush(ctx); !errors.Is(err, limitry.ErrClosed) {
				t.Errorf("Flush after Close: %v", err)
			}
		} else if err := store.Flush(ctx); err != nil {
			t.Error(err)
		}
		if decision, _ := observer.Peek(ctx, key); decision.Remaining() != 9800 {
			t.Errorf("after %s, %d tokens remain, expected 9800", method, decision.Remaining())
		}
	}
}

func TestFlushOfARegistryWithoutRedisReturnsAtOnce(t *testing.T) {
	registry, err := limitry.NewRegistry([]byte("limit.api.rules = 'token-bucket 1/s'"))
	if err != nil {
		t.Fatal(err)
	}
	if err := registry.Flush(t.Context()); err != nil {
		t.Error(err)
	}
}
