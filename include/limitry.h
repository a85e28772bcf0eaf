/**
 * limitry: lock-free rate limits and guards, for C99 and later.
 *
 * This program admits two requests from each user in any five seconds:
 *
 *     #include <limitry.h>
 *     #include <stdio.h>
 *
 *     int main(void) {
 *         limitry_keyed *users;
 *         limitry_error error;
 *         if (limitry_keyed_new("sliding-window 2/5s", NULL, &users, &error) != LIMITRY_STATUS_OK) {
 *             fprintf(stderr, "%s\n", error.message);
 *             return 1;
 *         }
 *         for (int i = 0; i < 3; i++) {
 *             limitry_decision decision;
 *             limitry_check(limitry_keyed_claim(users, limitry_key_text("alice"), 1), &decision);
 *             puts(decision.allowed ? "served" : "refused");
 *         }
 *         limitry_keyed_free(users);
 *     }
 *
 * Build it with `cc main.c $(pkg-config --cflags --libs limitry)`.
 *
 * The sections of this file:
 *
 *   1. Handling errors
 *   2. Keys and decisions
 *   3. Creating a limiter in this process
 *   4. Checking a request
 *   5. Reading and correcting usage
 *   6. Reserving an estimate and settling the actual cost
 *   7. Limiting calls in flight
 *   8. Running an operation in an event loop
 *   9. Sharing a limit through Redis
 *  10. Using a named limit
 *  11. Loading limits from a rules file
 *  12. Writing HTTP middleware
 *  13. Guarding calls to a dependency
 *  14. Running guarded work in a thread pool
 *  15. Queueing and retrying outgoing calls
 *  16. Using a circuit breaker or a bulkhead without a guard
 *  17. Shedding load
 *  18. Reading metrics and logs
 *  19. Testing with a manual clock
 *  20. Checking the library's version
 *  21. The implementation of the inline functions
 *
 * The C API contract. These rules apply to every function, unless its comment says otherwise:
 *
 * - Threads. Any thread may call it, at the same time as any other call on the same handle. Only a
 *   `_free` function needs every other call on its handle to have returned.
 *   A stack of 128 KB is enough, and the library's own threads block all asynchronous signals.
 * - NULL. No pointer may be NULL. A NULL returns LIMITRY_STATUS_NULL, never a crash.
 * - Ownership. A pointer is borrowed for the call, and is not retained. A `_new` function
 *   gives the caller a handle to pass to the matching `_free`.
 * - Errors. A refusal is a result, not an error: the status is LIMITRY_STATUS_OK. On an error, a
 *   handle output is NULL, a numeric output is 0 and a decision is a denial.
 * - Structs grow into their `reserved` fields. Any other change to one comes with a new soname.
 * - Processes. Each has its own limits, unless they are shared through a host file or Redis. After
 *   `fork`, the child continues with a copy. Do not fork while another thread is in a call on a
 *   guard, a load shedder, a shared limit or a registry. With Redis, each process must flush or
 *   close before it exits, or its last settlements and releases can be lost.
 * - Time. Durations are nanoseconds, and times are nanoseconds since the Unix epoch.
 * - Symbols. Every function is an exported symbol of the static and the shared library. Those
 *   marked LIMITRY_INLINE are also defined at the end of this file, so that a compiler can inline
 *   them. Define LIMITRY_NO_INLINE to get only their declarations, as a binding generator needs.
 *
 * `make header` generates this file from capi/src and capi/header.
 */

#ifndef LIMITRY_H
#define LIMITRY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* The library's build defines LIMITRY_INLINE as empty, to compile the exported copies. */
#ifdef LIMITRY_NO_INLINE
#define LIMITRY_INLINE
#elif !defined(LIMITRY_INLINE)
#define LIMITRY_INLINE static inline
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ================================================================================================
 * 1. Handling errors
 * ============================================================================================== */

/**
 * The result code of a call.
 */
enum limitry_status
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /**
     * The call succeeded. The request may still have been denied.
     */
    LIMITRY_STATUS_OK = 0,
    /**
     * A required pointer was NULL.
     */
    LIMITRY_STATUS_NULL = 1,
    /**
     * The rule, or the rules file, is missing, malformed or out of range.
     */
    LIMITRY_STATUS_BAD_RULE = 2,
    /**
     * An argument other than a rule is out of range.
     */
    LIMITRY_STATUS_BAD_ARGUMENT = 3,
    /**
     * A bug in limitry was caught. Please report it.
     */
    LIMITRY_STATUS_INTERNAL = 4,
    /**
     * The Redis URL, password or certificate is invalid.
     */
    LIMITRY_STATUS_BAD_STORE = 5,
    /**
     * The operating system could not provide a file, a socket or a thread, or a host file is
     * unusable.
     */
    LIMITRY_STATUS_SYSTEM = 6,
    /**
     * The rules file does not define a limit with the given name.
     */
    LIMITRY_STATUS_UNKNOWN_LIMIT = 7,
    /**
     * Redis did not reply, so the usage is not known.
     */
    LIMITRY_STATUS_UNAVAILABLE = 8,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum limitry_status limitry_status;
#else
typedef uint32_t limitry_status;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * The error message of a failed call.
 */
typedef struct limitry_error {
    /**
     * NUL-terminated UTF-8. Empty after a successful call. A message that does not fit ends with
     * "...".
     */
    char message[256];
} limitry_error;

/**
 * Returns a short description of the `limitry_status` in `status`. The string is static, and never
 * NULL.
 */
const char *limitry_status_text(uint32_t status);

/* ================================================================================================
 * 2. Keys and decisions
 *
 * A key identifies the caller whose usage is counted. A decision is the result of an operation.
 * ============================================================================================== */

/**
 * The type of a `limitry_key`. Keys of different types never share a counter: 1, "1" and 0.0.0.1
 * are three keys.
 */
enum limitry_key_kind
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /**
     * Any `len` bytes at `data`, which may be NULL if `len` is 0. Text keys use this type.
     */
    LIMITRY_KEY_KIND_BYTES = 0,
    /**
     * The number in `len`. `data` is not read.
     */
    LIMITRY_KEY_KIND_INTEGER = 1,
    /**
     * The 4 or 16 bytes of an IP address at `data`, in network order. An IPv4 address and its
     * IPv4-mapped IPv6 form are one key.
     */
    LIMITRY_KEY_KIND_ADDRESS = 2,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum limitry_key_kind limitry_key_kind;
#else
typedef uint32_t limitry_key_kind;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * A key, as a pointer and a length. Create one with `limitry_key_bytes`, `limitry_key_text`,
 * `limitry_key_integer` or `limitry_key_address`. The bytes are only read during the call.
 */
typedef struct limitry_key {
    const void *data;
    uint64_t len;
    /**
     * A `limitry_key_kind`.
     */
    uint32_t kind;
} limitry_key;

/**
 * Returns the key for a NUL-terminated string. If `text` is NULL, calls with the key fail with
 * LIMITRY_STATUS_NULL.
 */
LIMITRY_INLINE limitry_key limitry_key_text(const char *text);

/**
 * Returns the key for `len` bytes at `data`, which may be NULL if `len` is 0.
 */
LIMITRY_INLINE limitry_key limitry_key_bytes(const void *data, size_t len);

/**
 * Returns the key for an integer.
 */
LIMITRY_INLINE limitry_key limitry_key_integer(uint64_t number);

/**
 * Returns the key for a `struct in_addr` or `struct in6_addr`, whose size is `len`.
 */
LIMITRY_INLINE limitry_key limitry_key_address(const void *address, size_t len);

/**
 * The result of a rate-limit check.
 */
enum limitry_verdict
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /**
     * Denied because the call failed. The returned `limitry_status` has the cause.
     */
    LIMITRY_VERDICT_INVALID = 0,
    /**
     * Admitted with no delay.
     */
    LIMITRY_VERDICT_ALLOW = 1,
    /**
     * Admitted. The caller must wait `wait_ns` before it proceeds.
     */
    LIMITRY_VERDICT_DELAY = 2,
    /**
     * Denied. A retry after `wait_ns` is admitted, unless other callers consume the tokens first.
     */
    LIMITRY_VERDICT_DENY = 3,
    /**
     * Denied permanently: the cost exceeds the limit, or the rule never refills.
     */
    LIMITRY_VERDICT_NEVER = 4,
    /**
     * Denied because the key table has no slot for the key, and the overflow bucket that such keys
     * share is empty. If `wait_ns` is not 0, a retry after that time is admitted.
     */
    LIMITRY_VERDICT_FULL = 5,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum limitry_verdict limitry_verdict;
#else
typedef uint32_t limitry_verdict;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * The cause of a denial.
 */
enum limitry_reason
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint8_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /**
     * The request was admitted, or the call failed.
     */
    LIMITRY_REASON_NONE = 0,
    /**
     * A rule has too few tokens left.
     */
    LIMITRY_REASON_OVER_LIMIT = 1,
    /**
     * The key has reached its maximum number of calls in flight.
     */
    LIMITRY_REASON_IN_FLIGHT = 2,
    /**
     * An earlier refusal has locked the key out.
     */
    LIMITRY_REASON_LOCKED_OUT = 3,
    /**
     * The key is listed as blocked, or the limit's mode is "block".
     */
    LIMITRY_REASON_BLOCKED = 4,
    /**
     * Redis did not respond, and the fallback cannot admit the request.
     */
    LIMITRY_REASON_UNAVAILABLE = 5,
    /**
     * The key table is full, and its overflow bucket is empty.
     */
    LIMITRY_REASON_FULL = 6,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum limitry_reason limitry_reason;
#else
typedef uint8_t limitry_reason;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * The component that made a decision.
 */
enum limitry_source
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint8_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /**
     * This process, for a local limit.
     */
    LIMITRY_SOURCE_LOCAL = 0,
    /**
     * Redis, either in this call or in a cached denial.
     */
    LIMITRY_SOURCE_REDIS = 1,
    /**
     * This process, for a shared limit, because Redis did not respond.
     */
    LIMITRY_SOURCE_FALLBACK = 2,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum limitry_source limitry_source;
#else
typedef uint8_t limitry_source;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * The result of an operation on a limit. A denial consumes no tokens. An all-zero value is a
 * denial.
 */
typedef struct limitry_decision {
    /**
     * The number of tokens left, rounded down and never below 0, or UINT64_MAX if no rule counts
     * tokens. If `has_limit` is set, this is the value of X-RateLimit-Remaining, which is 0 in a
     * denial by an in-flight rule.
     */
    uint64_t remaining;
    /**
     * For LIMITRY_VERDICT_DELAY, the delay. For a denial that a retry can overcome, the time until
     * that retry. Otherwise 0.
     */
    uint64_t wait_ns;
    limitry_verdict verdict;
    /**
     * Whether the verdict is LIMITRY_VERDICT_ALLOW or LIMITRY_VERDICT_DELAY.
     */
    bool allowed;
    /**
     * For a refusal by several claims or rules, the index of the one that this decision describes.
     * Otherwise 0.
     */
    uint8_t refused_by;
    limitry_source source;
    /**
     * Whether to send X-RateLimit-Limit and X-RateLimit-Remaining. `has_limit`, `limit`, `reset_s`
     * and `retry_after_s` are set only by LIMITRY_OPERATION_ADMIT and LIMITRY_OPERATION_ENTER.
     * They describe the rule that denied the request, or else the rule with the minimum remaining
     * tokens.
     */
    bool has_limit;
    /**
     * X-RateLimit-Limit: a window's count, or a bucket's burst or queue.
     */
    uint64_t limit;
    /**
     * The value of X-RateLimit-Reset, or 0 to omit it: the seconds until the balance is full
     * again. In a denial, it equals `retry_after_s`.
     */
    uint32_t reset_s;
    /**
     * The value of Retry-After in seconds, rounded up, or 0 to omit it. The value is 0 for an
     * admission and for a permanent denial.
     */
    uint32_t retry_after_s;
    /**
     * For LIMITRY_OPERATION_TAKE_UP_TO, the number of tokens consumed.
     */
    uint64_t granted;
    /**
     * The cause of the denial, or of the denial that shadow mode suppressed.
     */
    limitry_reason reason;
    /**
     * For a refusal by a rule, that rule's index in its limit. Otherwise 0.
     */
    uint8_t refusing_rule;
    /**
     * Whether the request was admitted only because its limit is in shadow mode.
     */
    bool would_refuse;
    /**
     * Reserved. Always zeros.
     */
    uint8_t reserved[5];
} limitry_decision;

