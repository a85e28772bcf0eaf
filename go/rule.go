package limitry

import (
	"fmt"
	"strconv"
	"time"
)

// A Rule is a limit as one line of text, such as "token-bucket 50/s burst 100", or several
// separated by ";", which apply all or nothing. The functions that return a Rule format that text.
// It is validated when a limiter is created from it.
type Rule string

// TokenBucket gains count tokens each period, evenly, and holds up to burst. It starts full.
func TokenBucket(count uint64, period time.Duration, burst uint64) Rule {
	return Rule(fmt.Sprintf("token-bucket %d/%v burst %s", count, period, formatSize(burst)))
}

// LeakyBucket admits while fewer than queue are waiting or being served, with delays that let count
// leave each period, evenly.
func LeakyBucket(count uint64, period time.Duration, queue uint64) Rule {
	return Rule(fmt.Sprintf("leaky-bucket %d/%v queue %s", count, period, formatSize(queue)))
}

// FixedWindow admits count tokens in each period of Unix time, in the time zone that is offset
// ahead of UTC. offset must be a multiple of a minute.
func FixedWindow(count uint64, period, offset time.Duration) Rule {
	zone := offset.String()
	if offset%time.Minute == 0 {
		zone = time.Time{}.In(time.FixedZone("", int(offset/time.Second))).Format("-07:00")
	}
	return Rule(fmt.Sprintf("fixed-window %d/%v offset %s", count, period, zone))
}

// SlidingWindow never admits more than count tokens in any interval of length period. It divides
// period into slices, typically 10, and tokens become available at most one slice late.
func SlidingWindow(count uint64, period time.Duration, slices int) Rule {
	return Rule(fmt.Sprintf("sliding-window %d/%v slices %d", count, period, slices))
}

// formatSize returns the text of a burst or a queue. The text "0" is an error, because it means 1
// to users of nginx.
func formatSize(size uint64) string {
	if size == 0 {
		return "empty"
	}
	return strconv.FormatUint(size, 10)
}
