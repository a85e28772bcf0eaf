package main

import (
	"context"
	"os"
	"time"

	"limitry"
	"limitry-peers/turns"
	"limitry/rate"
)

// newLimitryCall returns a function that makes the call for the request at an index, and reports
// whether it was admitted.
func (w *workload) newLimitryCall() func(int) bool {
	ctx, rule, requestKeys := context.Background(), limitry.Rule(w.rule), w.keys
	keyed := turns.Must(limitry.NewKeyedLimiter(rule, limitry.WithMaxKeys(w.maxKeys)))
	limit := turns.Must(limitry.NewRegistry([]byte("limit.a.rules = '" + w.rule + "'"))).Limit("a")
	w.drainKeys(func(key string) { keyed.Charge(limitry.Text(key), 2*burst) })
	switch w.feature {
	case "one":
		single := turns.Must(limitry.NewLimiter(rule))
		return func(int) bool { return single.Check().Allowed() }
	case "rate.Allow":
		limiter := rate.NewLimiter(billion, billion)
		return func(int) bool { return limiter.Allow() }
	case "rate.AllowN":
		limiter := rate.NewLimiter(billion, billion)
		return func(int) bool { return limiter.AllowN(time.Now(), 1) }
	case "many":
		limiters := make([]*limitry.Limiter, w.maxKeys)
		for i := range limiters {
			limiters[i] = turns.Must(limitry.NewLimiter(rule))
		}
		return func(i int) bool { return limiters[w.limiterIndexes[i]].Check().Allowed() }
	case "fresh":
		return func(int) bool { return keyed.Check(limitry.Integer(w.nextNewKey())).Allowed() }
	case "two":
		twoRules := turns.Must(limitry.NewKeyedLimiter(rule + "; token-bucket 1/h burst 100000000"))
		return func(i int) bool { return twoRules.Check(limitry.Text(requestKeys[i])).Allowed() }
	case "peek":
		for _, key := range requestKeys {
			keyed.Check(limitry.Text(key))
		}
		return func(i int) bool { return keyed.Peek(limitry.Text(requestKeys[i])).Allowed() }
	case "wait":
		return func(i int) bool { return keyed.Wait(ctx, limitry.Text(requestKeys[i])) == nil }
	case "enter":
		return func(i int) bool {
			permit, _ := keyed.Enter(ctx, limitry.Text(requestKeys[i]), 1)
			permit.Release()
			return permit.Decision().Allowed()
		}
	case "named":
		return func(i int) bool { return turns.Must(limit.Check(ctx, limitry.Text(requestKeys[i]))).Allowed() }
	case "admit":
		return func(i int) bool {
			_, headers, _ := limit.Admit(ctx, limitry.Text(requestKeys[i]), 1)
			return headers.Reset > 0
		}
	case "shared":
		store := turns.Must(limitry.NewStore(os.Getenv("REDIS_URL"), limitry.StoreSettings{}))
		shared := turns.Must(limitry.NewSharedLimiter(store, "Go", rule))
		return func(i int) bool {
			return turns.Must(shared.Check(ctx, limitry.Text(requestKeys[i]))).Source() == limitry.SourceRedis
		}
	case "breaker":
		breaker := turns.Must(limitry.NewBreaker(limitry.DefaultGuardSettings().Breaker))
		return func(int) bool { return breaker.Do(func() error { return nil }) == nil }
	case "guard", "inline guard", "cancellable guard":
		if w.feature == "cancellable guard" {
			ctx, w.cancel = context.WithCancel(ctx)
		}
		settings := limitry.DefaultGuardSettings()
		settings.Inline = w.feature != "guard"
		guard := turns.Must(limitry.NewGuard(settings))
		return func(int) bool {
			_, err := limitry.Do(ctx, guard, func(context.Context) (int, error) { return 1, nil }, nil)
			return err == nil
		}
	case "batch":
		return func(i int) bool {
			var keys [batchSize]limitry.Key
			var decisions [batchSize]limitry.Decision
			for j, text := range requestKeys[i*batchSize:][:batchSize] {
				keys[j] = limitry.Text(text)
			}
			allowed := true
			for _, decision := range keyed.CheckBatch(decisions[:0], keys[:]) {
				allowed = allowed && decision.Allowed()
			}
			return allowed
		}
	}
	return func(i int) bool { return keyed.Check(limitry.Text(requestKeys[i])).Allowed() }
}
