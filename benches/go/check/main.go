// Check is a contender for the benchmarks: check CONTENDER FEATURE RULE MAX_KEYS REQUESTS_FILE.
package main

// static void nothing(void) {}
import "C"

import (
	"os"
	"strconv"
	"strings"

	"limitry-peers/turns"
)

const (
	batchSize = 32
	// A single limiter gains a billion tokens a second. A key gains one a minute, and holds burst.
	billion, burst = 1_000_000_000, 100_000_000
)

// A workload is the program's arguments and requests. Keys that begin with x are drained before the
// run.
type workload struct {
	feature, rule string
	maxKeys       int
	keys          []string
	// limiterIndexes has each request's index among maxKeys separate limiters.
	limiterIndexes []int32
	newKeyCount    uint64
	cancel         func()
}

func (w *workload) nextNewKey() uint64 {
	w.newKeyCount++
	return w.newKeyCount * 0x9e3779b97f4a7c15
}

func (w *workload) drainKeys(charge func(key string)) {
	for _, key := range w.keys {
		if key[0] == 'x' {
			charge(key)
		}
	}
}

func main() {
	contender, keys := os.Args[1], strings.Fields(string(turns.Must(os.ReadFile(os.Args[5]))))
	w := &workload{feature: os.Args[2], rule: os.Args[3], maxKeys: turns.Must(strconv.Atoi(os.Args[4])), keys: keys}
	for _, key := range keys {
		w.limiterIndexes = append(w.limiterIndexes, int32(turns.Must(strconv.ParseUint(key[len(key)-16:], 16, 64))%uint64(w.maxKeys)))
	}
	calls := len(keys)
	if w.feature == "shared" {
		calls = 1000
	}
	switch {
	case w.feature == "size":
		serveSize()
	case contender == "empty cgo call":
		turns.Serve(func(int) bool { C.nothing(); return true }, calls)
	case contender != "limitry":
		turns.Serve(w.newPeerCall(contender), calls)
	case w.feature == "batch":
		turns.Serve(w.newLimitryCall(), calls/batchSize)
	default:
		turns.Serve(w.newLimitryCall(), calls)
	}
}
