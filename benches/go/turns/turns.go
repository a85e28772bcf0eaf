// Package turns lets benches/src/contender.rs time a contender that is written in Go.
package turns

import (
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// Must returns value, or panics if err is not nil.
func Must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// markTurnBoundary is where benches/instructions.rs has callgrind write a profile. It must have no
// stack check, because a function with one is entered again after the stack grows or the goroutine
// is preempted.
//
//go:noinline
//go:nosplit
func markTurnBoundary() {}

// Serve warms call up, and then times it as each line of stdin requests. call takes a request index
// below requestCount, and reports whether that request was admitted.
func Serve(call func(int) bool, requestCount int) {
	for index := range 2 * requestCount {
		call(index % requestCount)
	}
	ServeWithoutWarmUp(call, requestCount)
}

// ServeWithoutWarmUp is [Serve] for a caller that has done its own warm-up.
func ServeWithoutWarmUp(call func(int) bool, requestCount int) {
	run := func(first, count int) (admitted int64) {
		for i := first % requestCount; count > 0; count-- {
			if call(i) {
				admitted++
			}
			if i++; i == requestCount {
				i = 0
			}
		}
		return admitted
	}
	runTimed := func(first int, latenciesNanos []int32) (admitted int64) {
		origin := time.Now()
		for i := range latenciesNanos {
			before := time.Since(origin)
			admitted += run(first+i, 1)
			latenciesNanos[i] = int32(time.Since(origin) - before)
		}
		return admitted
	}
	runtime.GC()
	fmt.Println("ready")
	for {
		markTurnBoundary()
		var goroutines, first, count, measuresTail int
		if _, err := fmt.Scanln(&goroutines, &first, &count, &measuresTail); err != nil {
			return
		}
		var group sync.WaitGroup
		var admitted atomic.Int64
		latenciesNanos := make([]int32, max(1, goroutines*count*measuresTail))
		start := time.Now()
		for i := range goroutines {
			group.Go(func() {
				if from := first + i*requestCount/goroutines; measuresTail == 0 {
					admitted.Add(run(from, count))
				} else {
					admitted.Add(runTimed(from, latenciesNanos[i*count:][:count]))
				}
			})
		}
		group.Wait()
		elapsed := time.Since(start)
		slices.Sort(latenciesNanos)
		fmt.Println(elapsed.Nanoseconds(), admitted.Load(), latenciesNanos[len(latenciesNanos)*999/1000])
	}
}
