/**
 * The exports that exist for limitry's Go module. Programs in C and C++ need only limitry.h, whose
 * contract applies here too.
 *
 * `make header` generates this file from capi/src and capi/header.
 */

#ifndef LIMITRY_INTERNAL_H
#define LIMITRY_INTERNAL_H

#include "limitry.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ================================================================================================
 * 1. Calling the fast paths on a small stack
 * ============================================================================================== */

/**
 * The maximum stack that a function in `limitry_leaves` uses, in bytes, including its return
 * address.
 */
#define LIMITRY_MAX_LEAF_STACK_BYTES 2560

/**
 * The result of a leaf function that takes a claim.
 */
enum limitry_attempt
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint8_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /**
     * Nothing was consumed. Make the ordinary call.
     */
    LIMITRY_ATTEMPT_MISSED = 0,
    /**
     * The output has the final decision, which may be a denial.
     */
    LIMITRY_ATTEMPT_COMPLETED = 1,
    /**
     * The leaf function charged some of the rules and then lost a race. Pass the claim and the
     * output's decision to `limitry_roll_back`, and then make the ordinary call.
     */
    LIMITRY_ATTEMPT_INTERRUPTED = 2,
    /**
     * Only from a `limitry_run_leaf`: this process has admitted the call with no delay, and the
     * decision was not written.
     */
    LIMITRY_ATTEMPT_ADMITTED = 3,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum limitry_attempt limitry_attempt;
#else
typedef uint8_t limitry_attempt;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * The result of the leaf function that acquires a load shedder's permit.
 */
enum limitry_acquisition
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint8_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /**
     * Nothing has changed. Make the ordinary call.
     */
    LIMITRY_ACQUISITION_MISSED = 0,
    LIMITRY_ACQUISITION_ADMITTED = 1,
    /**
     * The call is admitted, and `limitry_shedder_should_yield` gives true.
     */
    LIMITRY_ACQUISITION_ADMITTED_AFTER_YIELD = 2,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum limitry_acquisition limitry_acquisition;
#else
typedef uint8_t limitry_acquisition;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * The result of a `limitry_run_leaf`, which is returned in registers.
 */
typedef struct limitry_run_result {
    limitry_attempt attempt;
    /**
     * For LIMITRY_ATTEMPT_ADMITTED: the number of tokens left, rounded down.
     */
    uint64_t remaining;
} limitry_run_result;

/**
 * The two outputs of `limitry_enter`.
 */
typedef struct limitry_entry {
    struct limitry_decision decision;
    struct limitry_permit permit;
} limitry_entry;

/**
 * A request that middleware has entered. Its permit is for `limitry_leave`. Its reservation has
 * the values for the headers, owns no memory, and may be cancelled or discarded.
 */
typedef struct limitry_reserved_entry {
    struct limitry_reservation reservation;
    struct limitry_permit permit;
} limitry_reserved_entry;

/**
 * A cost at a time on a manual clock.
 */
typedef struct limitry_timed_cost {
    uint64_t cost;
    uint64_t unix_ns;
} limitry_timed_cost;

/**
 * The fast path of `limitry_run`, for one operation on one kind of limit. The claim's fields are
 * separate arguments, so that they are passed in registers.
 */
typedef struct limitry_run_result (*limitry_run_leaf)(const void *handle,
                                                      const void *key_data,
                                                      uint64_t key_len,
                                                      uint32_t key_kind,
                                                      uint64_t tokens,
                                                      struct limitry_decision *decision);

/**
 * The fast path of `limitry_enter`, for one kind of limit.
 */
typedef limitry_attempt (*limitry_enter_leaf)(const struct limitry_claim *claim,
                                              struct limitry_entry *entry);

/**
 * The fast path of a call that returns a reservation, for one kind of limit. The reservation has
 * no delay and owns no memory.
 */
typedef limitry_attempt (*limitry_reserve_leaf)(const struct limitry_claim *claim,
                                                struct limitry_reservation *reservation);

/**
 * The fast path of `limitry_settle`, for a reservation from one kind of limit. If it returns
 * false, call `limitry_settle` with the same reservation and cost.
 */
typedef bool (*limitry_settle_leaf)(struct limitry_reservation *reservation, const uint64_t *actual);

/**
 * The fast paths of the common calls, for a binding whose language has small stacks, as Go has.
 * Each array is indexed by `limitry_kind`, and some of its functions are NULL. No argument may be
 * NULL.
 */
