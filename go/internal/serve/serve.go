// Package serve has the code that the net/http middleware and the gRPC interceptors share.
package serve

import (
	"errors"
	"log/slog"
	"math"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"limitry"
)

// An Extractor is a limit, and the functions that extract its parameters from a call of type T. Any
// function may be nil.
type Extractor[T any] struct {
	Limit *limitry.Limit
	Key   func(T) (limitry.Key, bool)
	Plan  func(T) string
	Rules func(T) limitry.Rule
	Cost  func(T) uint64
	Skip  func(T) bool
}

// A PeerFunc returns the peer address of call, which is the zero Addr on a Unix socket, and the
// lines of its header called header. The last result is false if the kind of peer is unknown.
type PeerFunc[T any] func(call T, header string) (netip.Addr, []string, bool)

// AppendRequests appends one request to requests for each of extractors, and reports whether any of
// them did not skip call. It fails if the call's rules cannot be used.
func AppendRequests[T any](
	requests []limitry.Request, extractors []Extractor[T], call T, getPeer PeerFunc[T],
) (_ []limitry.Request, isLimited bool, err error) {
	for index := range extractors {
		extractor := &extractors[index]
		if extractor.Skip != nil && extractor.Skip(call) {
			requests = append(requests, limitry.Request{})
			continue
		}
		request := limitry.Request{Limit: extractor.Limit, Cost: 1}
		hasKey := false
		var rule limitry.Rule
		if extractor.Rules != nil {
			rule = extractor.Rules(call)
		}
		if rule != "" {
			if request.Limit, err = extractor.Limit.WithRules(rule); err != nil {
				return nil, true, err
			}
		} else if extractor.Plan != nil {
			request.Limit = extractor.Limit.Plan(extractor.Plan(call))
		}
		if extractor.Cost != nil {
			request.Cost = extractor.Cost(call)
		}
		if extractor.Key != nil {
			request.Key, hasKey = extractor.Key(call)
		}
		if !hasKey {
			header := extractor.Limit.ClientHeader()
			client, lines, isKnown := getPeer(call, header)
			if header != "" && isKnown {
				client = extractor.Limit.ClientAddress(client, lines)
			}
			request.Key = limitry.Address(client)
		}
		requests = append(requests, request)
		isLimited = true
	}
	return requests, isLimited, nil
}

// HasCostFunc reports whether any of extractors computes a cost, which may be an estimate.
func HasCostFunc[T any](extractors []Extractor[T]) bool {
	return slices.ContainsFunc(extractors, func(extractor Extractor[T]) bool { return extractor.Cost != nil })
}

// lastRuleErrorSeconds is the Unix time at which a call's invalid rules were last logged.
var lastRuleErrorSeconds atomic.Int64

var logMissingKeyOnce = sync.OnceFunc(func() {
	slog.Error(`limitry: a request has no client address, and fails: behind a Unix socket, add "unix" to trusted_proxies`)
})

// IsConfigurationError reports whether err, from [AppendRequests], [limitry.EnterAll] or
// [Shedding.Acquire], is caused by the service's configuration. It logs a missing key once, and
// invalid rules or priorities up to once a second, since the library logs none of them.
func IsConfigurationError(err error) bool {
	if errors.Is(err, limitry.ErrRule) || errors.Is(err, limitry.ErrSettings) {
		if now := time.Now().Unix(); lastRuleErrorSeconds.Swap(now) != now {
			slog.Error("limitry: a request's rules or priority cannot be used, and it fails", "error", err)
		}
		return true
	}
	if errors.Is(err, limitry.ErrKey) {
		logMissingKeyOnce()
		return true
	}
	return errors.Is(err, limitry.ErrUnknownLimit)
}

// The status messages and the trailer name that a gRPC client receives.
const (
	OverLimitMessage    = "over the rate limit"
	NotAppliedMessage   = "the rate limit cannot be applied"
	PushbackTrailerName = "grpc-retry-pushback-ms"
)

// PushbackMillis returns the value of the grpc-retry-pushback-ms trailer for refusal. A negative
// value tells clients not to retry.
func PushbackMillis(refusal limitry.Decision) int64 {
	if refusal.RetryAfter() == 0 {
		return -1
	}
	return int64(min((refusal.RetryAfter()-1)/time.Millisecond+1, math.MaxInt32))
}
