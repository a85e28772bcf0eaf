package rate_test

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"limitry/rate"
)

func TestAllowNWithTimesOutOfOrderDeniesNothingThatFits(t *testing.T) {
	const goroutineCount, callsPerGoroutine = 4, 50_000
	// The bucket refills between any two times, and has a token for each goroutine whose time has
	// been overtaken.
	limiter, start := rate.NewLimiter(1000, 10), time.Now()
	var step, denialCount atomic.Int64
	var group sync.WaitGroup
	for range goroutineCount {
		group.Go(func() {
			for range callsPerGoroutine {
				if !limiter.AllowN(start.Add(time.Duration(step.Add(1))*20*time.Millisecond), 1) {
					denialCount.Add(1)
				}
			}
		})
	}
	group.Wait()
	if count := denialCount.Load(); count != 0 {
		t.Errorf("%d calls were denied, expected 0", count)
	}
}
