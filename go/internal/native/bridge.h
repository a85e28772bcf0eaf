/* Adapts the calls that must be cheap from Go. cgo checks opaque pointers at run time, so these
 * functions take handles as integers and return their results by value. */

#ifndef LIMITRY_GO_BRIDGE_H
#define LIMITRY_GO_BRIDGE_H

#include <stdlib.h>

#include "limitry.h"

#include "interface_id.h"

#if !defined(LIMITRY_INTERFACE_ID) || LIMITRY_INTERFACE_ID != BRIDGE_INTERFACE_ID
#error                                                                                             \
    "the installed limitry is of another version than this Go module: run `make install` from the module's source"
#endif

#include "limitry_internal.h"

/* LIMITRY_ARCHIVES is a checksum of the library. `make install` writes it to installed.h, and a
 * packaged module defines it in its compiler flags. */
#if __has_include("installed.h")
#include "installed.h"
#elif !defined(LIMITRY_ARCHIVES)
#define LIMITRY_ARCHIVES 0
#endif

/* The maximum number of claims in a batch whose buffers are on the stack. */
enum { BRIDGE_MAX_STACK_BATCH = 32 };

typedef struct {
    uint64_t remaining;
    int64_t wait_ns;
    /* `details` has one byte each for `refused_by`, `source` and `reason`, then 7 bits for
     * `refusing_rule` and 1 for `would_refuse`. Go keeps a struct of up to four fields in
     * registers. */
    uint32_t verdict, details;
} bridge_decision;

typedef struct {
    bridge_decision decision;
    uint64_t granted;
} bridge_result;

/* A claim with no pointer into Go's memory, because cgo forbids those in an array passed to C. */
typedef struct {
    uintptr_t handle;
    /* The key: the length and offset of its bytes, its integer, or the halves of its address. */
    uint64_t words[2];
    uint64_t tokens;
    /* `kind` is a LIMITRY_KEY_KIND_* value, and `limit_kind` a LIMITRY_KIND_* value. */
    uint32_t kind, limit_kind;
} bridge_claim;

static inline bridge_decision bridge_pack_decision(const limitry_decision *decision) {
    int64_t wait_ns = decision->wait_ns > INT64_MAX ? INT64_MAX : (int64_t)decision->wait_ns;
    uint32_t details = decision->refused_by | (uint32_t)decision->source << 8 |
                       (uint32_t)decision->reason << 16 | (uint32_t)decision->refusing_rule << 24 |
                       (uint32_t)decision->would_refuse << 31;
    return (bridge_decision){decision->remaining, wait_ns, decision->verdict, details};
}

/* Converts `claim` to the library's type. The result's key points into `claim` or `bytes`. */
static inline limitry_claim bridge_unpack_claim(const bridge_claim *claim, const uint8_t *bytes) {
    limitry_key key = {NULL, claim->words[0], claim->kind};
    if (claim->kind == LIMITRY_KEY_KIND_ADDRESS) {
        key = limitry_key_address(claim->words, sizeof claim->words);
    } else if (claim->kind == LIMITRY_KEY_KIND_BYTES && key.len > 0) {
        key.data = bytes + claim->words[1];
    }
    return (limitry_claim){(const void *)claim->handle, claim->limit_kind, key, claim->tokens};
}

static inline bridge_decision bridge_limiter_check(uintptr_t limiter, uint64_t cost) {
    limitry_decision decision;
    limitry_limiter_check((const limitry_limiter *)limiter, cost, &decision);
    return bridge_pack_decision(&decision);
}

/* Returns whether `cost` would still be refused at `unix_ns`, or false if `clock` has reached that
 * time. The clock is read first, so a concurrent advance can only make the result false. */
static inline bool bridge_refuses_at(uintptr_t limiter, uint64_t cost, uintptr_t clock,
                                     uint64_t unix_ns) {
    uint64_t now;
    limitry_clock_now((const limitry_clock *)clock, &now);
    if (unix_ns <= now) {
        return false;
    }
    limitry_decision peek;
    limitry_peek(limitry_limiter_claim((const limitry_limiter *)limiter, cost), &peek);
    return peek.verdict == LIMITRY_VERDICT_NEVER ||
           (peek.verdict == LIMITRY_VERDICT_DENY && unix_ns < INT64_MAX &&
            peek.wait_ns > unix_ns - now);
}

static inline bool bridge_limiter_allow_at(uintptr_t limiter, uint64_t cost, uintptr_t clock,
                                           uint64_t unix_ns) {
    if (bridge_refuses_at(limiter, cost, clock, unix_ns)) {
        return false;
    }
    limitry_clock_set((const limitry_clock *)clock, unix_ns);
    return bridge_limiter_check(limiter, cost).verdict == LIMITRY_VERDICT_ALLOW;
}

