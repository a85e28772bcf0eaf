/* Adapts the library's query functions for Go. */

#ifndef LIMITRY_GO_QUERY_H
#define LIMITRY_GO_QUERY_H

#include "bridge.h"

typedef struct {
    bridge_decision decision;
    /* The query after a start, or the nanoseconds to sleep after a poll. If it is 0, the decision
     * is final. */
    uint64_t query_or_sleep_ns;
    /* The value of the limit header, or the number of tokens that were granted. */
    uint64_t limit;
    uint32_t reset_s, retry_after_s;
    bool has_limit, is_unknown_limit;
} bridge_query_result;

static inline bridge_query_result bridge_make_query_result(const limitry_decision *decision,
                                                           uint64_t query_or_sleep_ns) {
    return (bridge_query_result){bridge_pack_decision(decision),
                                 query_or_sleep_ns,
                                 decision->limit | decision->granted,
                                 decision->reset_s,
                                 decision->retry_after_s,
                                 decision->has_limit,
                                 false};
}

static inline bridge_query_result bridge_start_query(uintptr_t handle, uint32_t limit_kind,
                                                     uint32_t operation, const uint8_t *bytes,
                                                     uint64_t first, uint64_t second, uint32_t kind,
                                                     uint64_t tokens, uint64_t max_wait_ns) {
    bridge_claim packed = {handle, {first, second}, tokens, kind, limit_kind};
    limitry_claim claim = bridge_unpack_claim(&packed, bytes);
    limitry_query *query;
    limitry_decision decision;
    const limitry_status status = limitry_start(operation, &claim, max_wait_ns, &query, &decision);
    bridge_query_result result = bridge_make_query_result(&decision, (uintptr_t)query);
    result.is_unknown_limit = status == LIMITRY_STATUS_UNKNOWN_LIMIT;
    return result;
}

static inline bridge_query_result bridge_start_all(const bridge_claim *packed, size_t count,
                                                   const uint8_t *bytes, bool is_enter) {
    limitry_claim claims[LIMITRY_MAX_CLAIMS];
    limitry_query *query;
    limitry_decision decision;
    const limitry_status status = (is_enter ? limitry_start_entering : limitry_start_all)(
        bridge_unpack_claims(packed, count, bytes, claims), count, &query, &decision);
    bridge_query_result result = bridge_make_query_result(&decision, (uintptr_t)query);
    result.is_unknown_limit = status == LIMITRY_STATUS_UNKNOWN_LIMIT;
    return result;
}

/* Starts an outgoing call and returns its query, or 0 for an invalid key. `limit` is 0 for none,
 * and `time_left_ns` covers the wait and the work. */
static inline uintptr_t bridge_start_outgoing(uintptr_t guard, const char *host, size_t host_len,
                                              uintptr_t limit, const uint8_t *bytes, uint64_t first,
                                              uint64_t second, uint32_t kind, uint64_t tokens,
                                              uint64_t time_left_ns) {
    bridge_claim packed = {limit, {first, second}, tokens, kind, LIMITRY_KIND_LIMIT};
    limitry_claim claim = bridge_unpack_claim(&packed, bytes);
    uint64_t max_wait_ns = UINT64_MAX;
    if (time_left_ns != UINT64_MAX) {
        limitry_guard_get_max_wait((const limitry_guard *)guard, host, host_len, time_left_ns,
                                   &max_wait_ns);
    }
    limitry_query *query;
    limitry_start_outgoing((const limitry_guard *)guard, host, host_len, limit ? &claim : NULL,
                           max_wait_ns, &query);
    return (uintptr_t)query;
}

static inline bool bridge_try_enter(uintptr_t limit, const uint8_t *bytes, uint64_t first,
                                    uint64_t second, uint32_t kind, uint64_t tokens,
                                    limitry_reservation *reservation) {
    bridge_claim packed = {limit, {first, second}, tokens, kind, LIMITRY_KIND_LIMIT};
    limitry_claim claim = bridge_unpack_claim(&packed, bytes);
    return limitry_enter_at_once(&claim, reservation);
}

