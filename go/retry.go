package limitry

import (
	"context"
	"time"

	"limitry/internal/native"
)

// Pause denies key for duration, up to a year, under every plan that has rules, and in every process
// that shares the limit. Pauses overlap and do not add up, and Reset ends one. A paused key is treated
// as one that is locked out: Wait waits until the pause has ended, and Reserve is denied. A call that
// already has its tokens, and waits only for its scheduled time, is not affected.
//
// The pause is stored even if ctx has ended. If Redis does not reply, it applies in this process at
// once, and reaches Redis once that has recovered. The error is [ErrFull] if there is no space for it.
func (l *Limit) Pause(ctx context.Context, key Key, duration time.Duration) error {
	result, err := l.nativeHandle().RunQuery(context.WithoutCancel(ctx), native.Pause, key.raw, 0, duration)
	if err != nil {
		return err
	}
	return errorForVerdict(result.Decision, key)
}

// ParseRetryAfter returns how long an HTTP response asks its client to pause, up to 10 minutes. That is
// 0 unless status is 429 or 503. retryAfter and date are the values of the headers Retry-After and
// Date. A date is compared with the latter if that is valid, so the two machines' clocks need not agree.
func ParseRetryAfter(status int, retryAfter, date string) time.Duration {
	return native.ParseRetryAfter(status, retryAfter, date)
}

// ReserveRetry decides whether to repeat an outgoing call to host whose attemptCount attempts have
// failed. If so, it takes the retry from the host's budget, and returns how long to sleep first. Call
// it only for a call that is safe to repeat.
//
// The delay is retryAfter, which may be 0, plus an exponential backoff with jitter. There is no retry
// beyond MaxRetries, if the breaker is open, if retryAfter is over 30 s, or if the delay and an average
// call would not end before ctx does.
func (g *Guard) ReserveRetry(
	ctx context.Context, host string, attemptCount int, retryAfter time.Duration,
) (delay time.Duration, mayRetry bool) {
	if ctx.Err() == nil {
		delay = g.nativeHandle().ReserveRetry(host, attemptCount, retryAfter, timeLeft(ctx))
	}
	return delay, delay > 0
}