/* ================================================================================================
 * 3. Creating a limiter in this process
 *
 * A `limitry_keyed` counts each key separately. A `limitry_limiter` has one counter for all calls.
 * ============================================================================================== */

/**
 * Settings for a new limiter. Start from all zeros, which are the defaults.
 */
typedef struct limitry_options {
    /**
     * The limiter's time source, or NULL for the system clock.
     */
    const struct limitry_clock *clock;
    /**
     * For a keyed limiter, the maximum number of keys with nonzero usage. 0 selects 16 million.
     */
    uint64_t max_keys;
    /**
     * Reserved for future settings. Must be zeros.
     */
    uint64_t reserved[6];
} limitry_options;

/**
 * One rule or several, applied to each key separately. Calls on the limiter evict the keys whose
 * balance is full again.
 */
typedef struct limitry_keyed limitry_keyed;

/**
 * Creates a keyed limiter from a NUL-terminated rule, such as "sliding-window 2/5s", or from
 * several separated by `;`. `options` and `error` may be NULL.
 */
limitry_status limitry_keyed_new(const char *rule,
                                 const struct limitry_options *options,
                                 struct limitry_keyed **keyed,
                                 struct limitry_error *error);

/**
 * Frees a keyed limiter, which may be NULL.
 */
void limitry_keyed_free(struct limitry_keyed *keyed);

/**
 * Consumes `cost` of the key's tokens if all of them are available, and otherwise none.
 */
LIMITRY_INLINE limitry_status limitry_keyed_check(const limitry_keyed *keyed,
                                                  limitry_key key,
                                                  uint64_t cost,
                                                  limitry_decision *decision);

/**
 * Replaces each rule with another of the same algorithm, concurrently with other calls. `error`
 * may be NULL.
 *
 * Each key's usage, debt and reservations carry over, as `limitry_limiter_set_rule` describes.
 * Every key has been migrated to the new rules when this call returns.
 */
limitry_status limitry_keyed_set_rule(const struct limitry_keyed *keyed,
                                      const char *rule,
                                      struct limitry_error *error);

/**
 * Resets every key to a full balance, and frees the keys' memory before it returns.
 */
limitry_status limitry_keyed_reset_all(const struct limitry_keyed *keyed);

/**
 * Stores in `count` the number of tracked keys, including idle keys that have not been evicted
 * yet.
 */
limitry_status limitry_keyed_key_count(const struct limitry_keyed *keyed, size_t *count);

/**
 * Stores in `bytes` the memory that `keyed` uses, including memory that is about to be freed.
 */
limitry_status limitry_keyed_memory_bytes(const struct limitry_keyed *keyed, size_t *bytes);

/**
 * One limit, shared by every caller.
 */
typedef struct limitry_limiter limitry_limiter;

/**
 * Creates a limiter from a NUL-terminated rule, such as "token-bucket 50/s burst 100", or from
 * several separated by `;`. `options` and `error` may be NULL.
 */
limitry_status limitry_limiter_new(const char *rule,
                                   const struct limitry_options *options,
                                   struct limitry_limiter **limiter,
                                   struct limitry_error *error);

/**
 * Frees a limiter, which may be NULL.
 */
void limitry_limiter_free(struct limitry_limiter *limiter);

/**
 * Consumes `cost` tokens if all of them are available, and otherwise none.
 */
limitry_status limitry_limiter_check(const struct limitry_limiter *limiter,
                                     uint64_t cost,
                                     struct limitry_decision *decision);

/**
 * Replaces each rule with another of the same algorithm, concurrently with other calls. `error`
 * may be NULL.
 *
 * Usage carries over, so a higher limit grants only the difference, and lowering a limit and
 * raising it again grants nothing. Debt and reservations are preserved. With a new period, the
 * current usage counts as consumed now.
 */
limitry_status limitry_limiter_set_rule(const struct limitry_limiter *limiter,
                                        const char *rule,
                                        struct limitry_error *error);

/**
 * Replaces the rule of a token bucket, like `limitry_limiter_set_rule`, but preserves the
 * available tokens, up to the new burst, instead of the usage. `error` may be NULL.
 */
limitry_status limitry_limiter_set_rule_keeping_available(const struct limitry_limiter *limiter,
                                                          const char *rule,
                                                          struct limitry_error *error);

/* ================================================================================================
 * 4. Checking a request
 *
 * A claim combines a limit, a key and a cost, so these functions work on every kind of limit.
 * On a limit in Redis, they can block for a round trip.
 * ============================================================================================== */

/**
 * The type of the handle in a `limitry_claim`.
 */
enum limitry_kind
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    LIMITRY_KIND_LIMITER = 0,
    LIMITRY_KIND_KEYED = 1,
    LIMITRY_KIND_SHARED = 2,
    LIMITRY_KIND_LIMIT = 3,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum limitry_kind limitry_kind;
#else
typedef uint32_t limitry_kind;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * A number of tokens against a limit of any kind. Create one with `limitry_limiter_claim`,
 * `limitry_keyed_claim`, `limitry_shared_claim` or `limitry_limit_claim`. A claim borrows the
 * handle and the key's bytes. Creating one consumes no tokens.
 */
typedef struct limitry_claim {
    const void *handle;
    /**
     * The `limitry_kind` of `handle`.
     */
    uint32_t kind;
    /**
     * Ignored if `handle` is a `limitry_limiter`.
     */
    struct limitry_key key;
    uint64_t tokens;
} limitry_claim;

/**
 * Returns a claim of `tokens` against one key of a keyed limiter.
 */
LIMITRY_INLINE limitry_claim limitry_keyed_claim(const limitry_keyed *keyed,
                                                 limitry_key key,
                                                 uint64_t tokens);

/**
 * Returns a claim of `tokens` against a limiter.
 */
LIMITRY_INLINE limitry_claim limitry_limiter_claim(const limitry_limiter *limiter,
                                                   uint64_t tokens);

/**
 * Consumes the claim's tokens if all of them are available, and otherwise none.
 */
LIMITRY_INLINE limitry_status limitry_check(limitry_claim claim, limitry_decision *decision);

/**
 * Like `limitry_check`, but faster, and returns only whether the claim was admitted. Returns false
 * on an error. Does not report a leaky bucket's delay.
 */
LIMITRY_INLINE bool limitry_allow(limitry_claim claim);

/**
 * Stores the decision that `limitry_check` would make, and consumes nothing.
 */
LIMITRY_INLINE limitry_status limitry_peek(limitry_claim claim, limitry_decision *decision);

/**
 * Blocks until the claim's tokens are available, and consumes them. Denies immediately if the wait
 * would exceed `max_wait_ns`.
 */
LIMITRY_INLINE limitry_status limitry_wait(limitry_claim claim,
                                           uint64_t max_wait_ns,
                                           limitry_decision *decision);

/**
 * Checks an HTTP request, blocks for a leaky bucket's delay, and sets the header values in
 * `decision`.
 */
LIMITRY_INLINE limitry_status limitry_admit(limitry_claim claim, limitry_decision *decision);

/**
 * Consumes as many of the claim's tokens as are available, and stores their number in `granted`.
 */
LIMITRY_INLINE limitry_status limitry_take_up_to(limitry_claim claim,
                                                 uint64_t *granted,
                                                 limitry_decision *decision);

/**
 * The maximum `count` for `limitry_check_all`.
 */
#define LIMITRY_MAX_CLAIMS 64

/**
 * Consumes the tokens of all `count` claims, or of none. `claims` may be NULL if `count` is 0.
 * With shared limits, the call blocks for one round trip to Redis.
 *
 * On an admission, `decision` has the minimum `remaining` and the maximum delay of all the claims.
 * On a denial, it is the decision of the claim with the maximum wait, and `refused_by` is that
 * claim's index.
 */
limitry_status limitry_check_all(const struct limitry_claim *claims,
                                 size_t count,
                                 struct limitry_decision *decision);

/**
 * Checks `count` keys in order, including duplicates, against the limit of `claim`, and writes
 * `count` decisions. The key and tokens of `claim` are ignored. In a large table this is several
 * times faster than separate calls, and in Redis it takes one round trip per primary. `costs` may
 * be NULL, for a cost of 1 each, and all three arrays may be NULL if `count` is 0. If any key is
 * invalid, none is checked.
 */
limitry_status limitry_check_batch(struct limitry_claim claim,
                                   const struct limitry_key *keys,
                                   const uint64_t *costs,
                                   size_t count,
                                   struct limitry_decision *decisions);

/**
 * Calls `limitry_check_batch` on a keyed limiter.
 */
LIMITRY_INLINE limitry_status limitry_keyed_check_batch(const limitry_keyed *keyed,
                                                        const limitry_key *keys,
                                                        const uint64_t *costs,
                                                        size_t count,
                                                        limitry_decision *decisions);

/* ================================================================================================
 * 5. Reading and correcting usage
 * ============================================================================================== */

/**
 * The maximum number of rules in a plan.
 */
#define LIMITRY_MAX_RULES 16

/**
 * What a key has used under one rule. For an in-flight rule, the numbers count permits. A lock-out
 * has a limit of 1, which is used while the key is locked out.
 */
typedef struct limitry_rule_usage {
    /**
     * The rule's text, NUL-terminated.
     */
    char rule[192];
    /**
     * A window's count, or a bucket's burst or queue.
     */
    uint64_t limit;
    /**
     * The tokens in use, with open reservations at their estimates. After an overrun or a change to
     * a smaller rule, this exceeds `limit`.
     */
    uint64_t used;
    /**
     * The tokens that a check could consume now.
     */
    uint64_t remaining;
    /**
     * For a fixed window, the time until the window ends. For another rule, the time until nothing
     * is in use. UINT64_MAX for an in-flight rule, and for a rule that never refills.
     */
    uint64_t reset_after_ns;
} limitry_rule_usage;

/**
 * A key's usage under each rule of its plan, in the order of the rules.
 */
typedef struct limitry_usage {
    size_t count;
    struct limitry_rule_usage rules[LIMITRY_MAX_RULES];
} limitry_usage;

/**
 * Stores in `usage` what the key of `claim` has in use under each rule, and consumes nothing. The
 * claim's tokens are ignored. A limit in Redis blocks for one round trip, and returns
 * LIMITRY_STATUS_UNAVAILABLE if Redis does not reply.
 */
limitry_status limitry_get_usage(struct limitry_claim claim, struct limitry_usage *usage);

/**
 * Consumes the claim's tokens even if they are not available. Any excess becomes debt.
 */
LIMITRY_INLINE limitry_status limitry_charge(limitry_claim claim, limitry_decision *decision);

/**
 * Refunds the claim's tokens, up to the current usage.
 */
LIMITRY_INLINE limitry_status limitry_refund(limitry_claim claim);

/**
 * Resets the balance of the claim's key to full.
 */
LIMITRY_INLINE limitry_status limitry_reset(limitry_claim claim);

/* ================================================================================================
 * 6. Reserving an estimate and settling the actual cost
 * ============================================================================================== */

/**
 * A reservation of tokens, or the denial of one. The struct may be moved, but not copied. Its
 * limit must be alive whenever it is used, and only one thread may use it at a time.
 *
 * A reservation from a shared or a named limit must be ended, by `limitry_settle`,
 * `limitry_cancel` or `limitry_keep`, unless `limitry_reservation_owns_memory` returns false. Any
 * other may be discarded, which leaves its tokens consumed. Ending a reservation zeroes its
 * decision, and ending it again has no effect.
 */
typedef struct limitry_reservation {
    /**
     * Whether the tokens were reserved, and the delay from that moment until they may be used.
     */
    struct limitry_decision decision;
    /**
     * Private to the library.
     */
    uint64_t opaque[32];
} limitry_reservation;

/**
 * Reserves the tokens of `claim` at the earliest available time, if that is within `max_wait_ns`.
 * For a leaky bucket, `max_wait_ns` overrides the queue's length. A local sliding window or list
 * of rules cannot reserve future tokens: it admits immediately or denies, and `limitry_poll`
 * retries. A shared limit blocks for a round trip to Redis.
 */
limitry_status limitry_reserve(struct limitry_claim claim,
                               uint64_t max_wait_ns,
                               struct limitry_reservation *reservation);

/**
 * Advances `reservation` without blocking. Stores in `sleep_ns` the time until the next poll, or 0
 * if the reservation's decision is final.
 */
LIMITRY_INLINE limitry_status limitry_poll(limitry_reservation *reservation, uint64_t *sleep_ns);

/**
 * Ends `reservation` at its `actual` cost. Unused tokens are refunded to the window or slice that
 * they were charged to, and any excess cost becomes debt. Does not wait for Redis.
 */
