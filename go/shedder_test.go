package limitry_test

import (
	"context"
	"errors"
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"limitry"
)

func waitForQueueLength(shedder *limitry.LoadShedder, length int) {
	for shedder.Snapshot().QueueLength != length {
		time.Sleep(time.Millisecond)
	}
}

func TestAShedderServesByPriorityAndShedsTheRest(t *testing.T) {
	clock := limitry.NewManualClock()
	registry := must(limitry.NewRegistry([]byte("[shedder.server]"), limitry.WithClock(clock)))
	shedder := registry.LoadShedder("server")
	if !registry.HasLoadShedder("server") || registry.HasLoadShedder("other") || registry.LoadShedder("server") != shedder {
		t.Fatal("the registry does not have exactly the shedder server")
	}
	var permits []*limitry.ShedderPermit
	for range shedder.Snapshot().Limit {
		permits = append(permits, must(shedder.Acquire(t.Context(), limitry.PermitRequest{})))
	}
	startCall := func(ctx context.Context, priority limitry.Priority) chan error {
		result, length := make(chan error), shedder.Snapshot().QueueLength
		go func() {
			_, err := shedder.Acquire(ctx, limitry.PermitRequest{Tenant: limitry.Text("acme"), Priority: priority})
			result <- err
		}()
		waitForQueueLength(shedder, length+1)
		return result
	}
	ctx, cancel := context.WithCancel(t.Context())
	low, cancelled := startCall(t.Context(), limitry.PriorityLow), startCall(ctx, limitry.PriorityHigh)
	high := startCall(t.Context(), limitry.PriorityHigh)
	cancel()
	if err := <-cancelled; err != context.Canceled {
		t.Error(err)
	}
	permits[0].Release()
	permits[0].Fail()
	if err := <-high; err != nil {
		t.Error(err)
	}
	clock.Advance(time.Second)
	err := <-low
	if overloaded, _ := errors.AsType[*limitry.OverloadedError](err); !errors.Is(err, limitry.ErrOverloaded) || overloaded.RetryAfter != time.Second {
		t.Error(err)
	}
	expected := limitry.LoadShedderSnapshot{Limit: 20, InFlight: 20, AdmittedCount: 21, ShedCount: 1}
	if actual := shedder.Snapshot(); actual != expected {
		t.Errorf("got %+v, expected %+v", actual, expected)
	}
}

func TestAnInvalidPermitRequestIsAnError(t *testing.T) {
	shedder := must(limitry.NewLoadShedder(limitry.LoadShedderSettings{}))
	for _, c := range []struct {
		shedder  *limitry.LoadShedder
		request  limitry.PermitRequest
		expected error
	}{
		{nil, limitry.PermitRequest{}, limitry.ErrClosed},
		{shedder, limitry.PermitRequest{Priority: 7}, limitry.ErrSettings},
		{shedder, limitry.PermitRequest{Tenant: limitry.Address(netip.Addr{})}, limitry.ErrKey},
	} {
		permit, err := c.shedder.Acquire(t.Context(), c.request)
		permit.Release()
		if !errors.Is(err, c.expected) {
			t.Errorf("got %v, expected %v", err, c.expected)
		}
	}
}

func TestAnUncontendedPermitAllocatesNothing(t *testing.T) {
	shedder := must(limitry.NewLoadShedder(limitry.LoadShedderSettings{}))
	count := testing.AllocsPerRun(1000, func() {
		permit, _ := shedder.Acquire(context.Background(), limitry.PermitRequest{Tenant: limitry.Text("acme")})
		permit.Release()
	})
	if count != 0 && !isRaceBuild() {
		t.Errorf("a call makes %v allocations, expected 0", count)
	}
}

// The clock never moves, so no call is shed.
func TestEveryWaiterGetsAPermitAndNoneLeaks(t *testing.T) {
	shedder := must(limitry.NewLoadShedder(limitry.LoadShedderSettings{}, limitry.WithClock(limitry.NewManualClock())))
	var group sync.WaitGroup
	var inFlight atomic.Int32
	for tenant := range uint64(100) {
		group.Go(func() {
			for range 50 {
				permit := must(shedder.Acquire(t.Context(), limitry.PermitRequest{Tenant: limitry.Integer(tenant)}))
				if count := inFlight.Add(1); count > 20 {
					t.Errorf("%d calls are in flight, expected at most 20", count)
				}
				runtime.Gosched()
				inFlight.Add(-1)
				permit.Release()
			}
		})
	}
	group.Wait()
	if snapshot := shedder.Snapshot(); snapshot.InFlight != 0 || snapshot.QueueLength != 0 {
		t.Errorf("%+v", snapshot)
	}
}

func TestAPauseDeniesItsKeyInEachBackend(t *testing.T) {
	for _, base := range createLimitInEachBackend(t) {
		limit := must(base.WithRules("gcra 5/s"))
		key := limitry.Text("paused")
		must(limit.Check(t.Context(), key))
		ended, cancel := context.WithCancel(t.Context())
		cancel()
		if err := limit.Pause(ended, key, time.Hour); err != nil {
			t.Fatal(err)
		}
		for range 3 {
			if decision := must(limit.Check(t.Context(), key)); decision.Reason() != limitry.ReasonLockedOut || decision.RetryAfter() < 59*time.Minute {
				t.Error(decision)
			}
		}
		must(limit.Reset(t.Context(), key))
		if decision := must(limit.Check(t.Context(), key)); !decision.Allowed() {
			t.Error(decision)
		}
	}
}
