package main

import (
	"context"
	"hash/maphash"
	"os"
	"strconv"
	"sync"
	"time"

	"github.com/afex/hystrix-go/hystrix"
	"github.com/go-redis/redis_rate/v10"
	"github.com/redis/go-redis/v9"
	"github.com/sethvargo/go-limiter/memorystore"
	"github.com/sony/gobreaker/v2"
	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"limitry-peers/rueidisrate"
	"limitry-peers/turns"
)

func newLimiter() *rate.Limiter { return rate.NewLimiter(rate.Every(time.Minute), burst) }

func findLimiter[K any](limiters *sync.Map, key K) *rate.Limiter {
	limiter, found := limiters.Load(key)
	if !found {
		limiter, _ = limiters.LoadOrStore(key, newLimiter())
	}
	return limiter.(*rate.Limiter)
}

// newPeerCall returns a function that calls the library called name for the request at an index,
// and reports whether it was admitted.
func (w *workload) newPeerCall(name string) func(int) bool {
	ctx, requestKeys := context.Background(), w.keys
	switch name {
	case "x/time/rate":
		return w.newTimeRateCall()
	case "sync.Map":
		return w.newSyncMapCall()
	case "go-limiter":
		store := turns.Must(memorystore.New(&memorystore.Config{Tokens: burst, Interval: time.Hour}))
		w.drainKeys(func(key string) { store.Set(ctx, key, 0, time.Hour) })
		take := func(key string) bool {
			_, _, _, ok, _ := store.Take(ctx, key)
			return ok
		}
		if w.feature == "fresh" {
			return func(int) bool { return take(strconv.FormatUint(w.nextNewKey(), 16)) }
		}
		return func(i int) bool { return take(requestKeys[i]) }
	case "go-limiter, two stores":
		perMinute := turns.Must(memorystore.New(&memorystore.Config{Tokens: burst, Interval: time.Minute}))
		perDay := turns.Must(memorystore.New(&memorystore.Config{Tokens: burst, Interval: 24 * time.Hour}))
		return func(i int) bool {
			_, _, _, isAllowed, _ := perMinute.Take(ctx, requestKeys[i])
			if isAllowed {
				_, _, _, isAllowed, _ = perDay.Take(ctx, requestKeys[i])
			}
			return isAllowed
		}
	case "xsync":
		return w.newXsyncPeer()
	case "rueidis":
		allow := rueidisrate.New(ctx, os.Getenv("REDIS_URL"), redis_rate.Limit{Rate: 1, Period: time.Minute, Burst: burst})
		return func(i int) bool { return allow(requestKeys[i]) }
	case "semaphores":
		return w.newSemaphoreCall()
	case "gobreaker":
		breaker := gobreaker.NewCircuitBreaker[int](gobreaker.Settings{})
		return func(int) bool { return turns.Must(breaker.Execute(func() (int, error) { return 1, nil })) == 1 }
	case "hystrix-go":
		// hystrix-go releases its permits late, so with its default of 10 it would reject some
		// calls.
		hystrix.ConfigureCommand("work", hystrix.CommandConfig{MaxConcurrentRequests: 100_000})
		return func(int) bool { return hystrix.Do("work", func() error { return nil }, nil) == nil }
	case "redis_rate":
		limiter := redis_rate.NewLimiter(redis.NewClient(turns.Must(redis.ParseURL(os.Getenv("REDIS_URL")))))
		limit := redis_rate.Limit{Rate: 1, Period: time.Minute, Burst: burst}
		return func(i int) bool { return turns.Must(limiter.Allow(ctx, requestKeys[i], limit)).Allowed > 0 }
	}
	panic("unknown peer library " + name)
}

func (w *workload) newTimeRateCall() func(int) bool {
	single := rate.NewLimiter(billion, billion)
	switch w.feature {
	case "many":
		limiters := make([]*rate.Limiter, w.maxKeys)
		for i := range limiters {
			limiters[i] = newLimiter()
		}
		return func(i int) bool { return limiters[w.limiterIndexes[i]].Allow() }
	case "rate.AllowN":
		return func(int) bool { return single.AllowN(time.Now(), 1) }
	}
	return func(int) bool { return single.Allow() }
}

func (w *workload) newSyncMapCall() func(int) bool {
	var first, second sync.Map
	requestKeys := w.keys
	w.drainKeys(func(key string) { findLimiter(&first, key).ReserveN(time.Now(), burst) })
	switch w.feature {
	case "fresh":
		return func(int) bool { return findLimiter(&first, w.nextNewKey()).Allow() }
	case "two":
		return func(i int) bool {
			return findLimiter(&first, requestKeys[i]).Allow() && findLimiter(&second, requestKeys[i]).Allow()
		}
	case "peek":
		return func(i int) bool { return findLimiter(&first, requestKeys[i]).Tokens() >= 1 }
	case "wait":
		return func(i int) bool { return findLimiter(&first, requestKeys[i]).Wait(context.Background()) == nil }
	}
	return func(i int) bool { return findLimiter(&first, requestKeys[i]).Allow() }
}

func (w *workload) newSemaphoreCall() func(int) bool {
	var shards [64]struct {
		sync.RWMutex
		byKey map[string]*semaphore.Weighted
		_     [32]byte
	}
	for i := range shards {
		shards[i].byKey = map[string]*semaphore.Weighted{}
	}
	seed := maphash.MakeSeed()
	return func(i int) bool {
		key := w.keys[i]
		shard := &shards[maphash.String(seed, key)%uint64(len(shards))]
		shard.RLock()
		permits := shard.byKey[key]
		shard.RUnlock()
		if permits == nil {
			shard.Lock()
			if permits = shard.byKey[key]; permits == nil {
				permits = semaphore.NewWeighted(5)
				shard.byKey[key] = permits
			}
			shard.Unlock()
		}
		isAdmitted := permits.TryAcquire(1)
		if isAdmitted {
			permits.Release(1)
		}
		return isAdmitted
	}
}