limitry_status limitry_settle(struct limitry_reservation *reservation, uint64_t actual);

/**
 * Cancels `reservation` and refunds its tokens, unless its window has passed. If later reservations
 * are queued behind it, its tokens are freed only when those have been cancelled too.
 */
LIMITRY_INLINE limitry_status limitry_cancel(limitry_reservation *reservation);

/**
 * Ends `reservation`, and leaves its tokens consumed. Its limit may already have been freed.
 */
limitry_status limitry_keep(struct limitry_reservation *reservation);

/**
 * Returns whether `reservation` must be ended to free its memory. Returns false for NULL, and for
 * any reservation that was made in this process or in a host file.
 */
bool limitry_reservation_owns_memory(const struct limitry_reservation *reservation);

/* ================================================================================================
 * 7. Limiting calls in flight
 *
 * A permit represents one running call. Guards and load shedders issue the same type.
 * ============================================================================================== */

/**
 * How a guarded call, or its fallback, ended.
 */
enum limitry_outcome
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /**
     * Nothing was counted by this call.
     */
    LIMITRY_OUTCOME_NONE = 0,
    /**
     * The work succeeded in time.
     */
    LIMITRY_OUTCOME_SUCCESS = 1,
    /**
     * The work failed. The breaker counts an error.
     */
    LIMITRY_OUTCOME_FAILURE = 2,
    /**
     * The work did not end in time. The breaker counts an error.
     */
    LIMITRY_OUTCOME_TIMEOUT = 3,
    /**
     * The bulkhead had no permit. The breaker counts an error only if every call in the bulkhead
     * has hung.
     */
    LIMITRY_OUTCOME_REJECTED = 4,
    /**
     * The breaker was open.
     */
    LIMITRY_OUTCOME_SHORT_CIRCUITED = 5,
    /**
     * The request itself was invalid. The breaker ignores the call, and no fallback runs.
     */
    LIMITRY_OUTCOME_BAD_REQUEST = 6,
    /**
     * The caller cancelled the call, or one of the caller's own limits denied it. The breaker
     * ignores the call, and no fallback runs.
     */
    LIMITRY_OUTCOME_CANCELLED = 7,
    /**
     * A fallback succeeded.
     */
    LIMITRY_OUTCOME_FALLBACK_SUCCESS = 8,
    /**
     * A fallback failed.
     */
    LIMITRY_OUTCOME_FALLBACK_FAILURE = 9,
    /**
     * Too many fallbacks were running.
     */
    LIMITRY_OUTCOME_FALLBACK_REJECTED = 10,
    /**
     * An input only: the caller's own deadline ended the call. A call that ran much longer than a
     * healthy one is counted as a timeout, and any other as cancelled.
     */
    LIMITRY_OUTCOME_CALLER_DEADLINE = 11,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum limitry_outcome limitry_outcome;
#else
typedef uint32_t limitry_outcome;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * A permit for one call, or the denial of one. Pass each admitted permit to `limitry_leave`, from
 * any thread, while the handle that issued it is alive. The struct may be moved, but not copied.
 */
typedef struct limitry_permit {
    bool admitted;
    /**
     * The cause of the denial, or LIMITRY_OUTCOME_NONE if the permit was admitted or the call
     * failed.
     */
    limitry_outcome refusal;
    /**
     * Private to the library.
     */
    uint64_t opaque[11];
} limitry_permit;

/**
 * Runs LIMITRY_OPERATION_ADMIT on `claim`, and counts the call against an in-flight rule until
 * `permit` is passed to `limitry_leave` with any outcome. The call counts as one, regardless of
 * the claim's tokens. The limit must outlive the permit. In a host file or Redis, the permit is a
 * lease, which a background thread renews.
 */
limitry_status limitry_enter(struct limitry_claim claim,
                             struct limitry_permit *permit,
                             struct limitry_decision *decision);

/**
 * Records the `limitry_outcome` in `outcome`, and releases `permit`. A second call, or a call with
 * a permit that was not admitted, has no effect. An invalid `outcome` counts as a failure.
 *
 * `counted`, which may be NULL, receives the outcome that was recorded. For a guard's permit after
 * its timeout, that is LIMITRY_OUTCOME_TIMEOUT for any `outcome` except a cancellation, and the
 * caller should discard the work's result. It is LIMITRY_OUTCOME_NONE if an outcome had already
 * been recorded.
 */
limitry_status limitry_leave(struct limitry_permit *permit,
                             uint32_t outcome,
                             limitry_outcome *counted);

/* ================================================================================================
 * 8. Running an operation in an event loop
 *
 * Start a query, and poll it until its decision is final. Between polls, wait for the time that
 * the last poll returned, or until the file descriptor of a `limitry_bell` is readable.
 * ============================================================================================== */

/**
 * An operation on a claim, for `limitry_run` and `limitry_start`.
 */
enum limitry_operation
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /**
     * Consumes the tokens if all of them are available, and otherwise none.
     */
    LIMITRY_OPERATION_CHECK = 0,
    /**
     * Returns the decision that a check would return, and consumes nothing.
     */
    LIMITRY_OPERATION_PEEK = 1,
    /**
     * Reserves the tokens at the earliest available time, and completes at that time. Denies
     * immediately if the wait would exceed `max_wait_ns`.
     */
    LIMITRY_OPERATION_WAIT = 2,
    /**
     * Refunds the tokens, up to the current usage.
     */
    LIMITRY_OPERATION_REFUND = 3,
    /**
     * Resets the balance to full.
     */
    LIMITRY_OPERATION_RESET = 4,
    /**
     * A check for an HTTP request. The operation completes only when a leaky bucket's delay has
     * passed, and its decision has the values for the response's headers.
     */
    LIMITRY_OPERATION_ADMIT = 5,
    /**
     * Consumes the tokens even if they are not available. Later calls are denied until any debt is
     * repaid.
     */
    LIMITRY_OPERATION_CHARGE = 6,
    /**
     * Consumes as many of the tokens as are available. If none is, the decision is the denial for
     * one token.
     */
    LIMITRY_OPERATION_TAKE_UP_TO = 7,
    /**
     * Reserves the tokens like LIMITRY_OPERATION_WAIT, but completes as soon as the reservation is
     * made. Only for `limitry_start`.
     */
    LIMITRY_OPERATION_RESERVE = 8,
    /**
     * Like LIMITRY_OPERATION_ADMIT, but the call counts against an in-flight rule until its query
     * is freed. Only for `limitry_start`, which returns no query if there is nothing to release or
     * refund. `limitry_enter` is the blocking form.
     */
    LIMITRY_OPERATION_ENTER = 9,
    /**
     * Like LIMITRY_OPERATION_ENTER, for an outgoing call under a named limit: waits up to
     * `max_wait_ns` for the tokens and for a permit, in FIFO order. `limitry_start_outgoing` adds
     * a guard.
     */
    LIMITRY_OPERATION_WAIT_TO_ENTER = 10,
    /**
     * Reads the usage, for `limitry_query_get_usage`. Only for `limitry_start`, which always returns
     * a query for it. `limitry_get_usage` is the blocking form.
     */
    LIMITRY_OPERATION_USAGE = 11,
    /**
     * Denies the key of a named limit for `max_wait_ns`, as `limitry_limit_pause` documents.
     */
    LIMITRY_OPERATION_PAUSE = 12,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum limitry_operation limitry_operation;
#else
typedef uint32_t limitry_operation;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * An operation on a key, for the `_run` and `_start` functions of shared and named limits.
 */
typedef struct limitry_request {
    /** A `limitry_operation`. */
    uint32_t operation;
    limitry_key key;
    uint64_t tokens;
    uint64_t max_wait_ns;
} limitry_request;

/**
 * Runs the `limitry_operation` in `operation` on `claim`, and blocks until `decision` is final.
 * `max_wait_ns` applies only to LIMITRY_OPERATION_WAIT, where UINT64_MAX means no maximum, and to
 * LIMITRY_OPERATION_PAUSE.
 */
limitry_status limitry_run(uint32_t operation,
                           const struct limitry_claim *claim,
                           uint64_t max_wait_ns,
                           struct limitry_decision *decision);

/**
 * An asynchronous operation. The Redis commands of a query from `limitry_start` are not sent until
 * it is polled or finished. Only one thread may use a query at a time.
 */
typedef struct limitry_query limitry_query;

/**
 * Starts `operation` on `claim` without blocking. If the decision is available immediately,
 * `*query` is NULL. Otherwise, and always for LIMITRY_OPERATION_RESERVE, `decision` is a denial,
 * and the caller must poll or finish `*query` and then free it. A `limitry_limiter` or a
 * `limitry_keyed` must outlive its queries.
 */
limitry_status limitry_start(uint32_t operation,
                             const struct limitry_claim *claim,
                             uint64_t max_wait_ns,
                             struct limitry_query **query,
                             struct limitry_decision *decision);

/**
 * Starts `limitry_check_all` without blocking, and sends its Redis commands. `query` and
 * `decision` are set as by `limitry_start`. The claims and their keys are copied, but their limits
 * must outlive the query. Freeing an unfinished query cancels it.
 */
limitry_status limitry_start_all(const struct limitry_claim *claims,
                                 size_t count,
                                 struct limitry_query **query,
                                 struct limitry_decision *decision);

/**
 * An event-loop notifier: a queue of the tags of queries that are ready to be polled, and a file
 * descriptor that is readable while the queue is not empty. Use one per event loop. A forked child
 * must create its own.
 */
typedef struct limitry_bell limitry_bell;

/**
 * Creates an event-loop notifier and stores its handle in `bell`. `error` may be NULL.
 */
limitry_status limitry_bell_new(struct limitry_bell **bell, struct limitry_error *error);

/**
 * Frees `bell`, which may be NULL. Remove its file descriptor from the event loop first.
 */
void limitry_bell_free(struct limitry_bell *bell);

/**
 * Stores in `fd` the file descriptor to watch for readability. Do not read or close it.
 */
limitry_status limitry_bell_fd(const struct limitry_bell *bell, int *fd);

/**
 * Dequeues up to `capacity` tags into `tags` without blocking, and stores their number in `count`.
 * The file descriptor stays readable until the queue is empty. A tag may belong to a query that
 * has since been freed.
 */
limitry_status limitry_bell_take(const struct limitry_bell *bell,
                                 uint64_t *tags,
                                 size_t capacity,
                                 size_t *count);

/**
 * Advances `query` without blocking. If `*sleep_ns` is 0, `decision` is final. Otherwise poll
 * again after that time, or earlier when `limitry_bell_take` returns `tag`, which may be any
 * number. That timer enforces the query's deadline. Only a Redis response or the release of a
 * permit signals `bell`. If `bell` is NULL, a query that waits for a permit must be polled every
 * 10 ms.
 */
limitry_status limitry_query_poll(struct limitry_query *query,
                                  const struct limitry_bell *bell,
                                  uint64_t tag,
                                  uint64_t *sleep_ns,
                                  struct limitry_decision *decision);

/**
 * Blocks until `query` has a final decision, and stores it in `decision`.
 */
limitry_status limitry_query_finish(struct limitry_query *query, struct limitry_decision *decision);

/**
 * Frees `query`, which may be NULL. If it is waiting for reserved tokens, the reservation is
 * cancelled.
 */
void limitry_query_free(struct limitry_query *query);

/**
 * Stores in `usage` the result of a `query` for LIMITRY_OPERATION_USAGE or from
 * `limitry_start_settlement`, as `limitry_get_usage` does. Blocks unless the query's decision is
 * final.
 */
limitry_status limitry_query_get_usage(struct limitry_query *query, struct limitry_usage *usage);

/**
 * Starts `limitry_reserve` without blocking. If the result is available immediately, as it always
 * is without Redis, `query` is NULL and `reservation` is filled in. Otherwise poll `query`, pass
 * it to `limitry_query_take_reservation`, and free it.
 */
limitry_status limitry_start_reserve(struct limitry_claim claim,
                                     uint64_t max_wait_ns,
                                     struct limitry_query **query,
                                     struct limitry_reservation *reservation);

/**
 * Moves the reservation out of a `query` for LIMITRY_OPERATION_RESERVE whose decision is final.
 * `claim` must be on the query's limit.
 */
limitry_status limitry_query_take_reservation(struct limitry_query *query,
                                              struct limitry_claim claim,
                                              struct limitry_reservation *reservation);

/**
 * Runs `limitry_settle` on a `reservation` from a shared or a named limit, and starts a query for
 * the usage of its key afterwards. Pass `*query` to `limitry_query_get_usage`, after polling it if
 * the thread must not block, and then free it. The usage has no rules for a reservation that was
 * denied, that no rule evaluated, or that has ended, or for one from another kind of limit.
 */
