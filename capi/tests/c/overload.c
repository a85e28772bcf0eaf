/* The load shedder, pauses and retries from C. */

#include <limitry.h>
#include <poll.h>

#include "expect.h"

enum { INITIAL_LIMIT = 20 };
static const uint64_t SECOND = 1000000000;

/* The guard's new settings are in what was reserved. */
static_assert(sizeof(limitry_guard_settings) == 136);
static_assert(offsetof(limitry_guard_settings, max_retries) == 104);

static limitry_shedder_snapshot get_snapshot(const limitry_shedder *shedder) {
    limitry_shedder_snapshot snapshot;
    EXPECT(limitry_shedder_get_snapshot(shedder, &snapshot) == LIMITRY_STATUS_OK);
    return snapshot;
}

static limitry_query *join_queue(const limitry_shedder *shedder, uint32_t priority,
                                 const limitry_bell *bell) {
    const limitry_permit_request request = {.tenant = limitry_key_text("a"), .priority = priority};
    limitry_query *query;
    limitry_permit permit;
    EXPECT(limitry_shedder_start(shedder, &request, &query, &permit) == LIMITRY_STATUS_OK);
    EXPECT(query && !permit.admitted);
    uint64_t sleep_ns;
    limitry_decision decision;
    limitry_query_poll(query, bell, priority, &sleep_ns, &decision);
    EXPECT(sleep_ns > 0);
    return query;
}

static void test_the_queue_in_an_event_loop(void) {
    limitry_clock *clock;
    limitry_shedder *shedder;
    limitry_bell *bell;
    limitry_clock_new(&clock);
    limitry_shedder_new(clock, &shedder);
    limitry_bell_new(&bell, NULL);
    limitry_permit permits[INITIAL_LIMIT];
    for (size_t index = 0; index < INITIAL_LIMIT; index++) {
        limitry_shedder_acquire(shedder, NULL, &permits[index]);
        EXPECT(permits[index].admitted);
    }
    limitry_query *low = join_queue(shedder, LIMITRY_PRIORITY_LOW, bell);
    limitry_query *high = join_queue(shedder, LIMITRY_PRIORITY_HIGH, bell);
    limitry_query_free(join_queue(shedder, LIMITRY_PRIORITY_NORMAL, bell));
    EXPECT(get_snapshot(shedder).queue_length == 2);

    limitry_leave(&permits[0], LIMITRY_OUTCOME_SUCCESS, NULL);
    limitry_leave(&permits[0], LIMITRY_OUTCOME_SUCCESS, NULL);
    struct pollfd watched = {.events = POLLIN};
    limitry_bell_fd(bell, &watched.fd);
    uint64_t tag;
    size_t count;
    EXPECT(poll(&watched, 1, 0) == 1 && limitry_bell_take(bell, &tag, 1, &count) == 0);
    EXPECT(count == 1 && tag == LIMITRY_PRIORITY_HIGH);
    limitry_query_take_permit(high, &permits[0]);
    EXPECT(permits[0].admitted && get_snapshot(shedder).in_flight == INITIAL_LIMIT);

    limitry_clock_advance(clock, SECOND);
    limitry_decision decision;
    limitry_permit refused;
    limitry_query_finish(low, &decision);
    EXPECT(decision.verdict == LIMITRY_VERDICT_DENY && decision.wait_ns == SECOND);
    limitry_query_take_permit(low, &refused);
    EXPECT(!refused.admitted && refused.refusal == LIMITRY_OUTCOME_REJECTED);
    limitry_query_free(low);
    limitry_query_free(high);

    for (size_t index = 0; index < INITIAL_LIMIT; index++) {
        limitry_leave(&permits[index], (uint32_t)index % 12, NULL);
    }
    const limitry_shedder_snapshot snapshot = get_snapshot(shedder);
    EXPECT(snapshot.in_flight == 0 && snapshot.admitted_count == 21 && snapshot.shed_count == 1);

    const limitry_permit_request invalid = {.priority = 3};
    EXPECT(limitry_shedder_acquire(shedder, &invalid, &refused) == LIMITRY_STATUS_BAD_ARGUMENT);
    EXPECT(limitry_shedder_acquire(NULL, NULL, &refused) == LIMITRY_STATUS_NULL);
    EXPECT(!refused.admitted);
    limitry_bell_free(bell);
    limitry_shedder_free(shedder);
    limitry_clock_free(clock);
}

static void test_a_client_that_backs_off(void) {
    const char rules[] = "limit.vendor.rules = 'token-bucket 9/s'\n"
                         "guard.vendor = { max_concurrent = 'auto', max_retries = 1 }";
    limitry_registry *registry;
    limitry_limit *limit;
    limitry_guard *guard;
    limitry_registry_new(rules, strlen(rules), NULL, &registry, NULL);
    limitry_registry_limit(registry, "vendor", &limit, NULL);
    limitry_registry_guard(registry, "vendor", &guard, NULL);
    limitry_guard_settings settings;
    limitry_guard_get_settings(guard, &settings);
    EXPECT(settings.auto_concurrency && settings.max_retries == 1);

    uint64_t pause_ns, delay_ns;
    limitry_parse_retry_after(429, "20", 2, NULL, 0, &pause_ns);
    EXPECT(pause_ns == 20 * SECOND);
    limitry_decision decision;
    limitry_limit_pause(limit, limitry_key_text("host"), pause_ns, &decision);
    EXPECT(decision.verdict == LIMITRY_VERDICT_ALLOW);
    limitry_check(limitry_limit_claim(limit, limitry_key_text("host"), 1), &decision);
    EXPECT(decision.reason == LIMITRY_REASON_LOCKED_OUT && decision.wait_ns > 10 * SECOND);

    limitry_guard_reserve_retry(guard, "host", 4, 1, pause_ns, UINT64_MAX, &delay_ns);
    EXPECT(delay_ns > pause_ns && delay_ns < pause_ns + SECOND);
    limitry_guard_reserve_retry(guard, "host", 4, 2, 0, UINT64_MAX, &delay_ns);
    EXPECT(delay_ns == 0);
    limitry_guard_free(guard);
    limitry_limit_free(limit);
    limitry_registry_free(registry);
}

int main(void) {
    test_the_queue_in_an_event_loop();
    test_a_client_that_backs_off();
    return report_results();
}
