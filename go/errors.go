package limitry

import (
	"context"
	"errors"

	"limitry/internal/native"
)

// The errors of this package wrap these. Test for them with [errors.Is].
var (
	// ErrRule is for a rule or a rules file that cannot be read, is out of range, or changes the
	// algorithm.
	ErrRule = native.ErrRule
	// ErrClosed is for a limiter, store or registry that is closed, or a value that was not created
	// by its constructor.
	ErrClosed = native.ErrClosed
	// ErrStore is for an invalid Redis URL, password, certificate or setting.
	ErrStore = native.ErrStore
	// ErrSettings is for a setting that is out of range, or a limit that cannot be registered.
	ErrSettings = native.ErrSettings
	// ErrUnknownLimit is for a name that the rules file has no limit for.
	ErrUnknownLimit = native.ErrUnknownLimit
	// ErrUnavailable is for a key's usage that is not known, because Redis did not reply.
	ErrUnavailable = native.ErrUnavailable
	// ErrOpen is for a call that an open breaker refused.
	ErrOpen = errors.New("limitry: the breaker is open")
	// ErrRejected is for a call or a fallback that got no permit, because too many are running.
	ErrRejected = errors.New("limitry: too many calls are running")
	// ErrTimeout is for a call that exceeded its guard's timeout. It wraps
	// [context.DeadlineExceeded], and is a timeout to [os.IsTimeout] and as a [net.Error].
	ErrTimeout error = &timeoutError{"limitry: the call timed out"}
	// ErrDeadline is for a wait that would end after its context's deadline. It is returned
	// immediately, and is a timeout like [ErrTimeout].
	ErrDeadline error = &timeoutError{"limitry: the wait would end after the deadline"}
	// ErrNever is for a wait that cannot end: the cost is above the limit, or the rule never
	// refills.
	ErrNever = errors.New("limitry: the cost exceeds the limit, or the limit never refills")
	// ErrFull is for a wait by a key that does not fit in the key table, and whose overflow bucket
	// is empty.
	ErrFull = errors.New("limitry: the key table is full")
	// ErrKey is for a call with the key of the zero netip.Addr.
	ErrKey = errors.New("limitry: the key is the zero netip.Addr, expected a valid IP address")
)

// A timeoutError wraps [context.DeadlineExceeded], and has its methods too, since [os.IsTimeout]
// and [net/url.Error] do not unwrap an error.
type timeoutError struct{ message string }

func (e *timeoutError) Error() string   { return e.message + ": " + context.DeadlineExceeded.Error() }
func (e *timeoutError) Unwrap() error   { return context.DeadlineExceeded }
func (e *timeoutError) Timeout() bool   { return true }
func (e *timeoutError) Temporary() bool { return true }