limitry_status limitry_start_settlement(struct limitry_reservation *reservation,
                                        uint64_t actual,
                                        struct limitry_query **query);

/* ================================================================================================
 * 9. Sharing a limit through Redis
 * ============================================================================================== */

/**
 * A Redis or Valkey deployment. Each store counts as one node, and has its own background threads.
 * A forked child reconnects automatically.
 */
typedef struct limitry_store limitry_store;

/**
 * The admission policy while Redis is unavailable.
 */
enum limitry_fallback
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /**
     * Each node admits its share of the rate, and of the last balance that it saw for the key.
     */
    LIMITRY_FALLBACK_LOCAL = 0,
    /**
     * Admits every request.
     */
    LIMITRY_FALLBACK_ALLOW = 1,
    /**
     * Denies every request.
     */
    LIMITRY_FALLBACK_REFUSE = 2,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum limitry_fallback limitry_fallback;
#else
typedef uint32_t limitry_fallback;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * A store's settings. Start from all zeros, which are the defaults.
 */
typedef struct limitry_store_settings {
    /**
     * The NUL-terminated prefix of every Redis key. NULL selects "limitry".
     */
    const char *prefix;
    /**
     * The timeout of a Redis request, from 1 ms to 1 minute. 0 selects 50 ms.
     */
    uint64_t deadline_ns;
    /**
     * A `limitry_fallback`.
     */
    uint32_t fallback;
    /**
     * The minimum node count that the fallback divides a limit by. The count observed through
     * Redis is used if it is higher. With 0, a node that has never observed a count takes a tenth
     * of the limit.
     */
    uint32_t nodes;
    /**
     * Must be zeros.
     */
    uint64_t reserved[4];
} limitry_store_settings;

/**
 * Creates a store from a NUL-terminated URL, such as "redis://:password@host:6379". `settings` and
 * `error` may be NULL. The call makes one connection attempt of at most 2 s, and fails if the URL
 * or a setting is invalid or authentication is rejected. If Redis is unreachable, the store starts
 * on its fallback and keeps retrying.
 */
limitry_status limitry_store_new(const char *url,
                                 const struct limitry_store_settings *settings,
                                 struct limitry_store **store,
                                 struct limitry_error *error);

/**
 * Frees a store, which may be NULL. Limiters and queries that use it hold their own reference, and
 * the store flushes and disconnects when the last reference is dropped.
 */
void limitry_store_free(struct limitry_store *store);

/**
 * Blocks until Redis has every settlement, release and other change that this process has made so
 * far, including what the fallback has admitted. `is_flushed` is false if `timeout_ns` expires
 * first, and the changes then stay queued. The flush does not cover the changes that a full queue
 * has dropped, which `limitry_store_get_health` counts.
 */
limitry_status limitry_store_flush(const struct limitry_store *store,
                                   uint64_t timeout_ns,
                                   bool *is_flushed);

/**
 * Flushes and disconnects now. The flush blocks while Redis confirms changes, or under a second if
 * it is down. Changes that Redis has not confirmed by then are lost, and their count is logged.
 * From then on, the fallback decides for the store's limiters.
 */
limitry_status limitry_store_close(const struct limitry_store *store);

/**
 * A snapshot of a store's health.
 */
typedef struct limitry_store_health {
    /**
     * The error that makes, or recently made, the fallback decide some or all calls. The message
     * is empty while Redis decides every call.
     */
    struct limitry_error problem;
    /**
     * How many calls the fallback has decided.
     */
    uint64_t fallback_decisions;
    /**
     * The node count that the fallback would divide a limit by.
     */
    uint32_t nodes;
    /**
     * How many changes Redis has yet to confirm: settlements, releases, and the fallback's usage.
     */
    uint64_t unsynced_changes;
    /**
     * How many changes have been dropped because too many were waiting for Redis.
     */
    uint64_t dropped_changes;
    /**
     * Reserved. Always zeros.
     */
    uint64_t reserved[2];
} limitry_store_health;

/**
 * Stores in `health` the state of the connection to Redis and the node count.
 */
limitry_status limitry_store_get_health(const struct limitry_store *store,
                                        struct limitry_store_health *health);

/**
 * Rules that apply to each key separately, atomically, and that every process with the same name
 * on the same store shares. A Redis outage is not an error: the fallback decides, and the
 * decision's `source` is LIMITRY_SOURCE_FALLBACK.
 */
typedef struct limitry_shared limitry_shared;

/**
 * Creates a shared limiter from a name and from 1 to 16 rules, all NUL-terminated. `error` may be
 * NULL.
 */
limitry_status limitry_shared_new(const struct limitry_store *store,
                                  const char *name,
                                  const char *const *rules,
                                  size_t count,
                                  struct limitry_shared **shared,
                                  struct limitry_error *error);

/**
 * Frees a shared limiter, which may be NULL. Its queries remain valid.
 */
void limitry_shared_free(struct limitry_shared *shared);

/**
 * Returns a claim of `tokens` against one key of a shared limiter.
 */
LIMITRY_INLINE limitry_claim limitry_shared_claim(const limitry_shared *shared,
                                                  limitry_key key,
                                                  uint64_t tokens);

/**
 * Calls `limitry_check` for `cost` tokens of `key` on a shared limiter.
 */
LIMITRY_INLINE limitry_status limitry_shared_check(const limitry_shared *shared,
                                                   limitry_key key,
                                                   uint64_t cost,
                                                   limitry_decision *decision);

/**
 * Calls `limitry_run` for `request` on a shared limiter.
 */
LIMITRY_INLINE limitry_status limitry_shared_run(const limitry_shared *shared,
                                                 const limitry_request *request,
                                                 limitry_decision *decision);

/**
 * Calls `limitry_start` for `request` on a shared limiter.
 */
LIMITRY_INLINE limitry_status limitry_shared_start(const limitry_shared *shared,
                                                   const limitry_request *request,
                                                   limitry_query **query,
                                                   limitry_decision *decision);

/**
 * Replaces this node's rules, concurrently with other calls. A rule keeps the usage of the old
 * rule with its algorithm and period, or else of a removed rule with its algorithm and the nearest
 * period. Any other starts with a full balance. `error` may be NULL.
 */
limitry_status limitry_shared_set_rules(const struct limitry_shared *shared,
                                        const char *const *rules,
                                        size_t count,
                                        struct limitry_error *error);

/* ================================================================================================
 * 10. Using a named limit
 *
 * A named limit has plans and a mode, and keeps its usage in this process, a host file or Redis.
 * Create one here, or load it from a rules file with the functions of the next section.
 * ============================================================================================== */

/**
 * A named limit, which applies every reload of its registry. If no rule evaluates a call,
 * `remaining` is UINT64_MAX. A blocked call has LIMITRY_VERDICT_NEVER. IPv6 addresses are counted
 * by prefix.
 */
typedef struct limitry_limit limitry_limit;

/**
 * A plan's name, and its rules separated by `;`. Both are NUL-terminated.
 */
typedef struct limitry_plan {
    const char *name;
    const char *rules;
} limitry_plan;

/**
 * Which response headers report a limit.
 */
enum limitry_header_format
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /**
     * X-RateLimit-Limit, X-RateLimit-Remaining and X-RateLimit-Reset, each followed by any suffix.
     */
    LIMITRY_HEADER_FORMAT_X_RATELIMIT = 0,
    /**
     * The RateLimit-Policy and RateLimit fields of the IETF's draft.
     */
    LIMITRY_HEADER_FORMAT_IETF = 1,
    /**
     * No headers.
     */
    LIMITRY_HEADER_FORMAT_NONE = 2,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum limitry_header_format limitry_header_format;
#else
typedef uint32_t limitry_header_format;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * The settings of a limit that is in no registry. Start from all zeros, which are the defaults.
 */
typedef struct limitry_limit_settings {
    /**
     * The limit's plans. May be NULL if `plan_count` is 0.
     */
    const struct limitry_plan *plans;
    size_t plan_count;
    /**
     * The Redis store through which nodes share the limit, or NULL.
     */
    const struct limitry_store *store;
    /**
     * The time source of a local limit, or NULL for the system clock.
     */
    const struct limitry_clock *clock;
    /**
     * Whether `fallback`, a `limitry_fallback`, overrides the store's fallback.
     */
    bool has_fallback;
    uint32_t fallback;
    /**
     * The NUL-terminated path of a file in which this machine's processes share the limit, or
     * NULL. The file is created if it does not exist.
     */
    const char *host_path;
    /**
     * The maximum number of keys with nonzero usage. 0 selects 16 million, or one million for a
     * newly created host file.
     */
    uint64_t max_keys;
    /**
     * The NUL-terminated end of the names of the limit's response headers, or NULL.
     */
    const char *header_suffix;
    /**
     * A `limitry_header_format`.
     */
    uint64_t header_format;
    /**
     * Must be zeros.
     */
    uint64_t reserved[2];
} limitry_limit_settings;

/**
 * Creates a limit that is in no registry, from a NUL-terminated name and the rules for a call with
 * no plan. `settings` and `error` may be NULL.
 */
limitry_status limitry_limit_new(const char *name,
                                 const char *rule,
                                 const struct limitry_limit_settings *settings,
                                 struct limitry_limit **limit,
                                 struct limitry_error *error);

/**
 * Frees `limit`, which may be NULL. Its queries remain valid.
 */
void limitry_limit_free(struct limitry_limit *limit);

/**
 * Returns a claim of `tokens` against one key of a named limit.
 */
LIMITRY_INLINE limitry_claim limitry_limit_claim(const limitry_limit *limit,
                                                 limitry_key key,
                                                 uint64_t tokens);

/**
 * Calls `limitry_check` for `cost` tokens of `key` on a named limit.
 */
LIMITRY_INLINE limitry_status limitry_limit_check(const limitry_limit *limit,
                                                  limitry_key key,
                                                  uint64_t cost,
                                                  limitry_decision *decision);

/**
 * Calls `limitry_run` for `request` on a named limit.
 */
LIMITRY_INLINE limitry_status limitry_limit_run(const limitry_limit *limit,
                                                const limitry_request *request,
                                                limitry_decision *decision);

/**
 * Calls `limitry_start` for `request` on a named limit.
 */
LIMITRY_INLINE limitry_status limitry_limit_start(const limitry_limit *limit,
                                                  const limitry_request *request,
                                                  limitry_query **query,
                                                  limitry_decision *decision);

/**
 * Denies `key` for `duration_ns`, up to a year, under every plan that has rules, and in every
 * process that shares the limit. Pauses overlap and do not add up, and a reset ends one. A paused
 * key is denied with LIMITRY_REASON_LOCKED_OUT. `decision` is an admission unless the pause could
 * not be stored.
 */
LIMITRY_INLINE limitry_status limitry_limit_pause(const limitry_limit *limit,
                                                  limitry_key key,
                                                  uint64_t duration_ns,
                                                  limitry_decision *decision);

/**
 * Stores in `plan` a handle to `limit` under the rules of the plan whose name is the `len` bytes
 * at `name`. Rules that differ only in their count, burst or queue share a key's usage across
 * plans. `plan` is borrowed from `limit`, and must not be freed. This function is fast enough to
 * call for each request.
 *
 * An unknown plan uses the limit's own rules, and is logged and counted. An empty name selects no
 * plan.
 */
limitry_status limitry_limit_plan(const struct limitry_limit *limit,
                                  const char *name,
                                  size_t len,
                                  const struct limitry_limit **plan);

/**
 * Creates a handle to `limit` under the rules in the `len` bytes at `rules`, separated by `;`, as
 * under a plan that no file names. Use it for limits that come from a database, and free it with
 * `limitry_limit_free`. `error` may be NULL.
 *
 * Rules that differ only in their count, burst or queue share a key's usage. The limit's mode,
 * lists, overrides, lock-out and fallback apply. Returns LIMITRY_STATUS_BAD_RULE for invalid text,
 * and if a host file has no space for another rule.
 */
limitry_status limitry_limit_with_rules(const struct limitry_limit *limit,
                                        const char *rules,
                                        size_t len,
                                        struct limitry_limit **custom,
                                        struct limitry_error *error);

/**
 * Replaces the rules of the plan named `plan` in a limit from `limitry_limit_new`, or adds that
 * plan. If `plan` is NULL, replaces the default rules. Usage is kept as in a reload. `plan` and
 * `rules` are NUL-terminated, and `error` may be NULL.
 */
limitry_status limitry_limit_set_rules(const struct limitry_limit *limit,
                                       const char *plan,
                                       const char *rules,
                                       struct limitry_error *error);

