/* Plans, settlements and lock-outs of named limits, on a manual clock. */

#include <limitry_internal.h>

#include "expect.h"

#define SECOND UINT64_C(1'000'000'000)

typedef struct {
    limitry_clock *clock;
    limitry_registry *registry;
    limitry_limit *limit;
} fixture;

/* `rules` has a limit called "api". */
static fixture create_fixture(const char *rules) {
    fixture created;
    EXPECT(!limitry_clock_new(&created.clock));
    EXPECT(!limitry_registry_new(rules, strlen(rules), created.clock, &created.registry, nullptr));
    EXPECT(!limitry_registry_limit(created.registry, "api", &created.limit, nullptr));
    return created;
}

static void free_fixture(fixture test) {
    limitry_limit_free(test.limit);
    limitry_registry_free(test.registry);
    limitry_clock_free(test.clock);
}

static const limitry_limit *get_plan(fixture test, const char *name) {
    const limitry_limit *plan;
    limitry_limit_plan(test.limit, name, strlen(name), &plan);
    return plan;
}

static limitry_claim create_claim(const limitry_limit *limit, uint64_t tokens) {
    return limitry_limit_claim(limit, limitry_key_text("alice"), tokens);
}

static uint64_t get_remaining(const limitry_limit *limit) {
    limitry_decision decision;
    EXPECT(!limitry_peek(create_claim(limit, 0), &decision));
    return decision.remaining;
}

static void test_a_peek_under_another_plan_refills_nothing(void) {
    const fixture test = create_fixture("limit.api.rules = 'token-bucket 10/day'\n"
                                        "limit.api.plans.pro = 'token-bucket 100/min'");
    int admitted_count = 0;
    for (int minute = 0; minute < 10; minute++) {
        EXPECT(get_remaining(get_plan(test, "pro")) == 100);
        for (int call = 0; call < 20; call++) {
            admitted_count += limitry_allow(create_claim(test.limit, 1));
        }
        limitry_clock_advance(test.clock, 60 * SECOND);
    }
    EXPECT(admitted_count == 10);
    free_fixture(test);
}

static void test_a_settlement_survives_a_reload_but_not_a_reset(void) {
    const fixture test = create_fixture("limit.api.rules = 'token-bucket 10000/day'");
    limitry_reservation reservation;
    EXPECT(!limitry_reserve(create_claim(test.limit, 8000), 0, &reservation));
    const char *raised = "limit.api.rules = 'token-bucket 20000/day'";
    EXPECT(!limitry_registry_reload(test.registry, raised, strlen(raised), nullptr));
    EXPECT(!limitry_settle(&reservation, 1000) && get_remaining(test.limit) == 19000);

    EXPECT(!limitry_reserve(create_claim(test.limit, 8000), 0, &reservation));
    EXPECT(!limitry_reset(create_claim(test.limit, 0)));
    EXPECT(limitry_allow(create_claim(test.limit, 20000)));
    EXPECT(!limitry_cancel(&reservation) && get_remaining(test.limit) == 0);
    free_fixture(test);
}

static void test_an_in_flight_denial_starts_no_lockout(void) {
    const fixture test = create_fixture("limit.api.rules = ['token-bucket 10/day', 'in-flight 1']\n"
                                        "limit.api.lockout = '15min'");
    limitry_permit first, second;
    limitry_decision decision;
    EXPECT(!limitry_enter(create_claim(test.limit, 1), &first, &decision) && first.admitted);
    EXPECT(!limitry_enter(create_claim(test.limit, 1), &second, &decision) && !second.admitted);
    EXPECT(decision.reason == LIMITRY_REASON_IN_FLIGHT);
    EXPECT(decision.has_limit && decision.limit == 1 && decision.remaining == 0);
    EXPECT(get_remaining(test.limit) == 9);
    EXPECT(!limitry_leave(&first, LIMITRY_OUTCOME_SUCCESS, nullptr));
    EXPECT(limitry_allow(create_claim(test.limit, 1)));
    free_fixture(test);
}

static void test_a_cost_above_the_burst_has_no_retry_after(void) {
    const fixture test = create_fixture("limit.api.rules = 'token-bucket 10/day'");
    limitry_decision decision;
    EXPECT(!limitry_admit(create_claim(test.limit, 11), &decision));
    EXPECT(decision.verdict == LIMITRY_VERDICT_NEVER && decision.retry_after_s == 0);
    EXPECT(decision.has_limit && decision.remaining == 10);
    free_fixture(test);
}

static void test_only_the_first_unknown_plans_are_cacheable(void) {
    const fixture test = create_fixture("limit.api.rules = 'token-bucket 10/day'\n"
                                        "limit.api.plans.pro = 'token-bucket 20/day'");
    int cacheable_count = 0;
    for (int index = 0; index < 300; index++) {
        char name[32];
        snprintf(name, sizeof name, "unknown-%d", index);
        cacheable_count += limitry_limit_is_plan_cacheable(get_plan(test, name));
    }
    EXPECT(cacheable_count == 256 && limitry_limit_is_plan_cacheable(get_plan(test, "pro")));
    free_fixture(test);
}

int main(void) {
    test_a_peek_under_another_plan_refills_nothing();
    test_a_settlement_survives_a_reload_but_not_a_reset();
    test_an_in_flight_denial_starts_no_lockout();
    test_a_cost_above_the_burst_has_no_retry_after();
    test_only_the_first_unknown_plans_are_cacheable();
    return report_results();
}
