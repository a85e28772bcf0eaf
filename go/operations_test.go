package limitry_test

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"runtime"
	"runtime/pprof"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"limitry"
)

var alice = limitry.Text("alice")

func TestChargeRefundResetAndSetRule(t *testing.T) {
	clock := limitry.NewManualClock()
	keyed := must(limitry.NewKeyedLimiter("token-bucket 1/s burst 5", limitry.WithClock(clock)))
	expectDecision(t, keyed.Charge(alice, 8), limitry.Allow, 0, 0)
	granted, decision := keyed.TakeUpTo(alice, 2)
	expectDecision(t, decision, limitry.Deny, granted, 4*time.Second)
	keyed.Refund(alice, 5)
	expectDecision(t, keyed.Peek(alice), limitry.Allow, 2, 0)
	if err := keyed.SetRule("token-bucket 1/s burst 9"); err != nil {
		t.Fatal(err)
	}
	expectDecision(t, keyed.PeekN(alice, 7), limitry.Deny, 6, time.Second)
	keyed.Reset(alice)
	expectDecision(t, keyed.Check(alice), limitry.Allow, 8, 0)
	keyed.ResetAll()
	expectDecision(t, keyed.Check(alice), limitry.Allow, 8, 0)

	single := must(limitry.NewLimiter("fixed-window 5/s", limitry.WithClock(clock)))
	if granted, _ := single.TakeUpTo(9); granted != 5 {
		t.Errorf("%d granted", granted)
	}
	single.Refund(3)
	expectDecision(t, single.Charge(1), limitry.Allow, 2, 0)
	single.Reset()
	expectDecision(t, single.Peek(), limitry.Allow, 5, 0)
	if err := single.SetRule("token-bucket 5/s"); !errors.Is(err, limitry.ErrRule) {
		t.Errorf("changing the algorithm gave %v", err)
	}
}

func TestCancellingTwiceRefundsOnce(t *testing.T) {
	limiter := must(limitry.NewLimiter("fixed-window 5/s", limitry.WithClock(limitry.NewManualClock())))
	reservation := limiter.Reserve(2, 0)
	expectDecision(t, limiter.Reserve(3, 0).Decision(), limitry.Allow, 0, 0)
	reservation.Cancel()
	reservation.Cancel()
	expectDecision(t, limiter.Reserve(3, time.Hour).Decision(), limitry.Delay, 0, time.Second)
}

func TestWaitFailsImmediatelyAndConsumesNothing(t *testing.T) {
	limiter := must(limitry.NewKeyedLimiter("token-bucket 1/h", limitry.WithMaxKeys(1)))
	timeoutCtx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	cancelledCtx, cancelNow := context.WithCancel(t.Context())
	cancelNow()
	for _, c := range []struct{ actual, expected error }{
		{limiter.Wait(cancelledCtx, alice), context.Canceled},
		{limiter.WaitN(timeoutCtx, alice, 2), limitry.ErrNever},
		{limiter.Wait(timeoutCtx, alice), nil},
		{limiter.Wait(timeoutCtx, alice), limitry.ErrDeadline},
		{limiter.Wait(timeoutCtx, alice), context.DeadlineExceeded},
		{limiter.Wait(timeoutCtx, limitry.Text("bob")), nil},
		{limiter.Wait(timeoutCtx, limitry.Text("bob")), limitry.ErrFull},
		{limiter.Wait(timeoutCtx, limitry.Address(netip.Addr{})), limitry.ErrKey},
		{new(limitry.Limiter).Wait(timeoutCtx), limitry.ErrClosed},
	} {
		if !errors.Is(c.actual, c.expected) {
			t.Errorf("got %v, expected %v", c.actual, c.expected)
		}
	}
	if wait := limiter.Peek(alice).RetryAfter(); wait > time.Hour {
		t.Errorf("RetryAfter is %v, expected at most 1h", wait)
	}
}

func TestWaitersHoldNoThreadAndCancelWithTheirContext(t *testing.T) {
	const waiterCount = 500
	limiter := must(limitry.NewLimiter("leaky-bucket 1/h", limitry.WithClock(limitry.NewManualClock())))
	limiter.Check()
	waitUntilQueued := func(count int) {
		for limiter.Peek().RetryAfter() != time.Duration(count+1)*time.Hour {
			runtime.Gosched()
		}
	}
	threadCount := pprof.Lookup("threadcreate").Count()
	var cancels []context.CancelFunc
	results := make(chan error)
	for i := range waiterCount {
		ctx, cancel := context.WithCancel(t.Context())
		cancels = append(cancels, cancel)
		go func() { results <- limiter.Wait(ctx) }()
		waitUntilQueued(i + 1)
	}
	if newThreadCount := pprof.Lookup("threadcreate").Count() - threadCount; newThreadCount > waiterCount/5 {
		t.Errorf("%d threads were created, expected at most %d", newThreadCount, waiterCount/5)
	}
	for i := range waiterCount {
		cancels[waiterCount-1-i]()
		if err := <-results; !errors.Is(err, context.Canceled) {
			t.Fatal(err)
		}
	}
	expectDecision(t, limiter.Peek(), limitry.Deny, 0, time.Hour)
}

func TestWaitPacesEveryAlgorithm(t *testing.T) {
	for _, algorithm := range []limitry.Rule{"token-bucket", "leaky-bucket", "fixed-window", "sliding-window"} {
		limiter, start := must(limitry.NewLimiter(algorithm+" 1/5ms")), time.Now()
		for range 5 {
			if err := limiter.Wait(t.Context()); err != nil {
				t.Fatal(err)
			}
		}
		if elapsed := time.Since(start); elapsed < 15*time.Millisecond {
			t.Errorf("%s took %v", algorithm, elapsed)
		}
	}
}

