// Shared is a contender for benches/shared.rs: shared NAME KEYS BURST CALLERS LIMITS. For each line
// of input, it calls for that many milliseconds, and prints the number of calls and the 99th
// percentile in nanoseconds.
package main

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-redis/redis_rate/v10"
	"github.com/redis/go-redis/v9"

	"limitry"
	"limitry-peers/rueidisrate"
	"limitry-peers/turns"
)

// Only one call in sampleInterval is timed, because reading the clock would dominate the cost of a
// cached refusal.
const sampleInterval = 16

// newContender returns a function that reports whether Redis admitted a key.
func newContender(name string, burst int, hasSite bool) func(string) bool {
	ctx, url := context.Background(), os.Getenv("REDIS_URL")
	if name == "Go" {
		store := turns.Must(limitry.NewStore(url, limitry.StoreSettings{Deadline: 5 * time.Second}))
		limiter := turns.Must(limitry.NewSharedLimiter(store, "api", limitry.TokenBucket(1, time.Hour, uint64(burst))))
		site := turns.Must(limitry.NewSharedLimiter(store, "site", limitry.TokenBucket(1, time.Hour, uint64(burst))))
		return func(key string) bool {
			var decision limitry.Decision
			if hasSite {
				decision = limitry.CheckAll(site.Claim(limitry.Text("all"), 1), limiter.Claim(limitry.Text(key), 1))
			} else {
				decision = turns.Must(limiter.Check(ctx, limitry.Text(key)))
			}
			if decision.Source() != limitry.SourceRedis {
				panic("the fallback decided a call, expected Redis")
			}
			return decision.Allowed()
		}
	}
	client := redis.NewClient(turns.Must(redis.ParseURL(url)))
	limiter := redis_rate.NewLimiter(client)
	if name == "redis_rate, pipelined" {
		limiter = redis_rate.NewLimiter(turns.Must(client.AutoPipeline()))
	}
	limit := redis_rate.Limit{Rate: 1, Period: time.Hour, Burst: burst}
	allow := func(key string) bool { return turns.Must(limiter.Allow(ctx, key, limit)).Allowed > 0 }
	if name == "rueidis" {
		allow = rueidisrate.New(ctx, url, limit)
	}
	return func(key string) bool { return allow(key) && (!hasSite || allow("all")) }
}

func main() {
	keys := make([]string, turns.Must(strconv.Atoi(os.Args[2])))
	burst := turns.Must(strconv.Atoi(os.Args[3]))
	callers := turns.Must(strconv.Atoi(os.Args[4]))
	for i := range keys {
		keys[i] = fmt.Sprintf("customer:%016x", uint64(i)*0x9e3779b97f4a7c15)
	}
	call := newContender(os.Args[1], burst, os.Args[5] == "2")
	call(keys[0])
	fmt.Println("ready")
	nextKeyOffsets := make([]int, callers)
	for {
		var milliseconds time.Duration
		if _, err := fmt.Scanln(&milliseconds); err != nil {
			return
		}
		var group sync.WaitGroup
		var calls atomic.Int64
		samples, end := make([][]time.Duration, callers), time.Now().Add(milliseconds*time.Millisecond)
		for caller := range callers {
			group.Go(func() {
				callCount, first := 0, nextKeyOffsets[caller]+caller*len(keys)/callers
				callAndVerify := func() {
					if call(keys[(first+callCount)%len(keys)]) != (burst > 1) {
						panic("a call had an unexpected verdict")
					}
					callCount++
				}
				for start := time.Now(); start.Before(end); start = time.Now() {
					callAndVerify()
					samples[caller] = append(samples[caller], time.Since(start))
					for range sampleInterval - 1 {
						callAndVerify()
					}
				}
				nextKeyOffsets[caller] += callCount
				calls.Add(int64(callCount))
			})
		}
		group.Wait()
		sorted := slices.Sorted(slices.Values(slices.Concat(samples...)))
		fmt.Println(calls.Load(), sorted[len(sorted)*99/100].Nanoseconds())
	}
}