/**
 * The mode of a named limit.
 */
enum limitry_mode
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /**
     * Denies every request, including those of exempt keys. A limit that the rules file does not
     * define has this mode.
     */
    LIMITRY_MODE_BLOCK = 0,
    /**
     * Applies the limit's rules.
     */
    LIMITRY_MODE_ENFORCE = 1,
    /**
     * Admits every request with no delay, and counts those that the rules would deny.
     */
    LIMITRY_MODE_SHADOW = 2,
    /**
     * Admits every request, and consumes no tokens.
     */
    LIMITRY_MODE_OFF = 3,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum limitry_mode limitry_mode;
#else
typedef uint32_t limitry_mode;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * Stores the current mode of `limit` in `mode`.
 */
limitry_status limitry_limit_get_mode(const struct limitry_limit *limit, limitry_mode *mode);

/**
 * Sets the `limitry_mode` of a limit from `limitry_limit_new`. `error` may be NULL.
 */
limitry_status limitry_limit_set_mode(const struct limitry_limit *limit,
                                      uint32_t mode,
                                      struct limitry_error *error);

/* ================================================================================================
 * 11. Loading limits from a rules file
 * ============================================================================================== */

/**
 * The limits and guards of one rules file. The rules stay loaded until the registry and all of its
 * limits and guards are freed. Reloads and their failures are logged.
 */
typedef struct limitry_registry limitry_registry;

/**
 * Creates a registry from the file at the NUL-terminated `path`, and applies each change to the
 * file within 2 s. If the file later becomes invalid, empty or missing, the last valid rules stay
 * in effect. A forked child loads the file at its first call on a limit, and watches it from then
 * on.
 *
 * The reload of a file that may be partly written is delayed: by 10 s if the file is a truncation
 * of the previous version, and on Linux by up to a minute while its writer has it open. `error`
 * may be NULL.
 */
limitry_status limitry_registry_watch(const char *path,
                                      struct limitry_registry **registry,
                                      struct limitry_error *error);

/**
 * Creates a registry from the `len` bytes of a rules file at `rules`. With a [redis] section, it
 * makes one connection attempt of at most 2 s, and fails if authentication is rejected, but not if
 * Redis is unreachable. `clock` may be NULL for the system clock, and `error` may be NULL. With a
 * `clock`, a [redis] section is validated, but every limit is local and no connection is made.
 */
limitry_status limitry_registry_new(const char *rules,
                                    size_t len,
                                    const struct limitry_clock *clock,
                                    struct limitry_registry **registry,
                                    struct limitry_error *error);

/**
 * Frees a registry, which may be NULL. Its limits and guards continue to apply changes to the
 * file.
 */
void limitry_registry_free(struct limitry_registry *registry);

/**
 * Stores in `limit` a handle to the limit with the NUL-terminated `name`. Free it with
 * `limitry_limit_free`. If the rules file does not define the limit, the status is
 * LIMITRY_STATUS_UNKNOWN_LIMIT, and the message suggests the most similar name. `error` may be
 * NULL.
 */
limitry_status limitry_registry_limit(const struct limitry_registry *registry,
                                      const char *name,
                                      struct limitry_limit **limit,
                                      struct limitry_error *error);

/**
 * Like `limitry_registry_limit`, but accepts a `name` that the rules file does not define yet.
 * Until it does, requests on the handle fail with LIMITRY_STATUS_UNKNOWN_LIMIT.
 */
limitry_status limitry_registry_limit_lazy(const struct limitry_registry *registry,
                                           const char *name,
                                           struct limitry_limit **limit,
                                           struct limitry_error *error);

/**
 * Replaces the rules, concurrently with other calls. On an error nothing changes. A rule keeps the
 * usage of the old rule with its algorithm and period, or else of a removed rule with its
 * algorithm and the nearest period. Any other starts with a full balance. Removing a limit that
 * has a handle is an error: set its `mode` to "off" instead. `error` may be NULL.
 */
limitry_status limitry_registry_reload(const struct limitry_registry *registry,
                                       const char *rules,
                                       size_t len,
                                       struct limitry_error *error);

/**
 * Calls `limitry_store_flush` on the registry's Redis store. `is_flushed` is true immediately if
 * the rules file has no [redis] section.
 */
limitry_status limitry_registry_flush(const struct limitry_registry *registry,
                                      uint64_t timeout_ns,
                                      bool *is_flushed);

/**
 * Stops watching, and then flushes and disconnects as `limitry_store_close` does. Limits continue
 * under the last rules, and shared limits use their fallback.
 */
limitry_status limitry_registry_close(const struct limitry_registry *registry);

/* ================================================================================================
 * 12. Writing HTTP middleware
 *
 * Find the client's address, enter the request's limits, and send the response headers.
 * ============================================================================================== */

/**
 * The rules file's `client_header`.
 */
typedef struct limitry_client_header {
    /**
     * The header's name in lower case, NUL-terminated. Empty if the rules file trusts no proxy.
     */
    char name[65];
    /**
     * Whether every limit of the rules file has the three X-RateLimit headers with no suffix. If not,
     * use `limitry_format_headers`. This is current for as long as `name` is.
     */
    bool has_plain_headers;
    /**
     * `name` is current while an atomic load of `*version` equals `as_of`. `version` is valid
     * until the limit's handle is freed.
     */
    uint32_t as_of;
    const uint32_t *version;
} limitry_client_header;

/**
 * Stores in `header` the current name of the HTTP header in which trusted proxies pass the
 * client's address.
 */
limitry_status limitry_limit_get_client_header(const struct limitry_limit *limit,
                                               struct limitry_client_header *header);

/**
 * An IP address, in network order. Its key is `limitry_key_address(address.bytes, address.len)`.
 */
typedef struct limitry_address {
    uint8_t bytes[16];
    /**
     * 4 or 16, or 0 if there is no address.
     */
    size_t len;
} limitry_address;

/**
 * Stores in `client` the address of the client that sent a request. `peer` is a `struct in_addr`
 * or `struct in6_addr`, or has length 0 for a Unix socket. `forwarded_for` is all the lines of the
 * request's client header, joined by commas. Either may be NULL if it is empty. If the peer is one
 * of the file's `trusted_proxies`, the client is the rightmost address in that header that is not
 * a trusted proxy.
 */
limitry_status limitry_limit_client_address(const struct limitry_limit *limit,
                                            const void *peer,
                                            size_t peer_len,
                                            const char *forwarded_for,
                                            size_t forwarded_for_len,
                                            struct limitry_address *client);

/**
 * Runs LIMITRY_OPERATION_ENTER on a named limit, if the request can be decided in this process
 * with no permit and no wait. `reservation` has the header values, and may be cancelled or
 * discarded. If the result is false, the call had no effect: use `limitry_start`.
 */
bool limitry_enter_at_once(const struct limitry_claim *claim,
                           struct limitry_reservation *reservation);

/**
 * Like `limitry_start_all`, for LIMITRY_OPERATION_ENTER on named limits. An admission always
 * returns a query, which holds its permits.
 */
limitry_status limitry_start_entering(const struct limitry_claim *claims,
                                      size_t count,
                                      struct limitry_query **query,
                                      struct limitry_decision *decision);

/**
 * Stores in `text` the response headers for the header values in `decision`, which is that of
 * `claim` on a named limit. Each header is a line of the form "Name: value\r\n". The limit's
 * `header_suffix` and the rules file's `headers` select the names, and `Retry-After` is not among
 * them. Free the text with `limitry_text_free`.
 */
limitry_status limitry_format_headers(struct limitry_claim claim,
                                      const struct limitry_decision *decision,
                                      char **text);

/**
 * Stores in `decision` an admission with the header values of the claim with that `index` in an
 * admitted `query` from `limitry_start_entering`. It has none if the `limitry_client_header` of
 * every claim's limit has `has_plain_headers`, since the query's own decision is then enough.
 */
limitry_status limitry_query_get_claim_headers(struct limitry_query *query,
                                               size_t index,
                                               struct limitry_decision *decision);

/**
 * Moves the reservation of the claim with that `index` out of an admitted `query` from
 * `limitry_start_entering`, so that it can be settled by itself. For a query for
 * LIMITRY_OPERATION_ENTER, `index` is 0. `claim` must be on that claim's limit. The query keeps the
 * permits.
 */
limitry_status limitry_query_take_claim_reservation(struct limitry_query *query,
                                                    size_t index,
                                                    struct limitry_claim claim,
                                                    struct limitry_reservation *reservation);

/**
 * Refunds the tokens that an outgoing call, or a query for LIMITRY_OPERATION_ENTER, has consumed
 * from shared or named limits. Use it for a request that will not be served. `query` must still be
 * freed.
 */
limitry_status limitry_query_give_back(struct limitry_query *query);

/**
 * Returns whether a charge to `first` makes one of the same cost to `second` redundant: they are
 * on the same named limit and key, and the plan of `first` has each rule of the plan of `second`,
 * or a stricter rule on the same counter. Nested middleware uses it to charge a request once.
 * Returns false for NULL, and for any other kind of limit.
 */
bool limitry_claim_covers(const struct limitry_claim *first, const struct limitry_claim *second);

/**
 * Returns whether `first` and `second` are handles to one limit, under any plans or rules. Returns
 * false for NULL.
 */
bool limitry_limit_is_same(const struct limitry_limit *first, const struct limitry_limit *second);

/**
 * Records that middleware has refunded an admitted request on a named limit, so that the metrics
 * count it as cancelled instead of allowed. If `is_replaced` is set, the request is about to be
 * admitted again, and the metrics count it as neither.
 */
limitry_status limitry_count_refund(const struct limitry_claim *claim, bool is_replaced);

/* ================================================================================================
 * 13. Guarding calls to a dependency
 * ============================================================================================== */

/**
 * Protects a service from one dependency: a breaker, a bulkhead, a timeout and a limit on
 * fallbacks.
 */
typedef struct limitry_guard limitry_guard;

/**
 * The settings of a circuit breaker. Start from `limitry_guard_default_settings`.
 */
typedef struct limitry_breaker_settings {
    /**
     * The length of the rolling window of outcomes: 10 s by default, and at least 100 ms. A change
     * resets the counts.
     */
    uint64_t window_ns;
    /**
     * A call that takes this long or longer is slow. With 0, the default, no call is.
     */
    uint64_t slow_call_ns;
    /**
     * How long the breaker stays open: 5 s by default, and at least 1 ms.
     */
    uint64_t open_time_ns;
    /**
     * The minimum number of calls in the window for the percentages to apply: 20 by default. With
     * fewer, the breaker opens only after this many consecutive errors, however far apart.
     */
    uint32_t min_calls;
    /**
     * The percentage of errors at which the breaker opens: 50 by default, from 1 to 100.
     */
    uint32_t error_percent;
    /**
     * The percentage of slow calls at which the breaker opens: 100 by default, from 1 to 100.
     */
    uint32_t slow_percent;
    /**
     * The number of probe calls after `open_time_ns`, which must all succeed for the breaker to
     * close: 1 by default, up to 1,000.
     */
    uint32_t probes;
    /**
     * Rejects every call. Takes precedence over `force_closed`.
     */
    bool force_open;
    /**
     * Admits every call, and still records the outcomes.
     */
    bool force_closed;
    /**
     * Must be zeros.
     */
    uint64_t reserved[4];
} limitry_breaker_settings;

/**
 * A guard's settings. Start from `limitry_guard_default_settings`.
 */
typedef struct limitry_guard_settings {
    struct limitry_breaker_settings breaker;
    /**
     * The timeout of a call, including its time in the queue: 1 s by default. 0 disables the
     * timeout.
     */
    uint64_t timeout_ns;
    /**
     * The maximum number of concurrent calls, which is also the maximum size of the thread pool:
     * 10 by default.
     */
    uint32_t max_concurrent;
    /**
     * The maximum number of submitted calls that wait for a thread: 0 by default.
     */
    uint32_t queue;
    /**
     * The maximum number of concurrent fallbacks: 10 by default.
     */
    uint32_t max_fallbacks;
    /**
     * Aligns the next field, and is never read.
     */
    uint32_t padding;
    /**
     * How often `limitry_guard_reserve_retry` lets a call be repeated: 0 by default, up to 100.
     */
    uint32_t max_retries;
    /**
     * Ignores `max_concurrent`, and finds the number of concurrent calls that gives the most
     * successes, as a load shedder does.
     */
    bool auto_concurrency;
    /**
     * Must be zeros.
     */
    uint64_t reserved[3];
} limitry_guard_settings;

