package limitry

import (
	"errors"
	"fmt"

	"limitry/internal/native"
)

// An Option is a setting for a new limiter, guard or breaker. One that does not apply is ignored.
type Option struct {
	apply func(*native.Options) error
}

// WithClock reads the time from clock instead of the real one.
func WithClock(clock *ManualClock) Option {
	return Option{func(options *native.Options) error {
		options.Clock = clock.nativeHandle()
		if options.Clock == nil {
			return errors.New("limitry: WithClock: clock is nil or uninitialized, expected one from NewManualClock")
		}
		return nil
	}}
}

// WithMaxKeys sets the maximum number of active keys in a [KeyedLimiter] or a [NewLimit]: 16
// million by default, or a million in a host file. Beyond that, new keys share overflow buckets. No
// key is ever evicted.
func WithMaxKeys(keys int) Option {
	return Option{func(options *native.Options) error {
		if keys < 1 {
			return fmt.Errorf("limitry: WithMaxKeys: keys is %d, expected at least 1", keys)
		}
		options.MaxKeys = uint64(keys)
		return nil
	}}
}

// WithListener makes a [Guard] or a [Breaker] call listener with each [Event], on the goroutine
// where it happened. listener should return quickly. If it panics, the panic is logged through
// log/slog, and the call continues.
func WithListener(listener func(Event)) Option {
	return Option{func(options *native.Options) error {
		if listener != nil {
			options.Listener = func(e native.Event) {
				listener(Event{Outcome(e.Outcome), e.Latency, BreakerState(e.From), BreakerState(e.To)})
			}
		}
		return nil
	}}
}

func applyOptions(options []Option) (settings native.Options, err error) {
	for _, option := range options {
		if option.apply == nil {
			continue
		}
		if err := option.apply(&settings); err != nil {
			return settings, err
		}
	}
	return settings, nil
}

func newNativeLimiter(rule Rule, keyed bool, options []Option) (*native.Limiter, error) {
	settings, err := applyOptions(options)
	if err != nil {
		return nil, err
	}
	settings.Keyed = keyed
	return native.NewLimiter(string(rule), settings)
}