typedef struct limitry_leaves {
    /**
     * Whether the library was built with the tested compiler and settings. If so, in an x86-64
     * executable with the static library, these functions never allocate or call the OS, and use
     * at most LIMITRY_MAX_LEAF_STACK_BYTES of stack.
     */
    bool are_proven;
    /**
     * The second index is a `limitry_operation`.
     */
    limitry_run_leaf run[4][6];
    limitry_enter_leaf enter[4];
    /**
     * The fast paths of `limitry_reserve`.
     */
    limitry_reserve_leaf reserve[4];
    limitry_settle_leaf settle[4];
    /**
     * The fast path of LIMITRY_OPERATION_ENTER on a named limit.
     */
    limitry_attempt (*enter_reserved)(const struct limitry_claim *claim,
                                      struct limitry_reserved_entry *entry);
    /**
     * Checks a limiter whose manual clock has stopped, at a time that the clock may not have
     * reached yet. Only an admission moves the clock there. LIMITRY_ATTEMPT_COMPLETED is a denial,
     * and a limiter with several rules always misses.
     */
    limitry_attempt (*allow_at)(const struct limitry_limiter *limiter,
                                const struct limitry_timed_cost *request);
    /**
     * The fast path of `limitry_breaker_enter`. Returns true if it admits the call, and otherwise
     * has no effect.
     */
    bool (*enter_breaker)(const struct limitry_breaker *breaker, struct limitry_permit *permit);
    /**
     * The fast path of `limitry_leave` with LIMITRY_OUTCOME_SUCCESS, for a breaker's or a limit's
     * permit. Has no effect if it returns false.
     */
    bool (*succeed)(struct limitry_permit *permit);
    /**
     * The fast path of `limitry_shedder_start`.
     */
    limitry_acquisition (*acquire_shedder_permit)(const struct limitry_shedder *shedder,
                                                  struct limitry_permit *permit);
    /**
     * The fast path of `limitry_leave` with LIMITRY_OUTCOME_SUCCESS, for a load shedder's permit. If
     * it returns false, make that call.
     */
    bool (*release_shedder_permit)(struct limitry_permit *permit);
} limitry_leaves;

/**
 * The fast path of `limitry_run` for one operation on one kind of limit. Has no effect if it
 * returns false.
 */
typedef bool (*limitry_shortcut)(const struct limitry_claim *claim,
                                 struct limitry_decision *decision);

/**
 * Functions that try the common case of a call. New bindings use `leaves`. The other functions
 * need an ordinary stack, and return false, with nothing consumed, if the ordinary call must be
 * made. No pointer may be NULL.
 */
typedef struct limitry_shortcuts {
    /**
     * Indexed by `limitry_kind`, then by `limitry_operation`. Some entries are NULL.
     */
    limitry_shortcut run[4][6];
    /**
     * Always false: only `leaves` have a bounded stack.
     */
    bool are_proven;
    /**
     * Always returns false. `leaves.enter` replaces it.
     */
    bool (*enter_keyed)(const struct limitry_claim *claim, struct limitry_permit *permit);
    /**
     * Always returns false. `leaves.enter_reserved` replaces it.
     */
    bool (*enter_limit)(const struct limitry_claim *claim, struct limitry_reservation *reservation);
    /**
     * The fast path of `limitry_breaker_enter`. Returns true if it admits the call.
     */
    bool (*enter)(const struct limitry_breaker *breaker, struct limitry_permit *permit);
    /**
     * The fast path of `limitry_leave` with LIMITRY_OUTCOME_SUCCESS, for a breaker's or a limit's
     * permit.
     */
    bool (*succeed)(struct limitry_permit *permit);
    struct limitry_leaves leaves;
} limitry_shortcuts;

/**
 * Returns the static table of fast-path functions.
 */
const struct limitry_shortcuts *limitry_get_shortcuts(void);

/**
 * Refunds the tokens that a leaf function consumed before it returned LIMITRY_ATTEMPT_INTERRUPTED.
 * `claim` is the claim that it was called with, and `decision` is from its output. Call it once
 * for each such result, on an ordinary stack.
 */
limitry_status limitry_roll_back(const struct limitry_claim *claim,
                                 const struct limitry_decision *decision);

/* ================================================================================================
 * 2. Reducing the number of cgo calls and context switches
 * ============================================================================================== */

/**
 * Like `limitry_query_poll`, but if `may_block` is set, waits up to 1 ms for the response of a
 * low-latency Redis that has no other request from this store. This saves an uncontended caller
 * two context switches.
 */
limitry_status limitry_query_step(struct limitry_query *query,
                                  const struct limitry_bell *bell,
                                  uint64_t tag,
                                  bool may_block,
                                  uint64_t *sleep_ns,
                                  struct limitry_decision *decision);

/**
 * Creates a notifier that has no file descriptor. It suits the queries of a load shedder, which only
 * other calls on that shedder make ready: call `limitry_bell_take` after each of those.
 */
limitry_status limitry_bell_new_without_fd(struct limitry_bell **bell);

/**
 * Returns whether `plan`, from `limitry_limit_plan`, will be the result for its name after any
 * reload, so that a binding may cache it. Returns false for NULL, and for the one handle that a
 * limit returns for all unknown names beyond its first 256.
 */
bool limitry_limit_is_plan_cacheable(const struct limitry_limit *plan);

#ifdef __cplusplus
} /* extern "C" */
#endif

#endif /* LIMITRY_INTERNAL_H */
