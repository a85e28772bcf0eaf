package limitry_test

import (
	"context"
	"errors"
	"io"
	"os"
	"testing"
	"time"

	"limitry"
)

func TestTimeoutsAreRecognizedByOsIsTimeout(t *testing.T) {
	settings := limitry.DefaultGuardSettings()
	settings.Timeout = 5 * time.Millisecond
	_, guardErr := limitry.Do(t.Context(), must(limitry.NewGuard(settings)), func(ctx context.Context) (int, error) {
		<-ctx.Done()
		return 0, ctx.Err()
	}, nil)
	for _, err := range []error{guardErr, limitry.ErrTimeout, limitry.ErrDeadline} {
		if !os.IsTimeout(err) || !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("%v is not a timeout", err)
		}
	}
	if failure := (&limitry.GuardError{Outcome: limitry.Failure, Cause: io.EOF}); os.IsTimeout(failure) {
		t.Errorf("%v is a timeout", failure)
	}
}

func TestNilHandlesFailWithErrClosed(t *testing.T) {
	var limit *limitry.Limit
	var breaker *limitry.Breaker
	var bulkhead *limitry.Bulkhead
	ctx, key, work := t.Context(), limitry.Text("key"), func() error { return nil }
	getError := func(_ any, err error) error { return err }
	_, _, admitErr := limit.Admit(ctx, key, 1)
	_, _, takeErr := limit.TakeUpTo(ctx, key, 1)
	for index, err := range []error{
		getError(limit.Check(ctx, key)), getError(limit.Plan("pro").CheckN(ctx, key, 2)), getError(limit.Peek(ctx, key)),
		getError(limit.Enter(ctx, key, 1)), getError(limit.Reserve(ctx, key, 1, 0)), getError(limit.WaitToEnter(ctx, key, 1)),
		getError(limit.Refund(ctx, key, 1)), getError(limit.Reset(ctx, key)), getError(limit.Charge(ctx, key, 1)),
		getError(limit.CheckBatch(ctx, nil, []limitry.Key{key})), limit.Wait(ctx, key), admitErr, takeErr,
		getError(limit.Usage(ctx, key)), getError(limit.WithRules("gcra 1/s")), limit.SetRules("gcra 1/s"),
		limit.SetMode(limitry.ModeOff), getError(limitry.CheckAllContext(ctx, limit.Claim(key, 1))),
		breaker.Do(work), bulkhead.Do(work),
	} {
		if !errors.Is(err, limitry.ErrClosed) {
			t.Errorf("call %d has the error %v, expected ErrClosed", index, err)
		}
	}
}