static inline void bridge_query_refund(uintptr_t query) {
    limitry_query_give_back((limitry_query *)query);
}

static inline limitry_address bridge_client_address(uintptr_t limit, const uint8_t *peer,
                                                    size_t peer_len, const uint8_t *header,
                                                    size_t header_len) {
    limitry_address client;
    limitry_limit_client_address((const limitry_limit *)limit, peer, peer_len, (const char *)header,
                                 header_len, &client);
    return client;
}

static inline void bridge_query_free(uintptr_t query) {
    limitry_query_free((limitry_query *)query);
}

/* Advances `query`. Once the decision is final, frees the query unless `should_retain` is set. */
static inline bridge_query_result bridge_query_poll(uintptr_t query, uintptr_t notifier,
                                                    uint64_t tag, bool may_block,
                                                    bool should_retain) {
    limitry_decision decision;
    uint64_t sleep_ns;
    const limitry_status status =
        limitry_query_step((limitry_query *)query, (const limitry_bell *)notifier, tag, may_block,
                           &sleep_ns, &decision);
    if (sleep_ns == 0 && !should_retain) {
        bridge_query_free(query);
    }
    bridge_query_result result = bridge_make_query_result(&decision, sleep_ns);
    result.is_unknown_limit = status == LIMITRY_STATUS_UNKNOWN_LIMIT;
    return result;
}

typedef struct {
    /* If `query` is 0, the reservation is complete. */
    uintptr_t query;
    bool owns_memory, is_unknown_limit;
} bridge_started_reservation;

static inline bridge_started_reservation bridge_start_reserve(bridge_claim packed,
                                                              const uint8_t *bytes,
                                                              uint64_t max_wait_ns,
                                                              limitry_reservation *reservation) {
    limitry_query *query;
    const limitry_status status = limitry_start_reserve(bridge_unpack_claim(&packed, bytes),
                                                        max_wait_ns, &query, reservation);
    return (bridge_started_reservation){(uintptr_t)query,
                                        limitry_reservation_owns_memory(reservation),
                                        status == LIMITRY_STATUS_UNKNOWN_LIMIT};
}

/* Frees the query, and returns whether the reservation owns memory. */
static inline bool bridge_take_reservation(uintptr_t query, bridge_claim packed,
                                           limitry_reservation *reservation) {
    limitry_query_take_reservation((limitry_query *)query, bridge_unpack_claim(&packed, NULL),
                                   reservation);
    bridge_query_free(query);
    return limitry_reservation_owns_memory(reservation);
}

/* Moves the reservation of the claim with that `index` out of an admitted query, and returns
 * whether it owns memory. */
static inline bool bridge_take_claim_reservation(uintptr_t query, size_t index, bridge_claim packed,
                                                 limitry_reservation *reservation) {
    limitry_query_take_claim_reservation((limitry_query *)query, index,
                                         bridge_unpack_claim(&packed, NULL), reservation);
    return limitry_reservation_owns_memory(reservation);
}

static inline bridge_query_result bridge_get_claim_headers(uintptr_t query, size_t index) {
    limitry_decision decision;
    limitry_query_get_claim_headers((limitry_query *)query, index, &decision);
    return bridge_make_query_result(&decision, 0);
}

/* Settles `reservation`, and returns a query for its key's usage. */
static inline uintptr_t bridge_start_settlement(limitry_reservation *reservation, uint64_t actual) {
    limitry_query *query;
    limitry_start_settlement(reservation, actual, &query);
    return (uintptr_t)query;
}

/* Reads the result of a usage query whose decision is final, and frees the query. */
static inline limitry_status bridge_take_usage(uintptr_t query, limitry_usage *usage) {
    const limitry_status status = limitry_query_get_usage((limitry_query *)query, usage);
    bridge_query_free(query);
    return status;
}

#endif
