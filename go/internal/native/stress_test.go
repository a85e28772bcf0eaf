package native

import (
	"context"
	"fmt"
	"io"
	"runtime"
	"runtime/pprof"
	"runtime/trace"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// callAtDepth calls work below depth stack frames, and reports whether every frame is intact
// afterwards.
func callAtDepth(depth int, work func()) bool {
	if depth == 0 {
		work()
		return true
	}
	canaries := [3]int{depth, -depth, depth * 7}
	return callAtDepth(depth-1, work) && *keepInMemory(&canaries) == [3]int{depth, -depth, depth * 7}
}

//go:noinline
func keepInMemory(canaries *[3]int) *[3]int { return canaries }

func TestChecksAreExactUnderGCProfilingAndStackGrowth(t *testing.T) {
	const size = 1 << 40
	rule := fmt.Sprint("token-bucket 0/s burst ", size)
	single, _ := NewLimiter(rule, Options{})
	keyed, _ := NewLimiter(rule, Options{Keyed: true})
	// A plan of several rules uses the most stack.
	multiRule, _ := NewLimit("api", rule+"; "+rule+"; in-flight 100; lockout 1min", LimitSettings{}, Options{})
	breaker, err := NewGuardHandle(DefaultSettings(), false, Options{})
	if err != nil || pprof.StartCPUProfile(io.Discard) != nil || trace.Start(io.Discard) != nil {
		t.Fatal("no breaker, profile or trace", err)
	}
	defer pprof.StopCPUProfile()
	defer trace.Stop()

	var calls atomic.Uint64
	runCalls := func() {
		// The key is on the goroutine's stack, which the runtime can move.
		text := [5]byte{'a', 'l', 'i', 'c', 'e'}
		for range 200 {
			var permit Permit
			isAdmitted, _, _ := permit.Enter(breaker, None)
			if !isAdmitted || permit.Finish(Success, false) != Success || !single.TryRun(Check, Key{}, 1).Allowed() ||
				!keyed.TryRun(Check, Key{Data: &text[0], First: 5, Kind: Bytes}, 1).Allowed() {
				t.Error("a call was refused")
			}
			var entry Entry
			var reservation Reservation
			key := Key{Data: &text[0], First: 5, Kind: Bytes}
			if entered, _ := entry.TryEnter(multiRule, key, 0); entered.Verdict != Invalid && !entered.Allowed() {
				t.Error("a permit was refused")
			}
			entry.Release()
			if reserved, err := reservation.Reserve(context.Background(), multiRule, key, 3, 0); err != nil || !reserved.Allowed() {
				t.Error("a reservation was refused", err)
			}
			reservation.Settle(1)
		}
		calls.Add(200)
	}
	var group sync.WaitGroup
	end := time.Now().Add(3 * time.Second)
	repeat := func(work func(round int)) {
		group.Go(func() {
			for round := 0; time.Now().Before(end); round++ {
				work(round)
			}
		})
	}
	repeat(func(int) { runtime.GC() })
	repeat(func(int) { runtime.Stack(make([]byte, 1<<16), true); time.Sleep(time.Millisecond) })
	repeat(func(int) { runCalls() })
	for range 6 {
		// A new goroutine has a small stack, so some calls happen just before it must grow.
		repeat(func(round int) {
			isIntact := make(chan bool)
			go func() { isIntact <- callAtDepth(round%150, runCalls) }()
			if !<-isIntact {
				t.Error("a frame was overwritten")
			}
		})
	}
	group.Wait()
	key := Key{Data: &[]byte("alice")[0], First: 5, Kind: Bytes}
	peek, _ := Claim{multiRule, key, 0}.Run(Peek)
	remaining := [3]uint64{single.TryRun(Check, Key{}, 0).Remaining, keyed.TryRun(Check, key, 0).Remaining, peek.Remaining}
	if expected := size - calls.Load(); remaining != [3]uint64{expected, expected, expected} {
		t.Errorf("%d tokens remain, expected %d", remaining, expected)
	}
	t.Log(calls.Load(), "calls of each")
}