/**
 * Stores in `settings` the defaults, which match Hystrix's.
 */
limitry_status limitry_guard_default_settings(struct limitry_guard_settings *settings);

/**
 * The state of a circuit breaker.
 */
enum limitry_breaker_state
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /**
     * No state: the call failed, or the event is not a change of state.
     */
    LIMITRY_BREAKER_STATE_NONE = 0,
    /**
     * The breaker admits calls.
     */
    LIMITRY_BREAKER_STATE_CLOSED = 1,
    /**
     * The breaker rejects calls, until the first call after `open_time_ns` has elapsed.
     */
    LIMITRY_BREAKER_STATE_OPEN = 2,
    /**
     * The breaker admits a limited number of calls as probes.
     */
    LIMITRY_BREAKER_STATE_HALF_OPEN = 3,
    /**
     * The breaker rejects calls because `force_open` is set.
     */
    LIMITRY_BREAKER_STATE_FORCED_OPEN = 4,
    /**
     * The breaker admits calls because `force_closed` is set.
     */
    LIMITRY_BREAKER_STATE_FORCED_CLOSED = 5,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum limitry_breaker_state limitry_breaker_state;
#else
typedef uint32_t limitry_breaker_state;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * The end of a call or a fallback, or if `outcome` is LIMITRY_OUTCOME_NONE, a change of state.
 */
typedef struct limitry_event {
    limitry_outcome outcome;
    limitry_breaker_state from;
    limitry_breaker_state to;
    /**
     * The time since the call's admission, or 0 if the call never started.
     */
    uint64_t latency_ns;
} limitry_event;

/**
 * A callback for events. The callback runs on the thread where the event occurred, possibly
 * concurrently, and should return quickly. It must not throw or `longjmp`. It may call any
 * function except the `_free` function of its own handle.
 */
typedef struct limitry_listener {
    /**
     * The event is valid until the callback returns.
     */
    void (*on_event)(void *context, const struct limitry_event *event);
    /**
     * Called once, after the last event, or immediately if the handle could not be made. May be
     * NULL.
     */
    void (*release)(void *context);
    void *context;
} limitry_listener;

/**
 * Creates a guard. `settings` may be NULL for the defaults, and `clock` for the system clock.
 * `listener` and `error` may be NULL. The listener is copied, and its context is kept until its
 * `release` is called.
 */
limitry_status limitry_guard_new(const struct limitry_guard_settings *settings,
                                 const struct limitry_clock *clock,
                                 const struct limitry_listener *listener,
                                 struct limitry_guard **guard,
                                 struct limitry_error *error);

/**
 * Stores in `guard` a handle to the guard with the NUL-terminated `name`. Free it with
 * `limitry_guard_free`. While the file does not have that guard, it has the default settings.
 * `error` may be NULL.
 */
limitry_status limitry_registry_guard(const struct limitry_registry *registry,
                                      const char *name,
                                      struct limitry_guard **guard,
                                      struct limitry_error *error);

/**
 * Frees a guard, which may be NULL. `limitry_leave` must have returned for each of its permits,
 * which an `in_flight` of 0 does not show. Work that was submitted continues, and can still be
 * collected.
 */
void limitry_guard_free(struct limitry_guard *guard);

/**
 * Checks the breaker and acquires a `permit`, for work that runs on the caller's thread. The work
 * cannot be interrupted, but counts as a timeout if `limitry_leave` is called after the timeout.
 */
limitry_status limitry_guard_enter(const struct limitry_guard *guard,
                                   struct limitry_permit *permit);

/**
 * Stores in `ns` the time until a guarded call's timeout: 0 after `limitry_give_up`, and
 * UINT64_MAX with no timeout. Use it as the timeout of the work's blocking operations.
 */
limitry_status limitry_permit_time_left(const struct limitry_permit *permit, uint64_t *ns);

/**
 * Records the `limitry_outcome` in `outcome`, usually a timeout or a cancellation, for a caller
 * that abandons a call. `permit` must be from a guard, and stays held until `limitry_leave`. The
 * two functions may race: exactly one of them sets `counted` to an outcome other than
 * LIMITRY_OUTCOME_NONE. `counted` may be NULL.
 */
limitry_status limitry_give_up(struct limitry_permit *permit,
                               uint32_t outcome,
                               limitry_outcome *counted);

/**
 * Acquires a `permit` for the fallback of a call that ended with the `limitry_outcome` in
 * `outcome`. If that outcome has no fallback, the permit is not admitted and its `refusal` is
 * `outcome`. Call `limitry_leave` with LIMITRY_OUTCOME_SUCCESS or LIMITRY_OUTCOME_FAILURE.
 */
limitry_status limitry_guard_enter_fallback(const struct limitry_guard *guard,
                                            uint32_t outcome,
                                            struct limitry_permit *permit);

/**
 * Stores the current settings of `guard` in `settings`.
 */
limitry_status limitry_guard_get_settings(const struct limitry_guard *guard,
                                          struct limitry_guard_settings *settings);

/**
 * Replaces the settings, concurrently with other calls. On an error, nothing changes. `error` may
 * be NULL.
 */
limitry_status limitry_guard_set_settings(const struct limitry_guard *guard,
                                          const struct limitry_guard_settings *settings,
                                          struct limitry_error *error);

/**
 * A snapshot of a guard's state and statistics.
 */
typedef struct limitry_snapshot {
    /**
     * The breaker's state. With a breaker for each host, this is open if any breaker is open, and
     * otherwise half-open if any is half-open.
     */
    limitry_breaker_state state;
    /**
     * The number of running or queued calls, including those that their callers have abandoned.
     */
    uint32_t in_flight;
    /**
     * How many calls have ended with each `limitry_outcome`, since the guard was made.
     */
    uint64_t counts[16];
    /**
     * Percentiles of the latency of recent calls, within 7%. They are 0 if there were none.
     */
    uint64_t p50_ns;
    uint64_t p90_ns;
    uint64_t p99_ns;
    uint64_t max_ns;
    /**
     * Reserved. Always zeros.
     */
    uint64_t reserved[8];
} limitry_snapshot;

/**
 * Stores the state, outcome counts and recent latencies of `guard` in `snapshot`.
 */
limitry_status limitry_guard_snapshot(const struct limitry_guard *guard,
                                      struct limitry_snapshot *snapshot);

/* ================================================================================================
 * 14. Running guarded work in a thread pool
 * ============================================================================================== */

/**
 * The handle that a submitted work function receives. Valid until that function returns.
 */
typedef struct limitry_call limitry_call;

/**
 * The future result of submitted work. Only one thread may use it at a time.
 */
typedef struct limitry_pending limitry_pending;

/**
 * Submits `work` to the guard's thread pool, and returns immediately. The timeout starts now. The
 * work returns a `limitry_outcome`: a success, a failure, a bad request, a cancellation or the
 * caller's deadline. It must not throw or `longjmp`. It does not run if the call is refused, or if
 * its timeout expires while it is queued.
 *
 * The work can outlive a timeout, so `context` must not be on the caller's stack. `release`, which
 * may be NULL, is called with it once, on any thread, when the work has finished and `pending` has
 * been freed, or immediately if this call fails.
 */
limitry_status limitry_guard_submit(const struct limitry_guard *guard,
                                    uint32_t (*work)(void *context, const struct limitry_call *call),
                                    void (*release)(void *context),
                                    void *context,
                                    struct limitry_pending **pending);

/**
 * Stores in `ns` the time until the timeout of the submitted `call`: 0 once the caller has
 * abandoned it, and UINT64_MAX with no timeout.
 */
limitry_status limitry_call_time_left(const struct limitry_call *call, uint64_t *ns);

/**
 * Blocks until the work ends or times out, and stores the recorded outcome in `outcome`. After a
 * timeout, the work may still be using its context, and keeps its thread and its permit until it
 * ends. After any other outcome but that of `limitry_pending_cancel`, the context is the caller's
 * to read. Later calls return the same outcome.
 */
limitry_status limitry_pending_collect(struct limitry_pending *pending, limitry_outcome *outcome);

/**
 * Cancels `pending`. The breaker ignores the call, unless its timeout has already expired. The
 * work may still be running.
 */
limitry_status limitry_pending_cancel(struct limitry_pending *pending);

/**
 * Frees `pending`, which may be NULL. Work that was not collected or cancelled continues, and is
 * counted.
 */
void limitry_pending_free(struct limitry_pending *pending);

/* ================================================================================================
 * 15. Queueing and retrying outgoing calls
 * ============================================================================================== */

/**
 * Starts an outgoing call without blocking. The call waits up to `max_wait_ns`, in FIFO order, for
 * a permit in the guard's bulkhead and then for `claim`, which is NULL or on a named limit. The
 * wait ends immediately if the breaker is open or opens, or if the limit cannot admit the call in
 * time.
 *
 * Each `host` of `host_len` bytes has its own breaker and bulkhead, with the guard's settings. An
 * empty one selects the guard's own. The host and the key are copied, and the query does not
 * borrow the guard or the limit.
 *
 * Poll or finish `query`, and then pass it to `limitry_outgoing_enter`. Its decision is the
 * limit's, or a denial if the guard has refused. Freeing it releases its permit under an in-flight
 * rule. A call that never entered consumes nothing.
 */
limitry_status limitry_start_outgoing(const struct limitry_guard *guard,
                                      const char *host,
                                      size_t host_len,
                                      const struct limitry_claim *claim,
                                      uint64_t max_wait_ns,
                                      struct limitry_query **query);

/**
 * Acquires the guard's `permit` for a `query` from `limitry_start_outgoing`. Blocks if the
 * decision is not final yet. The refusal is LIMITRY_OUTCOME_SHORT_CIRCUITED if the breaker is
 * open, LIMITRY_OUTCOME_REJECTED if the bulkhead had no permit in time, or
 * LIMITRY_OUTCOME_CANCELLED if the limit has denied the call or the query has entered already.
 * Pass the permit to `limitry_leave` before the query is freed.
 */
limitry_status limitry_outgoing_enter(struct limitry_query *query, struct limitry_permit *permit);

/**
 * Stores in `max_wait_ns` the maximum wait for an outgoing call to `host` whose wait and work
 * together must end within `time_left_ns`. The result sets aside for the work up to twice the mean
 * latency of that host's successes.
 */
limitry_status limitry_guard_get_max_wait(const struct limitry_guard *guard,
                                          const char *host,
                                          size_t host_len,
                                          uint64_t time_left_ns,
                                          uint64_t *max_wait_ns);

/**
 * Decides whether to repeat an outgoing call to `host` whose `attempt_count` attempts have failed.
 * If so, takes the retry from the host's budget, and stores in `delay_ns` how long to sleep first.
 * Otherwise stores 0. Call it only for a call that is safe to repeat.
 *
 * The delay is `retry_after_ns`, which may be 0, plus an exponential backoff with jitter. There is
 * no retry beyond `max_retries`, if the breaker is open, if `retry_after_ns` is over 30 s, or if the
 * delay and an average call would not end within `time_left_ns`.
 */
limitry_status limitry_guard_reserve_retry(const struct limitry_guard *guard,
                                           const char *host,
                                           size_t host_len,
                                           uint32_t attempt_count,
                                           uint64_t retry_after_ns,
                                           uint64_t time_left_ns,
                                           uint64_t *delay_ns);

/**
 * Stores in `pause_ns` how long an HTTP response asks its client to pause, up to 10 minutes. That is
 * 0 unless `status` is 429 or 503. `retry_after` and `date` are the values of the headers
 * Retry-After and Date, and either may be NULL with a length of 0.
 */
limitry_status limitry_parse_retry_after(uint16_t status,
                                         const char *retry_after,
                                         size_t retry_after_len,
                                         const char *date,
                                         size_t date_len,
                                         uint64_t *pause_ns);

/* ================================================================================================
 * 16. Using a circuit breaker or a bulkhead without a guard
 * ============================================================================================== */

/**
 * A circuit breaker with no bulkhead and no timeout.
 */
typedef struct limitry_breaker limitry_breaker;

/**
 * Creates a circuit breaker. `settings` may be NULL for the defaults, and `clock` for the system
 * clock. `listener` and `error` may be NULL. The listener is copied, and receives only state
 * changes.
 */
limitry_status limitry_breaker_new(const struct limitry_breaker_settings *settings,
                                   const struct limitry_clock *clock,
                                   const struct limitry_listener *listener,
                                   struct limitry_breaker **breaker,
                                   struct limitry_error *error);

/**
 * Frees a breaker, which may be NULL. Each of its permits must have been passed to
 * `limitry_leave`.
 */
