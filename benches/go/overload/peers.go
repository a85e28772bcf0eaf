package main

import (
	"context"
	"runtime"
	"time"

	"github.com/failsafe-go/failsafe-go/adaptivelimiter"
	"github.com/platinummonkey/go-concurrency-limits/core"
	"github.com/platinummonkey/go-concurrency-limits/limit"
	"github.com/platinummonkey/go-concurrency-limits/limiter"
	"github.com/platinummonkey/go-concurrency-limits/strategy"
	"github.com/zeromicro/go-zero/core/load"
	"github.com/zeromicro/go-zero/core/logx"

	"limitry-peers/turns"
)

// A peer is another library's limiter, with its default settings.
type peer struct {
	// acquire returns a permit, or nil if the call is shed.
	acquire func() (permit any)
	// release ends a call as a success.
	release  func(permit any)
	getLimit func() int
}

func createPeer(name string) peer {
	switch name {
	case "failsafe-go":
		adaptive := adaptivelimiter.NewWithDefaults[any]()
		acquire := func() any {
			if permit, isAdmitted := adaptive.TryAcquirePermit(); isAdmitted {
				return permit
			}
			return nil
		}
		return peer{acquire, func(permit any) { permit.(adaptivelimiter.Permit).Record() }, adaptive.Limit}
	case "vegas":
		return wrapLimit(limit.NewDefaultVegasLimit(name, limit.NoopLimitLogger{}, core.EmptyMetricRegistryInstance))
	case "gradient2":
		return wrapLimit(limit.NewDefaultGradient2Limit(name, limit.NoopLimitLogger{}, core.EmptyMetricRegistryInstance))
	case "go-zero":
		logx.Disable()
		shedder := load.NewAdaptiveShedder()
		acquire := func() any {
			if promise, err := shedder.Allow(); err == nil {
				return promise
			}
			return nil
		}
		return peer{acquire: acquire, release: func(permit any) { permit.(load.Promise).Pass() }}
	case "fixed":
		permits := make(chan struct{}, runtime.GOMAXPROCS(0))
		acquire := func() any {
			select {
			case permits <- struct{}{}:
				return true
			default:
				return nil
			}
		}
		return peer{acquire: acquire, release: func(any) { <-permits }}
	}
	panic("unknown contender " + name)
}

// wrapLimit returns a limiter of go-concurrency-limits for algorithm. Its windows are those of
// NewDefaultLimiterWithDefaults, which has only Vegas.
func wrapLimit(algorithm core.Limit) peer {
	const windowCalls, minLatency = 100, 100 * time.Microsecond
	adaptive := turns.Must(limiter.NewDefaultLimiter(algorithm, int64(time.Second), int64(time.Second), int64(minLatency), windowCalls,
		strategy.NewSimpleStrategy(algorithm.EstimatedLimit()), limit.NoopLimitLogger{}, core.EmptyMetricRegistryInstance))
	acquire := func() any {
		if listener, isAdmitted := adaptive.Acquire(context.Background()); isAdmitted {
			return listener
		}
		return nil
	}
	return peer{acquire, func(permit any) { permit.(core.Listener).OnSuccess() }, adaptive.EstimatedLimit}
}
