package limitry_test

import (
	"context"
	"errors"
	"runtime"
	"runtime/debug"
	"testing"
	"time"

	"limitry"
)

func TestAnOutgoingCallDoesNotWaitUntilItHasNoTimeForItsWork(t *testing.T) {
	clock := limitry.NewManualClock()
	guard := newGuard(func(s *limitry.GuardSettings) { s.MaxConcurrent, s.Timeout = 1, time.Hour }, limitry.WithClock(clock))
	runCall := func(ctx context.Context, work func()) error {
		_, err := limitry.RunOutgoing(ctx, guard, "host", limitry.Request{}, func(context.Context) (bool, error) {
			work()
			return false, nil
		})
		return err
	}
	if err := runCall(t.Context(), func() { clock.Advance(10 * time.Minute) }); err != nil {
		t.Fatal(err)
	}
	// The deadline is shorter than the latency, so a call runs only if it need not wait.
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	defer time.AfterFunc(10*time.Second, cancel).Stop()
	var queuedErr error
	err := runCall(ctx, func() { queuedErr = runCall(ctx, func() {}) })
	if err != nil || !errors.Is(queuedErr, limitry.ErrDeadline) {
		t.Errorf("the errors are %v and %v, expected none and ErrDeadline", err, queuedErr)
	}
}

func TestAnOutgoingCallThatDoesNotReturnReleasesItsPermit(t *testing.T) {
	// The garbage collector would also release the permit, so it is disabled.
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	registry := must(limitry.NewRegistry([]byte("limit.v.rules = 'in-flight 1'")))
	defer registry.Close()
	for guardName, guard := range map[string]*limitry.Guard{"no guard": nil, "a guard": registry.Guard("v")} {
		for exitName, exit := range map[string]func(){"panic": func() { panic("work") }, "Goexit": runtime.Goexit} {
			request := limitry.Request{Limit: registry.Limit("v"), Key: limitry.Text(guardName + exitName), Cost: 1}
			done := make(chan struct{})
			go func() {
				defer close(done)
				defer func() { _ = recover() }()
				_, _ = limitry.RunOutgoing(t.Context(), guard, "", request, func(context.Context) (bool, error) {
					exit()
					return false, nil
				})
			}()
			<-done
			admission := must(limitry.EnterAll(t.Context(), request))
			if !admission.Decision().Allowed() {
				t.Errorf("the permit is still held after %s with %s", exitName, guardName)
			}
			admission.Release()
		}
	}
}
