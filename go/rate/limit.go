package rate

import (
	"fmt"
	"math"
	"time"
)

// A Limit is a number of events a second.
type Limit float64

// Inf admits every event, whatever the burst.
const Inf = Limit(math.MaxFloat64)

// InfDuration is the delay of a reservation that is not OK.
const InfDuration = time.Duration(math.MaxInt64)

// Every returns the limit of one event each interval, or Inf if the interval is not positive.
func Every(interval time.Duration) Limit {
	if interval > 0 {
		return Limit(1 / interval.Seconds())
	}
	return Inf
}

// The range of the engine's rule parameters.
const (
	maxCount   = 1e15
	maxSeconds = 3660 * 86400
	maxRate    = 1e12
)

// A bucket is a limit and a burst, as the caller set them and as the engine represents them.
type bucket struct {
	limit Limit
	burst int
	// The bucket gains count tokens every seconds seconds, and holds at most size.
	count, seconds, size uint64
}

func newBucket(limit Limit, burst int) *bucket {
	b := &bucket{limit: limit, burst: burst, seconds: 1, size: uint64(min(max(int64(burst), 0), maxCount))}
	if limit > 0 {
		b.count, b.seconds = approximateFraction(min(max(float64(limit), 1.0/maxSeconds), maxRate))
	}
	return b
}

// approximateFraction returns the simplest fraction that equals x as a float, or the nearest in the
// engine's range. So 1/3.0 is one token in exactly three seconds. It uses the convergents of x's
// continued fraction.
func approximateFraction(x float64) (count, seconds uint64) {
	numerator, lastNumerator := math.Floor(x), 1.0
	denominator, lastDenominator := 1.0, 0.0
	for rest := x; math.Abs(numerator/denominator-x) > x*0x1p-51; {
		rest = 1 / (rest - math.Floor(rest))
		nextNumerator := math.Floor(rest)*numerator + lastNumerator
		nextDenominator := math.Floor(rest)*denominator + lastDenominator
		if !(nextNumerator <= maxCount && nextDenominator <= maxSeconds) {
			break
		}
		numerator, lastNumerator = nextNumerator, numerator
		denominator, lastDenominator = nextDenominator, denominator
	}
	return uint64(numerator), uint64(denominator)
}

func (b *bucket) formatRule() string {
	if b.size == 0 {
		return fmt.Sprintf("token-bucket %d/%ds burst empty", b.count, b.seconds)
	}
	return fmt.Sprintf("token-bucket %d/%ds burst %d", b.count, b.seconds, b.size)
}

func (b *bucket) tokensIn(d time.Duration) float64 {
	return d.Seconds() * float64(b.count) / float64(b.seconds)
}

func (b *bucket) isTooSmallFor(n int) bool { return n > 0 && uint64(n) > b.size }
