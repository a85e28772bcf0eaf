package main

import (
	"context"
	"errors"

	"limitry"
	"limitry-peers/turns"
)

func listGuardOperations() map[string]operation {
	ctx, settings := context.Background(), limitry.DefaultGuardSettings()
	breaker, bulkhead := turns.Must(limitry.NewBreaker(settings.Breaker)), limitry.NewBulkhead(10)
	pooledGuard := turns.Must(limitry.NewGuard(settings))
	settings.Inline = true
	guard := turns.Must(limitry.NewGuard(settings))
	settings.Breaker.ForceOpen = true
	openGuard := turns.Must(limitry.NewGuard(settings))

	shedder := turns.Must(limitry.NewLoadShedder(limitry.LoadShedderSettings{}))

	returnNil := func() error { return nil }
	runWork := func(context.Context) (int, error) { return 1, nil }
	failWork := func(context.Context) (int, error) { return 0, errors.ErrUnsupported }
	runFallback := func(context.Context, error) (int, error) { return 1, nil }
	isSuccess := func(result int, err error) bool { return err == nil && result == 1 }
	// One call gives the guard's snapshot a latency to report.
	turns.Must(limitry.Do(ctx, guard, runWork, nil))
	return map[string]operation{
		"breaker":  func(int) bool { return breaker.Do(returnNil) == nil },
		"bulkhead": func(int) bool { return bulkhead.Do(returnNil) == nil },
		"shedder": func(int) bool {
			permit, err := shedder.Acquire(ctx, limitry.PermitRequest{})
			permit.Release()
			return err == nil
		},
		"guard":          func(int) bool { return isSuccess(limitry.Do(ctx, guard, runWork, nil)) },
		"guard-fallback": func(int) bool { return isSuccess(limitry.Do(ctx, openGuard, failWork, runFallback)) },
		"guard-submit":   func(int) bool { return isSuccess(limitry.Submit(ctx, pooledGuard, runWork, nil).Collect()) },
		"guard-snapshot": func(int) bool { return guard.Snapshot().InFlight == 0 },
	}
}
