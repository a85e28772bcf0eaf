package limitry

import (
	"errors"
	"fmt"
	"time"

	"limitry/internal/native"
)

// An Outcome is how a guarded call, or its fallback, ended.
type Outcome uint32

// Failure and Timeout count against the breaker, and so does Rejected if every call in the bulkhead
// has hung. Those three and ShortCircuited run the fallback.
const (
	Success          Outcome = native.Success
	Failure          Outcome = native.Failure        // The work returned an error, or panicked.
	Timeout          Outcome = native.Timeout        // The work did not end in time.
	Rejected         Outcome = native.Rejected       // Too many calls were running.
	ShortCircuited   Outcome = native.ShortCircuited // The breaker was open.
	WasBadRequest    Outcome = native.BadRequest     // The work returned a [BadRequest].
	Cancelled        Outcome = native.Cancelled      // The caller's own context ended, or a limit refused the work's wait.
	FallbackSuccess  Outcome = native.FallbackSuccess
	FallbackFailure  Outcome = native.FallbackFailure
	FallbackRejected Outcome = native.FallbackRejected // Too many fallbacks were running.
)

// callerDeadline means that the caller's deadline ended the call. The library records it as Timeout
// or Cancelled, so it appears in no count.
const callerDeadline Outcome = native.CallerDeadline

var outcomeNames = map[Outcome]string{
	Success: "success", Failure: "failure", Timeout: "timeout", Rejected: "rejected",
	ShortCircuited: "short-circuited", WasBadRequest: "bad request", Cancelled: "cancelled",
	FallbackSuccess: "fallback success", FallbackFailure: "fallback failure", FallbackRejected: "fallback rejected",
}

// String returns the outcome's name in lower case.
func (o Outcome) String() string { return outcomeNames[o] }

// A BreakerState is the state of a circuit breaker.
type BreakerState uint32

// The states. Open lasts until the first call after the open time.
const (
	Closed       BreakerState = native.Closed
	Open         BreakerState = native.Open
	HalfOpen     BreakerState = native.HalfOpen
	ForcedOpen   BreakerState = native.ForcedOpen
	ForcedClosed BreakerState = native.ForcedClosed
)

var stateNames = map[BreakerState]string{
	Closed: "closed", Open: "open", HalfOpen: "half-open", ForcedOpen: "forced open", ForcedClosed: "forced closed",
}

// String returns the state's name in lower case.
func (s BreakerState) String() string { return stateNames[s] }

// An Event is the end of a guard's call or fallback, or if its Outcome is zero, a change of state.
type Event struct {
	Outcome  Outcome
	Latency  time.Duration
	From, To BreakerState
}

// A GuardError is the error of a guarded call that produced no result. [errors.Is] and [errors.As]
// inspect both Cause and Fallback.
type GuardError struct {
	// Outcome is the outcome that the guard recorded for the call.
	Outcome Outcome
	// Cause is the work's own error, a [PanicError], [ErrTimeout], [ErrRejected] or [ErrOpen].
	Cause error
	// Fallback is the fallback's error, or nil if there was no fallback.
	Fallback error
}

func (e *GuardError) Error() string {
	if e.Fallback == nil {
		return e.Cause.Error()
	}
	return fmt.Sprintf("%v, and its fallback: %v", e.Cause, e.Fallback)
}

// Unwrap returns the cause, and the fallback's error if there is one.
func (e *GuardError) Unwrap() []error {
	if e.Fallback == nil {
		return []error{e.Cause}
	}
	return []error{e.Cause, e.Fallback}
}

// Timeout reports whether the cause is a timeout, for [os.IsTimeout].
func (e *GuardError) Timeout() bool {
	var cause interface{ Timeout() bool }
	return errors.As(e.Cause, &cause) && cause.Timeout()
}

// A PanicError is for work or a fallback that panicked, or that ended its goroutine.
type PanicError struct {
	Value any
	Stack []byte
}

func (e *PanicError) Error() string { return fmt.Sprint("limitry: the call panicked: ", e.Value) }

type badRequest struct{ error }

func (e badRequest) Unwrap() error { return e.error }

// BadRequest marks err, which work returns, as caused by the request. The error is returned to the
// caller with no fallback, and does not count against the breaker. If err is nil, BadRequest
// returns nil.
func BadRequest(err error) error {
	if err == nil {
		return nil
	}
	return badRequest{err}
}

// classifyError returns the outcome of work that returned err, ignoring its context.
func classifyError(err error) Outcome {
	if err == nil {
		return Success
	}
	if errors.As(err, new(badRequest)) {
		return WasBadRequest
	}
	if isLimitRefusal(err) {
		return Cancelled
	}
	return Failure
}

// isLimitRefusal reports whether err is from a wait that a limit refused, which does not indicate a
// backend failure.
func isLimitRefusal(err error) bool {
	return errors.Is(err, ErrDeadline) || errors.Is(err, ErrNever) || errors.Is(err, ErrFull) ||
		errors.Is(err, ErrKey) || errors.As(err, new(native.RefusalError))
}

// errorForOutcome returns the error for an outcome that comes with no error from the work.
func errorForOutcome(outcome Outcome) error {
	switch outcome {
	case Timeout:
		return ErrTimeout
	case Rejected, FallbackRejected:
		return ErrRejected
	case ShortCircuited:
		return ErrOpen
	}
	return ErrClosed
}
