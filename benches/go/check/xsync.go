package main

import (
	"sync/atomic"
	"time"

	"github.com/puzpuzpuz/xsync/v4"
)

// This file is a hand-optimized baseline: one GCRA word for each key and rule, in an xsync map. It
// never evicts a key. A word is a theoretical arrival time, measured from startTime.

const (
	gcraInterval = time.Minute
	gcraCapacity = burst * gcraInterval
)

// time.Since reads only the monotonic clock, and time.Now reads two.
var startTime = time.Now()

// findWords returns the value for key, which it inserts if it is missing.
func findWords[Key comparable, Words any](table *xsync.Map[Key, *Words], key Key) *Words {
	if words, isFound := table.Load(key); isFound {
		return words
	}
	words, _ := table.LoadOrStore(key, new(Words))
	return words
}

// chargeWord reports whether a request of cost is admitted at now, and returns the time until the
// allowance is full.
func chargeWord(
	word *atomic.Int64, now time.Duration, cost int64,
) (resetAfter time.Duration, isAllowed bool) {
	for {
		arrival := word.Load()
		used, increment := max(time.Duration(arrival)-now, 0), time.Duration(cost)*gcraInterval
		if used > gcraCapacity-increment {
			return used, false
		}
		if word.CompareAndSwap(arrival, int64(now+used+increment)) {
			return used + increment, true
		}
	}
}

func allowWord(word *atomic.Int64, now time.Duration) bool {
	_, isAllowed := chargeWord(word, now, 1)
	return isAllowed
}

// newXsyncPeer returns a function that makes the call for the request at index, and reports whether
// it was admitted.
func (w *workload) newXsyncPeer() func(index int) bool {
	keys, table := w.keys, xsync.NewMap[string, *atomic.Int64]()
	w.drainKeys(func(key string) { chargeWord(findWords(table, key), time.Since(startTime), burst) })
	switch w.feature {
	case "fresh":
		table := xsync.NewMap[uint64, *atomic.Int64]()
		return func(int) bool { return allowWord(findWords(table, w.nextNewKey()), time.Since(startTime)) }
	case "two":
		table := xsync.NewMap[string, *[2]atomic.Int64]()
		return func(index int) bool {
			words, now := findWords(table, keys[index]), time.Since(startTime)
			return allowWord(&words[0], now) && allowWord(&words[1], now)
		}
	case "peek":
		return func(index int) bool {
			return time.Duration(findWords(table, keys[index]).Load())+gcraInterval-time.Since(startTime) <= gcraCapacity
		}
	case "admit":
		return func(index int) bool {
			resetAfter, isAllowed := chargeWord(findWords(table, keys[index]), time.Since(startTime), 1)
			remaining := (gcraCapacity - resetAfter) / gcraInterval
			return isAllowed && remaining > 0
		}
	}
	return func(index int) bool { return allowWord(findWords(table, keys[index]), time.Since(startTime)) }
}
