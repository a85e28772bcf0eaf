package main

import (
	"fmt"
	"os"
	"runtime"
	"runtime/debug"

	"limitry-peers/turns"
	"limitry/rate"
)

func readResidentBytes() (bytes int) {
	debug.FreeOSMemory()
	turns.Must(fmt.Sscan(string(turns.Must(os.ReadFile("/proc/self/statm"))), &bytes, &bytes))
	return bytes * os.Getpagesize()
}

// serveSize reads a count from stdin, creates that many limiters, and prints the resident bytes of
// each, including native memory.
func serveSize() {
	fmt.Println("ready")
	var count int
	turns.Must(fmt.Scanln(&count))
	limiters := make([]*rate.Limiter, count)
	for i := range limiters {
		limiters[i] = nil
	}
	before := readResidentBytes()
	for i := range limiters {
		limiters[i] = rate.NewLimiter(1, 9)
		limiters[i].Allow()
	}
	fmt.Println((readResidentBytes() - before) / count)
	runtime.KeepAlive(limiters)
}