void limitry_breaker_free(struct limitry_breaker *breaker);

/**
 * Acquires a `permit` for one call. The permit is not admitted if `breaker` is open.
 */
limitry_status limitry_breaker_enter(const struct limitry_breaker *breaker,
                                     struct limitry_permit *permit);

/**
 * Stores the current state of `breaker` in `state`.
 */
limitry_status limitry_breaker_get_state(const struct limitry_breaker *breaker,
                                         limitry_breaker_state *state);

/**
 * Stores the current settings of `breaker` in `settings`.
 */
limitry_status limitry_breaker_get_settings(const struct limitry_breaker *breaker,
                                            struct limitry_breaker_settings *settings);

/**
 * Replaces the settings, concurrently with other calls. On an error, nothing changes. `error` may
 * be NULL.
 */
limitry_status limitry_breaker_set_settings(const struct limitry_breaker *breaker,
                                            const struct limitry_breaker_settings *settings,
                                            struct limitry_error *error);

/**
 * A semaphore that refuses instead of waiting, and can be resized while in use.
 */
typedef struct limitry_bulkhead limitry_bulkhead;

/**
 * Creates a bulkhead with `size` permits.
 */
limitry_status limitry_bulkhead_new(uint32_t size, struct limitry_bulkhead **bulkhead);

/**
 * Frees a bulkhead, which may be NULL. Each of its permits must have been passed to
 * `limitry_leave`.
 */
void limitry_bulkhead_free(struct limitry_bulkhead *bulkhead);

/**
 * Acquires a `permit` without blocking. The permit is not admitted if `bulkhead` is at capacity.
 */
limitry_status limitry_bulkhead_enter(const struct limitry_bulkhead *bulkhead,
                                      struct limitry_permit *permit);

/**
 * Sets the number of permits to `size`. After a reduction, no call is admitted until fewer than
 * `size` are in flight.
 */
limitry_status limitry_bulkhead_resize(const struct limitry_bulkhead *bulkhead, uint32_t size);

/**
 * Stores the number of permits in use in `count`.
 */
limitry_status limitry_bulkhead_in_flight(const struct limitry_bulkhead *bulkhead, uint32_t *count);

/* ================================================================================================
 * 17. Shedding load
 * ============================================================================================== */

/**
 * A load shedder: it limits how many calls run at once, to the number that gives the most
 * successes, and follows the server as that changes. It has no settings, and starts no thread. Each
 * process has its own.
 */
typedef struct limitry_shedder limitry_shedder;

/**
 * Creates a load shedder. `clock` may be NULL for the system clock.
 */
limitry_status limitry_shedder_new(const struct limitry_clock *clock,
                                   struct limitry_shedder **shedder);

/**
 * Stores in `shedder` a handle on the load shedder `name`, which the registry's metrics report. It
 * works whether or not the rules file defines it, and may outlive the registry. `error` may be NULL.
 */
limitry_status limitry_registry_shedder(const struct limitry_registry *registry,
                                        const char *name,
                                        struct limitry_shedder **shedder,
                                        struct limitry_error *error);

/**
 * Stores in `is_defined` whether the rules file now has the section [shedder.NAME] for `name`.
 */
limitry_status limitry_registry_has_shedder(const struct limitry_registry *registry,
                                            const char *name,
                                            bool *is_defined);

/**
 * Frees `shedder`, which may be NULL. Its queries must have been freed, and each of its permits
 * passed to `limitry_leave`.
 */
void limitry_shedder_free(struct limitry_shedder *shedder);

/**
 * Under an overload, a call is served before those of a lower priority.
 */
enum limitry_priority
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    LIMITRY_PRIORITY_NORMAL = 0,
    /**
     * For calls such as health checks and payments.
     */
    LIMITRY_PRIORITY_HIGH = 1,
    /**
     * For calls that can be repeated later, such as prefetches.
     */
    LIMITRY_PRIORITY_LOW = 2,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum limitry_priority limitry_priority;
#else
typedef uint32_t limitry_priority;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * A request for a permit of a load shedder. Start from all zeros, which are the defaults.
 */
typedef struct limitry_permit_request {
    /**
     * Within a priority, the tenant that has recently held permits for the least time is served
     * first.
     */
    struct limitry_key tenant;
    /**
     * A `limitry_priority`.
     */
    uint32_t priority;
    /**
     * The time until the call's deadline, or 0 if it has none. The call does not wait so long that
     * it would then miss the deadline.
     */
    uint64_t timeout_ns;
    /**
     * Must be zeros.
     */
    uint64_t reserved[2];
} limitry_permit_request;

/**
 * Acquires a `permit` for one call, and blocks while the call is in the queue. `request` may be
 * NULL. The refusal of a call that is shed is LIMITRY_OUTCOME_REJECTED.
 *
 * Pass an admitted permit to `limitry_leave`. With LIMITRY_OUTCOME_BAD_REQUEST the call is not
 * measured, and any other outcome but LIMITRY_OUTCOME_SUCCESS counts as a failure.
 */
limitry_status limitry_shedder_acquire(const struct limitry_shedder *shedder,
                                       const struct limitry_permit_request *request,
                                       struct limitry_permit *permit);

/**
 * Like `limitry_shedder_acquire`, without blocking. If the call is admitted or shed at once,
 * `*query` is NULL and `permit` has the result. Otherwise poll `*query` until its decision is final,
 * pass it to `limitry_query_take_permit`, and free it. Freeing it earlier leaves the queue.
 */
limitry_status limitry_shedder_start(const struct limitry_shedder *shedder,
                                     const struct limitry_permit_request *request,
                                     struct limitry_query **query,
                                     struct limitry_permit *permit);

/**
 * Moves the result of a `query` from `limitry_shedder_start` to `permit`. Blocks if the decision is
 * not final yet. A second call gives a refusal.
 */
limitry_status limitry_query_take_permit(struct limitry_query *query,
                                         struct limitry_permit *permit);

/**
 * Stores in `should_yield` whether an admitted call should let its scheduler's other tasks run before
 * it starts its work. On a cooperative scheduler, that lets the requests in the run queue reach the
 * shedder when the CPU is overloaded.
 */
limitry_status limitry_shedder_should_yield(const struct limitry_shedder *shedder,
                                            bool *should_yield);

/**
 * A load shedder's state and counts.
 */
typedef struct limitry_shedder_snapshot {
    /**
     * The current limit on calls in flight.
     */
    uint32_t limit;
    uint32_t in_flight;
    uint32_t queue_length;
    /**
     * The estimate of a call's mean latency without overload, or 0 until calls have been measured.
     */
    uint64_t baseline_latency_ns;
    /**
     * How long the client of a call that is shed should wait before it retries.
     */
    uint64_t retry_after_ns;
    /**
     * The calls that have been admitted and shed since the shedder was created.
     */
    uint64_t admitted_count;
    uint64_t shed_count;
    uint64_t reserved[4];
} limitry_shedder_snapshot;

/**
 * Stores the current limit, the load and the counts of `shedder` in `snapshot`.
 */
limitry_status limitry_shedder_get_snapshot(const struct limitry_shedder *shedder,
                                            struct limitry_shedder_snapshot *snapshot);

/* ================================================================================================
 * 18. Reading metrics and logs
 * ============================================================================================== */

/**
 * Stores in `text` the metrics in Prometheus's text format, NUL-terminated. Free it with
 * `limitry_text_free`. Serve them as "text/plain; version=0.0.4; charset=utf-8".
 */
limitry_status limitry_registry_metrics(const struct limitry_registry *registry, char **text);

/**
 * Handles an admin request, and stores the response in `http_status` and `json`. Free the
 * NUL-terminated `json` with `limitry_text_free`. `query` is a NUL-terminated query string: empty
 * for every limit and its most often denied keys, or such as "limit=api&key=alice" for one key's
 * state. Keys can be secrets, so expose the response only to operators. The call may block for a
 * round trip to Redis.
 */
limitry_status limitry_registry_admin(const struct limitry_registry *registry,
                                      const char *query,
                                      uint16_t *http_status,
                                      char **json);

/**
 * Frees `text`, which is NULL or an unmodified string that the library returned.
 */
void limitry_text_free(char *text);

/**
 * Adds a limit from `limitry_limit_new` to the metrics and the admin handler of `registry`, which
 * keeps the limit for its own lifetime. Fails if the registry has another limit of that name. For
 * a registry with no limits of its own, load the rules "[limit]". `error` may be NULL.
 */
limitry_status limitry_registry_register(const struct limitry_registry *registry,
                                         const struct limitry_limit *limit,
                                         struct limitry_error *error);

/**
 * Stores in `health` the health of the registry's Redis store, or all zeros if the rules file has
 * no [redis] section.
 */
limitry_status limitry_registry_get_store_health(const struct limitry_registry *registry,
                                                 struct limitry_store_health *health);

/**
 * The severity of a log message.
 */
enum limitry_level
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /**
     * A recovery, or a requested change.
     */
    LIMITRY_LEVEL_INFO = 0,
    /**
     * A failure that is expected to recover automatically.
     */
    LIMITRY_LEVEL_WARNING = 1,
    /**
     * A failure that persists until the configuration is changed.
     */
    LIMITRY_LEVEL_ERROR = 2,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum limitry_level limitry_level;
#else
typedef uint32_t limitry_level;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * Sets the callback for the process's log messages, such as a lost connection to Redis. By
 * default, or if `log` is NULL, messages are discarded. A message is one line of NUL-terminated
 * UTF-8, valid until `log` returns. `log` runs on any thread, possibly concurrently, and must
 * return quickly and call no limitry function. When this function returns, the previous callback
 * is no longer running.
 */
limitry_status limitry_set_logger(void (*log)(void *context,
                                              limitry_level level,
                                              const char *message), void *context);

/**
 * The Prometheus type of a metric.
 */
enum limitry_metric_kind
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /**
     * A monotonically increasing total.
     */
    LIMITRY_METRIC_KIND_COUNTER = 0,
    /**
     * A current value, which can rise or fall.
     */
    LIMITRY_METRIC_KIND_GAUGE = 1,
    /**
     * A distribution: `value` is the sum of the observations, and `buckets` counts them.
     */
    LIMITRY_METRIC_KIND_HISTOGRAM = 2,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum limitry_metric_kind limitry_metric_kind;
#else
typedef uint32_t limitry_metric_kind;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * A label of a sample. `value` is a fixed string, or a name from the rules file or the program,
 * and never a key.
 */
typedef struct limitry_label {
    const char *name;
    const char *value;
} limitry_label;

/**
 * A histogram bucket: `count` observations were less than or equal to `bound`.
 */
typedef struct limitry_bucket {
    double bound;
    uint64_t count;
} limitry_bucket;

/**
 * The value of a metric for one set of labels.
 */
typedef struct limitry_sample {
    const struct limitry_label *labels;
    size_t label_count;
    double value;
    /**
     * The buckets of a histogram, in ascending order of `bound`. The last bound is infinity.
     */
    const struct limitry_bucket *buckets;
    size_t bucket_count;
} limitry_sample;

/**
 * A metric family: all the samples that have one name.
 */
typedef struct limitry_metric {
    const char *name;
    const char *help;
    limitry_metric_kind kind;
    const struct limitry_sample *samples;
    size_t sample_count;
} limitry_metric;

/**
 * The owner of the arrays and strings in a `limitry_metrics`.
 */
typedef struct limitry_snapshot_memory limitry_snapshot_memory;

/**
 * A snapshot of every metric. Its strings are NUL-terminated UTF-8, and an empty array is NULL.
 */
typedef struct limitry_metrics {
    const struct limitry_metric *metrics;
    size_t count;
    /**
     * Private to the library.
     */
    struct limitry_snapshot_memory *memory;
} limitry_metrics;

/**
 * Stores in `metrics` a snapshot of the registry's metrics, for export through a metrics library.
 * Free it with `limitry_metrics_free`.
 */
limitry_status limitry_registry_snapshot(const struct limitry_registry *registry,
                                         struct limitry_metrics **metrics);

/**
 * Frees a snapshot, which may be NULL.
 */
void limitry_metrics_free(struct limitry_metrics *metrics);

/* ================================================================================================
 * 19. Testing with a manual clock
 * ============================================================================================== */

/**
 * A manual clock for tests and replays. The time starts at the Unix epoch, changes only through
 * `limitry_clock_set` and `limitry_clock_advance`, and never decreases.
 */
typedef struct limitry_clock limitry_clock;

/**
 * Creates a manual clock at the Unix epoch, and stores its handle in `clock`.
 */
limitry_status limitry_clock_new(struct limitry_clock **clock);

