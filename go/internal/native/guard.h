/* Adapts the calls on guards for Go. A callback into Go would be slow, so the listener only records
 * events, and the call that caused them returns them. Only one Go file may include this header,
 * because it defines the thread-local event buffer. */

#include "bridge.h"

/* One call has an outcome and at most two changes of state. */
enum { BRIDGE_MAX_EVENTS = 4 };

typedef struct {
    limitry_event list[BRIDGE_MAX_EVENTS];
    uint32_t count;
} bridge_events;

typedef enum {
    BRIDGE_GUARD,
    BRIDGE_FALLBACK,
    BRIDGE_BREAKER,
    BRIDGE_BULKHEAD,
    /* The handle is a limitry_query. */
    BRIDGE_OUTGOING
} bridge_guard_kind;

typedef struct {
    /* The outcome of a refusal. */
    uint32_t outcome;
    uint32_t is_admitted;
    uint64_t time_left_ns;
} bridge_entry;

static _Thread_local bridge_events *bridge_event_buffer;

static void bridge_record_event(void *context, const limitry_event *event) {
    if (bridge_event_buffer && bridge_event_buffer->count < BRIDGE_MAX_EVENTS) {
        bridge_event_buffer->list[bridge_event_buffer->count++] = *event;
    }
}

static inline limitry_listener bridge_make_listener(bool is_enabled) {
    return (limitry_listener){is_enabled ? bridge_record_event : NULL, NULL, NULL};
}

static inline bridge_entry bridge_enter(bridge_guard_kind kind, uintptr_t handle,
                                        uint32_t fallback_for, limitry_permit *permit,
                                        bridge_events *events) {
    uint64_t time_left_ns = UINT64_MAX;
    bridge_event_buffer = events;
    switch (kind) {
    case BRIDGE_GUARD:
        limitry_guard_enter((const limitry_guard *)handle, permit);
        limitry_permit_time_left(permit, &time_left_ns);
        break;
    case BRIDGE_OUTGOING:
        limitry_outgoing_enter((limitry_query *)handle, permit);
        limitry_permit_time_left(permit, &time_left_ns);
        break;
    case BRIDGE_FALLBACK:
        limitry_guard_enter_fallback((const limitry_guard *)handle, fallback_for, permit);
        break;
    case BRIDGE_BREAKER:
        limitry_breaker_enter((const limitry_breaker *)handle, permit);
        break;
    case BRIDGE_BULKHEAD:
        limitry_bulkhead_enter((const limitry_bulkhead *)handle, permit);
        break;
    }
    bridge_event_buffer = NULL;
    return (bridge_entry){permit->refusal, permit->admitted, time_left_ns};
}

static inline uint32_t bridge_finish_call(limitry_permit *permit, uint32_t outcome,
                                          bool is_still_running, bridge_events *events) {
    limitry_outcome recorded;
    bridge_event_buffer = events;
    if (is_still_running) {
        limitry_give_up(permit, outcome, &recorded);
    } else {
        limitry_leave(permit, outcome, &recorded);
    }
    bridge_event_buffer = NULL;
    return recorded;
}

static inline limitry_status bridge_set_settings(bridge_guard_kind kind, uintptr_t handle,
                                                 const limitry_guard_settings *settings,
                                                 limitry_error *error, bridge_events *events) {
    bridge_event_buffer = events;
    limitry_status status =
        kind == BRIDGE_GUARD
            ? limitry_guard_set_settings((const limitry_guard *)handle, settings, error)
            : limitry_breaker_set_settings((const limitry_breaker *)handle, &settings->breaker,
                                           error);
    bridge_event_buffer = NULL;
    return status;
}