static inline bridge_decision bridge_keyed_check(uintptr_t keyed, const uint8_t *bytes,
                                                 uint64_t first, uint64_t second, uint32_t kind,
                                                 uint64_t cost) {
    bridge_claim claim = {keyed, {first, second}, cost, kind, LIMITRY_KIND_KEYED};
    limitry_decision decision;
    limitry_keyed_check((const limitry_keyed *)keyed, bridge_unpack_claim(&claim, bytes).key, cost,
                        &decision);
    return bridge_pack_decision(&decision);
}

static inline bridge_result bridge_run(uint32_t operation, bridge_claim packed,
                                       const uint8_t *bytes) {
    limitry_claim claim = bridge_unpack_claim(&packed, bytes);
    limitry_decision decision;
    limitry_run(operation, &claim, 0, &decision);
    return (bridge_result){bridge_pack_decision(&decision), decision.granted};
}

static inline bridge_decision bridge_reserve(bridge_claim packed, const uint8_t *bytes,
                                             uint64_t max_wait_ns,
                                             limitry_reservation *reservation) {
    limitry_reserve(bridge_unpack_claim(&packed, bytes), max_wait_ns, reservation);
    return bridge_pack_decision(&reservation->decision);
}

static inline void bridge_roll_back(bridge_claim packed, const uint8_t *bytes,
                                    limitry_decision decision) {
    const limitry_claim claim = bridge_unpack_claim(&packed, bytes);
    limitry_roll_back(&claim, &decision);
}

typedef limitry_attempt (*bridge_claim_leaf)(const limitry_claim *claim, limitry_decision *out);

/* Calls a leaf function whose output begins with `out`, and returns whether it completed. */
static inline bool bridge_call_leaf(uintptr_t function, bridge_claim packed, const uint8_t *bytes,
                                    limitry_decision *out) {
    const limitry_claim claim = bridge_unpack_claim(&packed, bytes);
    const limitry_attempt attempt = ((bridge_claim_leaf)function)(&claim, out);
    if (attempt == LIMITRY_ATTEMPT_INTERRUPTED) {
        limitry_roll_back(&claim, out);
    }
    return attempt == LIMITRY_ATTEMPT_COMPLETED;
}

static inline const limitry_claim *bridge_unpack_claims(const bridge_claim *packed, size_t count,
                                                        const uint8_t *bytes,
                                                        limitry_claim *claims) {
    for (size_t i = 0; i < count && i < LIMITRY_MAX_CLAIMS; i++) {
        claims[i] = bridge_unpack_claim(&packed[i], bytes);
    }
    return count ? claims : NULL;
}

static inline bridge_decision bridge_check_all(const bridge_claim *packed, size_t count,
                                               const uint8_t *bytes) {
    limitry_claim claims[LIMITRY_MAX_CLAIMS];
    limitry_decision decision;
    limitry_check_all(bridge_unpack_claims(packed, count, bytes, claims), count, &decision);
    return bridge_pack_decision(&decision);
}

/* Checks `count` claims, at least one, against the limit of the first. `keys`, `costs` and
 * `decisions` are scratch buffers of `count` elements each. */
static inline limitry_status bridge_check_with_buffers(const bridge_claim *packed, size_t count,
                                                       const uint8_t *bytes, limitry_key *keys,
                                                       uint64_t *costs, limitry_decision *decisions,
                                                       bridge_decision *out) {
    size_t i = 0;
    do {
        keys[i] = bridge_unpack_claim(&packed[i], bytes).key;
        costs[i] = packed[i].tokens;
    } while (++i < count);
    limitry_status status =
        limitry_check_batch(bridge_unpack_claim(packed, bytes), keys, costs, count, decisions);
    for (i = 0; i < count; i++) {
        out[i] = bridge_pack_decision(&decisions[i]);
    }
    return status;
}

static inline limitry_status bridge_check_batch(const bridge_claim *packed, size_t count,
                                                const uint8_t *bytes, bridge_decision *out) {
    if (count <= BRIDGE_MAX_STACK_BATCH) {
        limitry_key keys[BRIDGE_MAX_STACK_BATCH];
        uint64_t costs[BRIDGE_MAX_STACK_BATCH];
        limitry_decision decisions[BRIDGE_MAX_STACK_BATCH];
        return bridge_check_with_buffers(packed, count, bytes, keys, costs, decisions, out);
    }
    limitry_key *keys = malloc(count * sizeof *keys);
    uint64_t *costs = malloc(count * sizeof *costs);
    limitry_decision *decisions = malloc(count * sizeof *decisions);
    limitry_status status =
        keys && costs && decisions
            ? bridge_check_with_buffers(packed, count, bytes, keys, costs, decisions, out)
            : LIMITRY_STATUS_SYSTEM;
    free(keys);
    free(costs);
    free(decisions);
    return status;
}

#endif