func TestCheckAll(t *testing.T) {
	site := must(limitry.NewLimiter("token-bucket 0/s burst 10"))
	users := must(limitry.NewKeyedLimiter("token-bucket 0/s burst 2"))
	expectDecision(t, limitry.CheckAll(site.Claim(1), users.Claim(limitry.Text("bob"), 1), users.Claim(alice, 2)), limitry.Allow, 0, 0)
	if refusal := limitry.CheckAll(site.Claim(1), users.Claim(alice, 1)); refusal.Allowed() || refusal.RefusedBy() != 1 {
		t.Errorf("%+v", refusal)
	}
	expectDecision(t, limitry.CheckAll(site.Claim(1), limitry.Claim{}), limitry.Invalid, 0, 0)
	expectDecision(t, limitry.CheckAll(make([]limitry.Claim, 65)...), limitry.Invalid, 0, 0)
	expectDecision(t, site.Peek(), limitry.Allow, 9, 0)
	if !limitry.CheckAll().Allowed() {
		t.Error("CheckAll refused an empty list of claims")
	}
}

func TestABatchDecidesAsTheSameCallsWould(t *testing.T) {
	const rule = "token-bucket 0/s burst 9"
	batched, plain := must(limitry.NewKeyedLimiter(rule)), must(limitry.NewKeyedLimiter(rule))
	kinds := []limitry.Key{
		alice, {}, limitry.Integer(7), limitry.Text(strings.Repeat("k", 5000)), limitry.Address(netip.IPv6Loopback()),
	}
	var keys []limitry.Key
	var costs []uint64
	for i := range 200 {
		keys, costs = append(keys, kinds[i*i%len(kinds)], kinds[i%len(kinds)]), append(costs, uint64(i%3))
	}
	keys[3] = limitry.Address(netip.Addr{})
	decisions := batched.CheckBatchN(nil, keys, costs)
	for i, key := range keys {
		if expected := plain.CheckN(key, append(costs, 1)[min(i, len(costs))]); decisions[i] != expected {
			t.Fatalf("key %d: got %+v, expected %+v", i, decisions[i], expected)
		}
	}
}

func TestCloseMayRaceWithAnyCall(t *testing.T) {
	for range 50 {
		limiter := must(limitry.NewKeyedLimiter("token-bucket 1/h"))
		reservation := limiter.Reserve(alice, 1, 0)
		var group sync.WaitGroup
		for _, work := range []func(key limitry.Key){
			func(key limitry.Key) { limiter.Check(key) },
			func(key limitry.Key) { limiter.CheckBatch(nil, []limitry.Key{key, alice}) },
			func(key limitry.Key) { limitry.CheckAll(limiter.Claim(key, 1), limiter.Claim(alice, 0)) },
			func(key limitry.Key) { limiter.Reserve(key, 1, time.Hour).Cancel() },
		} {
			group.Go(func() {
				for key := range uint64(500) {
					work(limitry.Integer(key))
				}
			})
		}
		runtime.GC()
		if err := errors.Join(limiter.Close(), limiter.Close()); err != nil {
			t.Fatal(err)
		}
		group.Wait()
		expectDecision(t, limiter.Check(limitry.Text("late")), limitry.Invalid, 0, 0)
		if err := limiter.SetRule("token-bucket 2/h"); !errors.Is(err, limitry.ErrClosed) {
			t.Fatal(err)
		}
		// Only the reservation still refers to the limiter.
		runtime.GC()
		reservation.Cancel()
	}
}

func TestCloseAdmitsNothingAndWakesWaiters(t *testing.T) {
	// A long key keeps a check in the library long enough to overlap with Close.
	key := limitry.Text(strings.Repeat("k", 1<<16))
	for range 100 {
		limiter := must(limitry.NewKeyedLimiter("token-bucket 1/h"))
		limiter.Check(key)
		waited, checked := make(chan error), make(chan limitry.Verdict)
		go func() { waited <- limiter.Wait(t.Context(), key) }()
		go func() {
			verdict := limitry.Deny
			for verdict == limitry.Deny {
				verdict = limiter.Check(key).Verdict()
			}
			checked <- verdict
		}()
		time.Sleep(200 * time.Microsecond)
		limiter.Close()
		if err, verdict := <-waited, <-checked; !errors.Is(err, limitry.ErrClosed) || verdict != limitry.Invalid {
			t.Fatal(err, verdict)
		}
	}
}

func readResidentMegabytes(t *testing.T) int {
	statm, err := os.ReadFile("/proc/self/statm")
	if err != nil {
		t.Fatal(err)
	}
	return must(strconv.Atoi(strings.Fields(string(statm))[1])) * os.Getpagesize() >> 20
}

func TestNativeMemoryIsFreedByCloseOrByACollection(t *testing.T) {
	for name, free := range map[string]func(*limitry.KeyedLimiter){
		"Close":        func(limiter *limitry.KeyedLimiter) { limiter.Close() },
		"a collection": func(*limitry.KeyedLimiter) {},
	} {
		limiter := must(limitry.NewKeyedLimiter("token-bucket 1/h"))
		keys := make([]limitry.Key, 1000)
		var decisions []limitry.Decision
		for round := range uint64(2000) {
			for i := range keys {
				keys[i] = limitry.Integer(round*1000 + uint64(i))
			}
			decisions = limiter.CheckBatch(decisions[:0], keys)
		}
		full := readResidentMegabytes(t)
		free(limiter)
		for tries := 0; readResidentMegabytes(t) > full-25; tries++ {
			if name == "Close" || tries == 500 {
				t.Fatalf("after %s, %d of %d MB are resident", name, readResidentMegabytes(t), full)
			}
			runtime.GC()
			time.Sleep(10 * time.Millisecond)
		}
	}
}
