// Package rate has the exported names of golang.org/x/time/rate, on limitry's lock-free token
// bucket. To migrate a program, change its import to "limitry/rate".
//
// # Deliberate differences
//
//   - A time that is earlier than the last admission or change counts as that later time. The
//     original moves its clock back and credits the interval twice. So after an admission at a time
//     in the future, no tokens accrue until the system clock reaches that time.
//   - Cancel refunds tokens only if no later reservation is queued behind them. The original refunds
//     part, and can then reserve one instant twice. After a change of the limit or the burst, only
//     the newest reservation can still be cancelled.
//   - A limit is clamped between one event in 3,660 days and 10^12 a second, unless it is 0 or
//     [Inf]. NaN and negative limits act as 0. A burst is clamped between 0 and 10^15. Limit and
//     Burst still return the values that were set.
//   - With a limit of 0, a reservation beyond the remaining tokens is not OK and consumes nothing,
//     and Wait fails immediately. The original makes a reservation with an infinite delay.
//   - Delays are rounded up to a nanosecond, where the original rounds down. Tokens is exact to the
//     tokens gained in a nanosecond, and does not show debt while the limit is 0.
//   - A limiter follows the fake clock of a testing/synctest bubble if it is first used in that
//     bubble. Create a new one for each bubble.
//
// # Speed
//
// A limiter that has been used takes about 500 bytes, most of them native. For one limit per client, use
// limitry.KeyedLimiter, which takes about 30 bytes a key.
//
// Allow is fastest on a limiter that has never been passed a time, by AllowN, ReserveN or a method
// whose name ends in At. After that, every call reads time.Now, so that all calls use one clock.
package rate