/**
 * Creates a clock that follows the system clock until it is first set or advanced, and is manual
 * from then on.
 */
limitry_status limitry_clock_new_running(struct limitry_clock **clock);

/**
 * Frees `clock`, which may be NULL. Limiters that use it hold their own reference.
 */
void limitry_clock_free(struct limitry_clock *clock);

/**
 * Stores the current time of `clock` in `unix_ns`.
 */
limitry_status limitry_clock_now(const struct limitry_clock *clock, uint64_t *unix_ns);

/**
 * Sets `clock` to `unix_ns`, unless its time is already later.
 */
limitry_status limitry_clock_set(const struct limitry_clock *clock, uint64_t unix_ns);

/**
 * Advances `clock` by `ns` nanoseconds.
 */
limitry_status limitry_clock_advance(const struct limitry_clock *clock, uint64_t ns);

/* ================================================================================================
 * 20. Checking the library's version
 * ============================================================================================== */

/**
 * The release that this header belongs to.
 */
#define LIMITRY_VERSION "0.1.0"

/**
 * Changes with every release, and with any change to this file or to limitry_internal.h.
 */
#define LIMITRY_INTERFACE_ID 0x83dd8366u

/**
 * Returns the release of the linked library, such as "0.1.0". The string is static, and never
 * NULL. With the shared library, it can differ from the program's LIMITRY_VERSION.
 */
const char *limitry_get_version(void);

/**
 * Returns the LIMITRY_INTERFACE_ID of the header that this library was built with. The result
 * differs from the program's LIMITRY_INTERFACE_ID if the program was compiled against one release
 * and linked with another.
 */
uint32_t limitry_interface_id(void);

/* ================================================================================================
 * 21. The implementation of the inline functions
 *
 * A binding may call the first four of these directly, to avoid passing a struct by value.
 * ============================================================================================== */

/**
 * Implements `limitry_keyed_check`: consumes `cost` of the key's tokens, or none. `data`, `len`
 * and `kind` are the fields of a `limitry_key`, as separate arguments so that they are passed in
 * registers.
 */
limitry_status limitry_keyed_check_parts(const struct limitry_keyed *keyed,
                                         const void *data,
                                         uint64_t len,
                                         uint32_t kind,
                                         uint64_t cost,
                                         struct limitry_decision *decision);

/**
 * Implements `limitry_allow` for a limiter: consumes `cost` tokens and returns true, or returns
 * false on a denial or an error. The claim's fields are separate arguments, so that they are
 * passed in registers.
 */
bool limitry_allow_limiter(const struct limitry_limiter *limiter, uint64_t cost);

/**
 * Implements `limitry_allow` for a keyed limiter: consumes `cost` tokens and returns true, or
 * returns false on a denial or an error. `data`, `len` and `kind` are the fields of a
 * `limitry_key`.
 */
bool limitry_allow_keyed(const struct limitry_keyed *keyed,
                         const void *data,
                         uint64_t len,
                         uint32_t kind,
                         uint64_t cost);

/**
 * Implements `limitry_allow` for a named limit: consumes `cost` tokens and returns true, or
 * returns false on a denial or an error. `data`, `len` and `kind` are the fields of a
 * `limitry_key`.
 */
bool limitry_allow_limit(const struct limitry_limit *limit,
                         const void *data,
                         uint64_t len,
                         uint32_t kind,
                         uint64_t cost);

/**
 * Passes `request` on `handle`, whose `limitry_kind` is `kind`, to `limitry_run` if `is_blocking`
 * is set, and otherwise to `limitry_start`.
 */
LIMITRY_INLINE limitry_status limitry_request_on(const void *handle,
                                                 uint32_t kind,
                                                 const limitry_request *request,
                                                 limitry_query **query,
                                                 bool is_blocking,
                                                 limitry_decision *decision);

#ifndef LIMITRY_NO_INLINE

LIMITRY_INLINE limitry_key limitry_key_bytes(const void *data, size_t len) {
    limitry_key key = {data, len, LIMITRY_KEY_KIND_BYTES};
    return key;
}

LIMITRY_INLINE limitry_key limitry_key_text(const char *text) {
    return limitry_key_bytes(text, text ? strlen(text) : 1);
}

LIMITRY_INLINE limitry_key limitry_key_integer(uint64_t number) {
    limitry_key key = {NULL, number, LIMITRY_KEY_KIND_INTEGER};
    return key;
}

LIMITRY_INLINE limitry_key limitry_key_address(const void *address, size_t len) {
    limitry_key key = {address, len, LIMITRY_KEY_KIND_ADDRESS};
    return key;
}

LIMITRY_INLINE limitry_status limitry_keyed_check(const limitry_keyed *keyed,
                                                  limitry_key key,
                                                  uint64_t cost,
                                                  limitry_decision *decision) {
    return limitry_keyed_check_parts(keyed, key.data, key.len, key.kind, cost, decision);
}

LIMITRY_INLINE limitry_claim limitry_limiter_claim(const limitry_limiter *limiter,
                                                   uint64_t tokens) {
    limitry_claim claim = {
        limiter, LIMITRY_KIND_LIMITER, {NULL, 0, LIMITRY_KEY_KIND_BYTES}, tokens};
    return claim;
}

LIMITRY_INLINE limitry_claim limitry_keyed_claim(const limitry_keyed *keyed,
                                                 limitry_key key,
                                                 uint64_t tokens) {
    limitry_claim claim = {keyed, LIMITRY_KIND_KEYED, key, tokens};
    return claim;
}

LIMITRY_INLINE limitry_claim limitry_shared_claim(const limitry_shared *shared,
                                                  limitry_key key,
                                                  uint64_t tokens) {
    limitry_claim claim = {shared, LIMITRY_KIND_SHARED, key, tokens};
    return claim;
}

LIMITRY_INLINE limitry_claim limitry_limit_claim(const limitry_limit *limit,
                                                 limitry_key key,
                                                 uint64_t tokens) {
    limitry_claim claim = {limit, LIMITRY_KIND_LIMIT, key, tokens};
    return claim;
}

LIMITRY_INLINE limitry_status limitry_check(limitry_claim claim, limitry_decision *decision) {
    return limitry_run(LIMITRY_OPERATION_CHECK, &claim, 0, decision);
}

LIMITRY_INLINE bool limitry_allow(limitry_claim claim) {
    const limitry_key key = claim.key;
    limitry_decision decision;
    switch (claim.kind) {
    case LIMITRY_KIND_LIMITER:
        return limitry_allow_limiter((const limitry_limiter *)claim.handle, claim.tokens);
    case LIMITRY_KIND_KEYED:
        return limitry_allow_keyed((const limitry_keyed *)claim.handle, key.data, key.len, key.kind,
                                   claim.tokens);
    case LIMITRY_KIND_LIMIT:
        return limitry_allow_limit((const limitry_limit *)claim.handle, key.data, key.len, key.kind,
                                   claim.tokens);
    default:
        limitry_check(claim, &decision);
        return decision.allowed;
    }
}

LIMITRY_INLINE limitry_status limitry_admit(limitry_claim claim, limitry_decision *decision) {
    return limitry_run(LIMITRY_OPERATION_ADMIT, &claim, 0, decision);
}

LIMITRY_INLINE limitry_status limitry_peek(limitry_claim claim, limitry_decision *decision) {
    return limitry_run(LIMITRY_OPERATION_PEEK, &claim, 0, decision);
}

LIMITRY_INLINE limitry_status limitry_charge(limitry_claim claim, limitry_decision *decision) {
    return limitry_run(LIMITRY_OPERATION_CHARGE, &claim, 0, decision);
}

LIMITRY_INLINE limitry_status limitry_refund(limitry_claim claim) {
    limitry_decision decision;
    return limitry_run(LIMITRY_OPERATION_REFUND, &claim, 0, &decision);
}

LIMITRY_INLINE limitry_status limitry_reset(limitry_claim claim) {
    limitry_decision decision;
    return limitry_run(LIMITRY_OPERATION_RESET, &claim, 0, &decision);
}

LIMITRY_INLINE limitry_status limitry_wait(limitry_claim claim,
                                           uint64_t max_wait_ns,
                                           limitry_decision *decision) {
    return limitry_run(LIMITRY_OPERATION_WAIT, &claim, max_wait_ns, decision);
}

LIMITRY_INLINE limitry_status limitry_take_up_to(limitry_claim claim,
                                                 uint64_t *granted,
                                                 limitry_decision *decision) {
    limitry_status status =
        limitry_run(LIMITRY_OPERATION_TAKE_UP_TO, granted ? &claim : NULL, 0, decision);
    if (granted) {
        *granted = decision ? decision->granted : 0;
    }
    return status;
}

LIMITRY_INLINE limitry_status limitry_poll(limitry_reservation *reservation, uint64_t *sleep_ns) {
    return limitry_query_poll(reservation ? (limitry_query *)(void *)reservation->opaque : NULL,
                              NULL, 0, sleep_ns, reservation ? &reservation->decision : NULL);
}

LIMITRY_INLINE limitry_status limitry_cancel(limitry_reservation *reservation) {
    return limitry_settle(reservation, 0);
}

LIMITRY_INLINE limitry_status limitry_keyed_check_batch(const limitry_keyed *keyed,
                                                        const limitry_key *keys,
                                                        const uint64_t *costs,
                                                        size_t count,
                                                        limitry_decision *decisions) {
    limitry_claim claim = limitry_keyed_claim(keyed, limitry_key_integer(0), 0);
    return limitry_check_batch(claim, keys, costs, count, decisions);
}

LIMITRY_INLINE limitry_status limitry_request_on(const void *handle,
                                                 uint32_t kind,
                                                 const limitry_request *request,
                                                 limitry_query **query,
                                                 bool is_blocking,
                                                 limitry_decision *decision) {
    const limitry_request empty_request = {0, {NULL, 0, 0}, 0, 0};
    const limitry_request *fields = request ? request : &empty_request;
    limitry_claim claim = {request ? handle : NULL, kind, fields->key, fields->tokens};
    return is_blocking
               ? limitry_run(fields->operation, &claim, fields->max_wait_ns, decision)
               : limitry_start(fields->operation, &claim, fields->max_wait_ns, query, decision);
}

LIMITRY_INLINE limitry_status limitry_shared_check(const limitry_shared *shared,
                                                   limitry_key key,
                                                   uint64_t cost,
                                                   limitry_decision *decision) {
    limitry_claim claim = {shared, LIMITRY_KIND_SHARED, key, cost};
    return limitry_run(LIMITRY_OPERATION_CHECK, &claim, 0, decision);
}

LIMITRY_INLINE limitry_status limitry_shared_run(const limitry_shared *shared,
                                                 const limitry_request *request,
                                                 limitry_decision *decision) {
    return limitry_request_on(shared, LIMITRY_KIND_SHARED, request, NULL, true, decision);
}

LIMITRY_INLINE limitry_status limitry_shared_start(const limitry_shared *shared,
                                                   const limitry_request *request,
                                                   limitry_query **query,
                                                   limitry_decision *decision) {
    return limitry_request_on(shared, LIMITRY_KIND_SHARED, request, query, false, decision);
}

LIMITRY_INLINE limitry_status limitry_limit_check(const limitry_limit *limit,
                                                  limitry_key key,
                                                  uint64_t cost,
                                                  limitry_decision *decision) {
    limitry_claim claim = {limit, LIMITRY_KIND_LIMIT, key, cost};
    return limitry_run(LIMITRY_OPERATION_CHECK, &claim, 0, decision);
}

LIMITRY_INLINE limitry_status limitry_limit_run(const limitry_limit *limit,
                                                const limitry_request *request,
                                                limitry_decision *decision) {
    return limitry_request_on(limit, LIMITRY_KIND_LIMIT, request, NULL, true, decision);
}

LIMITRY_INLINE limitry_status limitry_limit_start(const limitry_limit *limit,
                                                  const limitry_request *request,
                                                  limitry_query **query,
                                                  limitry_decision *decision) {
    return limitry_request_on(limit, LIMITRY_KIND_LIMIT, request, query, false, decision);
}

LIMITRY_INLINE limitry_status limitry_limit_pause(const limitry_limit *limit,
                                                  limitry_key key,
                                                  uint64_t duration_ns,
                                                  limitry_decision *decision) {
    limitry_claim claim = limitry_limit_claim(limit, key, 0);
    return limitry_run(LIMITRY_OPERATION_PAUSE, &claim, duration_ns, decision);
}

#endif /* LIMITRY_NO_INLINE */

#ifdef __cplusplus
} /* extern "C" */
#endif

#endif /* LIMITRY_H */
