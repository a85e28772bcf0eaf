package grpclimit_test

import (
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"

	"limitry"
	"limitry/grpclimit"
)

func TestAShedCallIsUnavailableAndGetsItsTokensBack(t *testing.T) {
	registry, clock := loadRegistry("limit.a.rules = 'fixed-window 2/day'")
	shedder := registry.LoadShedder("server")
	server := grpc.NewServer(
		grpc.ChainUnaryInterceptor(grpclimit.Unary(registry.Limit("a")), grpclimit.ShedUnary(shedder, grpclimit.WithTenant(getUserKey))),
		grpc.StreamInterceptor(grpclimit.ShedStream(shedder)))
	client := connectClient(t, server, server.Serve)
	expectCheckStatus(t, client, "OK []")
	if result := openWatchStream(t.Context(), client); result != "open" || shedder.Snapshot().InFlight != 0 {
		t.Error(result, shedder.Snapshot())
	}

	var permits []*limitry.ShedderPermit
	for range shedder.Snapshot().Limit {
		permits = append(permits, must(shedder.Acquire(t.Context(), limitry.PermitRequest{})))
	}
	var group sync.WaitGroup
	group.Go(func() { expectCheckStatus(t, client, "Unavailable [1000] 1s") })
	group.Go(func() {
		if result := openWatchStream(t.Context(), client); result != "Unavailable [1000] 1s" {
			t.Error(result)
		}
	})
	for shedder.Snapshot().QueueLength < 2 {
		time.Sleep(time.Millisecond)
	}
	clock.Advance(time.Second)
	group.Wait()
	permits[0].Discard()
	expectCheckStatus(t, client, "OK []")
}
