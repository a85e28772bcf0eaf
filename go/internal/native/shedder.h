/* Adapts the load shedder's functions for Go. */

#ifndef LIMITRY_GO_SHEDDER_H
#define LIMITRY_GO_SHEDDER_H

#include "bridge.h"

typedef struct {
    /* The call's query while it is in the queue, and otherwise 0. */
    uintptr_t query;
    /* For a call in the queue, the time until its next poll. For one that is shed, the time until a
     * retry. */
    uint64_t wait_ns;
    bool is_admitted, should_yield, is_invalid;
} bridge_acquisition;

static inline bridge_acquisition bridge_finish_acquisition(const limitry_shedder *shedder,
                                                           const limitry_permit *permit) {
    bridge_acquisition result = {.is_admitted = permit->admitted};
    if (permit->admitted) {
        limitry_shedder_should_yield(shedder, &result.should_yield);
    } else {
        limitry_shedder_snapshot snapshot;
        limitry_shedder_get_snapshot(shedder, &snapshot);
        result.wait_ns = snapshot.retry_after_ns;
    }
    return result;
}

/* The handle of `tenant` is the shedder. */
static inline bridge_acquisition bridge_start_acquisition(bridge_claim tenant, const uint8_t *bytes,
                                                          uint32_t priority, uint64_t timeout_ns,
                                                          limitry_permit *permit) {
    const limitry_shedder *shedder = (const limitry_shedder *)tenant.handle;
    const limitry_permit_request request = {
        bridge_unpack_claim(&tenant, bytes).key, priority, timeout_ns, {0}};
    limitry_query *query;
    if (limitry_shedder_start(shedder, &request, &query, permit) != LIMITRY_STATUS_OK) {
        return (bridge_acquisition){.is_invalid = true};
    }
    return query ? (bridge_acquisition){.query = (uintptr_t)query}
                 : bridge_finish_acquisition(shedder, permit);
}

/* Advances `query`, and frees it once it has its result. */
static inline bridge_acquisition bridge_poll_acquisition(uintptr_t shedder, uintptr_t query,
                                                         uintptr_t notifier, uint64_t tag,
                                                         limitry_permit *permit) {
    limitry_query *pointer = (limitry_query *)query;
    limitry_decision decision;
    uint64_t sleep_ns;
    limitry_query_poll(pointer, (const limitry_bell *)notifier, tag, &sleep_ns, &decision);
    if (sleep_ns > 0) {
        return (bridge_acquisition){.query = query, .wait_ns = sleep_ns};
    }
    limitry_query_take_permit(pointer, permit);
    limitry_query_free(pointer);
    return bridge_finish_acquisition((const limitry_shedder *)shedder, permit);
}

static inline void bridge_cancel_acquisition(uintptr_t query) {
    limitry_query_free((limitry_query *)query);
}

static inline void bridge_release_permit(limitry_permit *permit, uint32_t outcome) {
    limitry_leave(permit, outcome, NULL);
}

typedef struct {
    size_t count;
    uint64_t tags[4];
} bridge_tags;

static inline bridge_tags bridge_take_tags(uintptr_t notifier) {
    bridge_tags result = {0};
    limitry_bell_take((const limitry_bell *)notifier, result.tags,
                      sizeof result.tags / sizeof result.tags[0], &result.count);
    return result;
}

#endif
