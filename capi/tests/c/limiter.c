/* The C interface, for local limiters. */

#define _GNU_SOURCE

#include <limitry.h>

#include <pthread.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "expect.h"

#define MS UINT64_C(1000000)
#define OK LIMITRY_STATUS_OK

static time_t wall_clock_step_seconds;

/* Overrides libc's clock_gettime, so that a test can step the wall clock. */
int clock_gettime(clockid_t clock, struct timespec *time) {
    int result = (int)syscall(SYS_clock_gettime, clock, time);
    time->tv_sec += clock == CLOCK_REALTIME ? wall_clock_step_seconds : 0;
    return result;
}

static bool decision_equals(limitry_decision actual, limitry_verdict verdict, uint64_t remaining,
                            uint64_t wait_ns) {
    bool allowed = verdict == LIMITRY_VERDICT_ALLOW || verdict == LIMITRY_VERDICT_DELAY;
    return actual.verdict == verdict && actual.allowed == allowed &&
           actual.remaining == remaining && actual.wait_ns == wait_ns;
}

static limitry_keyed *create_keyed(const char *rule, const limitry_clock *clock,
                                   uint64_t max_keys) {
    limitry_keyed *keyed;
    EXPECT(limitry_keyed_new(rule, &(limitry_options){.clock = clock, .max_keys = max_keys}, &keyed,
                             NULL) == OK);
    return keyed;
}

static limitry_decision check_key(const limitry_keyed *keyed, limitry_key key, uint64_t cost) {
    limitry_decision decision;
    EXPECT(limitry_keyed_check(keyed, key, cost, &decision) == OK);
    return decision;
}

static void test_every_verdict_has_ok_status(void) {
    limitry_clock *clock;
    EXPECT(limitry_clock_new(&clock) == OK);
    limitry_keyed *keyed = create_keyed("leaky-bucket 10/s queue 2", clock, 1);
    limitry_key alice = limitry_key_text("alice");
    EXPECT(decision_equals(check_key(keyed, alice, 3), LIMITRY_VERDICT_NEVER, 2, 0));
    EXPECT(decision_equals(check_key(keyed, alice, 1), LIMITRY_VERDICT_ALLOW, 1, 0));
    EXPECT(decision_equals(check_key(keyed, alice, 1), LIMITRY_VERDICT_DELAY, 0, 100 * MS));
    EXPECT(limitry_clock_set(clock, 10 * MS) == OK && limitry_clock_advance(clock, 20 * MS) == OK);
    uint64_t now;
    EXPECT(limitry_clock_now(clock, &now) == OK && now == 30 * MS);
    limitry_clock_free(clock);
    EXPECT(decision_equals(check_key(keyed, alice, 1), LIMITRY_VERDICT_DENY, 0, 70 * MS));
    EXPECT(
        decision_equals(check_key(keyed, limitry_key_text("bob"), 2), LIMITRY_VERDICT_ALLOW, 0, 0));
    EXPECT(decision_equals(check_key(keyed, limitry_key_text("bob"), 1), LIMITRY_VERDICT_FULL, 0,
                           100 * MS));
    size_t count, bytes;
    EXPECT(limitry_keyed_key_count(keyed, &count) == OK && count == 1);
    EXPECT(limitry_keyed_memory_bytes(keyed, &bytes) == OK && bytes > 0 && bytes < 16384);
    limitry_keyed_free(keyed);
}

static void test_key_equality(void) {
    limitry_keyed *keyed = create_keyed("token-bucket 0/s burst 1", NULL, 0);
    const uint8_t mapped[16] = {[10] = 0xff, 0xff, 0, 0, 0, 1};
    const limitry_key equal_keys[][2] = {
        {limitry_key_bytes(NULL, 0), limitry_key_text("")},
        {limitry_key_bytes("a\0b", 3), limitry_key_bytes("a\0bc", 3)},
        {limitry_key_bytes("a", 1), limitry_key_text("a\0b")},
        {limitry_key_integer(1), limitry_key_integer(1)},
        {limitry_key_address(mapped + 12, 4), limitry_key_address(mapped, 16)},
        {limitry_key_bytes(mapped, 16), limitry_key_bytes(mapped, 16)},
    };
    for (size_t i = 0; i < sizeof equal_keys / sizeof *equal_keys; i++) {
        EXPECT(check_key(keyed, equal_keys[i][0], 1).allowed &&
               !check_key(keyed, equal_keys[i][1], 1).allowed);
    }
    limitry_keyed_free(keyed);
}

static bool check_fails_with(const limitry_keyed *keyed, limitry_key key, limitry_status status) {
    limitry_decision decision = {.allowed = true, .remaining = 9, .verdict = LIMITRY_VERDICT_ALLOW};
    return limitry_keyed_check(keyed, key, 1, &decision) == status &&
           decision_equals(decision, LIMITRY_VERDICT_INVALID, 0, 0);
}

static void test_error_produces_denial(void) {
    limitry_keyed *keyed = create_keyed("token-bucket 0/s burst 1", NULL, 0);
    EXPECT(check_fails_with(NULL, limitry_key_text("a"), LIMITRY_STATUS_NULL));
    EXPECT(check_fails_with(keyed, limitry_key_bytes(NULL, 4), LIMITRY_STATUS_NULL));
    EXPECT(check_fails_with(keyed, limitry_key_text(NULL), LIMITRY_STATUS_NULL));
    EXPECT(
        check_fails_with(keyed, limitry_key_bytes("a", (size_t)-1), LIMITRY_STATUS_BAD_ARGUMENT));
    EXPECT(check_fails_with(keyed, limitry_key_address("abcde", 5), LIMITRY_STATUS_BAD_ARGUMENT));
    EXPECT(check_fails_with(keyed, (limitry_key){"a", 1, 77}, LIMITRY_STATUS_BAD_ARGUMENT));
    EXPECT(limitry_keyed_check(keyed, limitry_key_text("a"), 1, NULL) == LIMITRY_STATUS_NULL);
    EXPECT(check_key(keyed, limitry_key_text("a"), 1).allowed);
    limitry_decision decision;
    EXPECT(limitry_limiter_check(NULL, 1, &decision) == LIMITRY_STATUS_NULL && !decision.allowed);
    EXPECT(limitry_clock_set(NULL, 1) == LIMITRY_STATUS_NULL &&
           limitry_clock_new(NULL) == LIMITRY_STATUS_NULL);
    EXPECT(strstr(limitry_status_text(LIMITRY_STATUS_NULL), "NULL") && *limitry_status_text(999));
    limitry_keyed_free(keyed);
    limitry_keyed_free(NULL);
    limitry_limiter_free(NULL);
    limitry_clock_free(NULL);
}

static bool constructor_fails_with(const char *rule, limitry_options options, limitry_status status,
                                   const char *expected_text) {
    limitry_error error;
    limitry_limiter *limiter = (limitry_limiter *)&error;
    return limitry_limiter_new(rule, &options, &limiter, &error) == status && !limiter &&
           strstr(error.message, expected_text);
}

static void test_invalid_rule_has_error_message(void) {
    limitry_options defaults = {0};
    EXPECT(constructor_fails_with("token-bucket 5/fortnight", defaults, LIMITRY_STATUS_BAD_RULE,
                                  "fortnight"));
    EXPECT(
        constructor_fails_with("token-bucket \xff/s", defaults, LIMITRY_STATUS_BAD_RULE, "count"));
    EXPECT(constructor_fails_with(NULL, defaults, LIMITRY_STATUS_NULL, "rule"));
    EXPECT(constructor_fails_with("token-bucket 5/s", (limitry_options){.reserved = {1}},
                                  LIMITRY_STATUS_BAD_ARGUMENT, "limitry_options.reserved"));
    EXPECT(limitry_limiter_new("token-bucket 5/s", NULL, NULL, NULL) == LIMITRY_STATUS_NULL);
}

static void *count_admissions(void *limiter) {
    uintptr_t admitted = 0;
    for (int call = 0; call < 2000; call++) {
        limitry_decision decision;
        limitry_limiter_check(limiter, 1, &decision);
        admitted += decision.allowed;
    }
    return (void *)admitted;
}

static void test_threads_admit_exactly_the_limit(void) {
    limitry_limiter *limiter;
    limitry_error error = {"stale"};
    EXPECT(limitry_limiter_new("token-bucket 0/s burst 5000", NULL, &limiter, &error) == OK &&
           !*error.message);
    pthread_t threads[4];
    uintptr_t total = 0;
    for (int i = 0; i < 4; i++) {
        pthread_create(&threads[i], NULL, count_admissions, limiter);
    }
    for (int i = 0; i < 4; i++) {
        void *admitted;
        pthread_join(threads[i], &admitted);
        total += (uintptr_t)admitted;
    }
    EXPECT(total == 5000);
    limitry_limiter_free(limiter);
}

static void test_wall_clock_step_has_no_effect(void) {
    limitry_keyed *slow = create_keyed("sliding-window 1/10min", NULL, 0);
    limitry_keyed *fast = create_keyed("sliding-window 1/10ms", NULL, 0);
    for (time_t step = -3600; step <= 3600; step += 7200) {
        limitry_key key = limitry_key_integer((uint64_t)step);
        EXPECT(check_key(slow, key, 1).allowed && check_key(fast, key, 1).allowed);
        wall_clock_step_seconds += step;
        usleep(21000);
        EXPECT(!check_key(slow, key, 1).allowed && check_key(fast, key, 1).allowed);
    }
    limitry_keyed_free(slow);
    limitry_keyed_free(fast);
}

static void test_charge_refund_reset_and_set_rule(void) {
    limitry_keyed *keyed = create_keyed("token-bucket 0/s burst 5", NULL, 0);
    limitry_claim claim = limitry_keyed_claim(keyed, limitry_key_text("a"), 3);
    limitry_decision decision;
    uint64_t granted;
    EXPECT(limitry_charge(claim, &decision) == OK &&
           decision_equals(decision, LIMITRY_VERDICT_ALLOW, 2, 0));
    EXPECT(limitry_peek(claim, &decision) == OK &&
           decision_equals(decision, LIMITRY_VERDICT_NEVER, 2, 0));
    EXPECT(limitry_take_up_to(claim, NULL, &decision) == LIMITRY_STATUS_NULL && !decision.allowed);
    EXPECT(limitry_take_up_to(claim, &granted, &decision) == OK && granted == 2);
    EXPECT(limitry_refund(claim) == OK && check_key(keyed, claim.key, 1).remaining == 2);
    limitry_error error;
    EXPECT(limitry_keyed_set_rule(keyed, "token-bucket 0/s burst 9", &error) == OK);
    EXPECT(limitry_keyed_set_rule(keyed, "fixed-window 1/s", &error) == LIMITRY_STATUS_BAD_RULE &&
           strstr(error.message, "cannot replace"));
    EXPECT(check_key(keyed, claim.key, 0).remaining == 6);
    EXPECT(limitry_reset(claim) == OK && check_key(keyed, claim.key, 0).remaining == 9);
    EXPECT(limitry_refund(limitry_keyed_claim(NULL, claim.key, 1)) == LIMITRY_STATUS_NULL);
    limitry_keyed_free(keyed);
}

static void test_wait_reserve_and_cancel(void) {
    limitry_limiter *slow, *fast;
    EXPECT(limitry_limiter_new("leaky-bucket 1/h", NULL, &slow, NULL) == OK);
    EXPECT(limitry_limiter_new("sliding-window 1/2ms", NULL, &fast, NULL) == OK);
    limitry_decision decision;
    for (int i = 0; i < 3; i++) {
        EXPECT(limitry_wait(limitry_limiter_claim(fast, 1), UINT64_MAX, &decision) == OK &&
               decision.allowed);
        EXPECT(limitry_wait(limitry_limiter_claim(slow, 1), MS, &decision) == OK &&
               decision.allowed == (i == 0));
    }
    limitry_reservation reservation, failed_reservation;
    uint64_t sleep_ns;
    for (int i = 0; i < 2; i++) {
        EXPECT(limitry_reserve(limitry_limiter_claim(slow, 1), 3600000 * MS, &reservation) == OK &&
               reservation.decision.verdict == LIMITRY_VERDICT_DELAY);
        EXPECT(limitry_poll(&reservation, &sleep_ns) == OK && sleep_ns > 3000000 * MS);
        EXPECT(limitry_cancel(&reservation) == OK && limitry_cancel(&reservation) == OK &&
               !reservation.decision.allowed);
    }
    EXPECT(limitry_reserve(limitry_limiter_claim(NULL, 1), 0, &failed_reservation) ==
               LIMITRY_STATUS_NULL &&
           !failed_reservation.decision.allowed);
    EXPECT(limitry_poll(&failed_reservation, &sleep_ns) == LIMITRY_STATUS_NULL && sleep_ns == 0 &&
           !failed_reservation.decision.allowed);
    limitry_limiter_free(slow);
    limitry_limiter_free(fast);
}

static void test_queries_on_local_limits(void) {
    limitry_keyed *keyed = create_keyed("token-bucket 1/h", NULL, 0);
    limitry_claim claim = limitry_keyed_claim(keyed, limitry_key_text("a"), 1);
    limitry_query *query;
    limitry_decision decision;
    uint64_t sleep_ns;
    EXPECT(limitry_start_all(&claim, 1, &query, &decision) == OK && !query && decision.allowed);
    EXPECT(limitry_start(LIMITRY_OPERATION_WAIT, &claim, UINT64_MAX, &query, &decision) == OK &&
           query && !decision.allowed);
    EXPECT(limitry_query_poll(query, NULL, 0, &sleep_ns, &decision) == OK &&
           sleep_ns > 3000000 * MS);
    EXPECT(limitry_peek(claim, &decision) == OK && decision.wait_ns > 3600000 * MS);
    limitry_query_free(query);
    EXPECT(limitry_peek(claim, &decision) == OK && decision.wait_ns <= 3600000 * MS);
    limitry_keyed_free(keyed);
}

static void test_plans_permits_and_lockouts(void) {
    const limitry_plan plans[] = {{"pro", "gcra 9/day; in-flight 2; lockout 1h"}};
    const limitry_limit_settings settings = {.plans = plans, .plan_count = 1};
    limitry_limit *api;
    const limitry_limit *pro;
    EXPECT(limitry_limit_new("api", "gcra 1/day", &settings, &api, NULL) == OK);
    const limitry_key key = limitry_key_text("a");
    EXPECT(limitry_allow(limitry_limit_claim(api, key, 1)) &&
           !limitry_allow(limitry_limit_claim(api, key, 1)) &&
           !limitry_allow(limitry_limit_claim(NULL, key, 1)));
    EXPECT(limitry_limit_plan(api, "pro", 3, &pro) == OK);
    const limitry_claim claim = limitry_limit_claim(pro, key, 1);
    limitry_permit permit, refused;
    limitry_query *query;
    limitry_decision decision;
    EXPECT(limitry_enter(claim, &permit, &decision) == OK && decision.remaining == 7);
    EXPECT(limitry_start(LIMITRY_OPERATION_ENTER, &claim, 0, &query, &decision) == OK && query);
    EXPECT(limitry_enter(claim, &refused, &decision) == OK && !refused.admitted &&
           decision.reason == LIMITRY_REASON_IN_FLIGHT && decision.refusing_rule == 1);
    limitry_query_free(query);
    /* Only a denial by a rate rule starts a lock-out. */
    EXPECT(limitry_peek(claim, &decision) == OK && decision.allowed);
    EXPECT(limitry_check(limitry_limit_claim(pro, key, 9), &decision) == OK && !decision.allowed &&
           decision.reason != LIMITRY_REASON_IN_FLIGHT);
    EXPECT(limitry_check(claim, &decision) == OK && decision.reason == LIMITRY_REASON_LOCKED_OUT);
    for (int i = 0; i < 2; i++) {
        EXPECT(limitry_leave(&permit, LIMITRY_OUTCOME_SUCCESS, NULL) == OK);
    }
    EXPECT(limitry_reset(claim) == OK && limitry_allow(claim));
    limitry_limit_free(api);
}

static void test_check_all_and_check_batch(void) {
    limitry_keyed *keyed = create_keyed("token-bucket 0/s burst 3", NULL, 0);
    limitry_key keys[] = {limitry_key_text("a"), limitry_key_integer(1), limitry_key_text("a"),
                          limitry_key_bytes(NULL, 1)};
    limitry_decision decisions[4] = {{.allowed = true}};
    EXPECT(limitry_keyed_check_batch(keyed, keys, NULL, 4, decisions) == LIMITRY_STATUS_NULL &&
           !decisions[0].allowed);
    EXPECT(limitry_keyed_check_batch(keyed, keys, NULL, 3, decisions) == OK &&
           decisions[2].remaining == 1);
    EXPECT(limitry_keyed_check_batch(keyed, keys, (uint64_t[]){2, 1}, 2, decisions) == OK &&
           !decisions[0].allowed && decisions[1].allowed);
    EXPECT(limitry_keyed_check_batch(keyed, NULL, NULL, 0, NULL) == OK);
    EXPECT(limitry_keyed_check_batch(keyed, keys, NULL, 1, NULL) == LIMITRY_STATUS_NULL);
    limitry_claim claims[] = {limitry_keyed_claim(keyed, keys[0], 1),
                              limitry_keyed_claim(keyed, keys[1], 2)};
    EXPECT(limitry_check_all(claims, 2, decisions) == OK && !decisions->allowed &&
           decisions->refused_by == 1);
    EXPECT(limitry_check_all(claims, 1, decisions) == OK &&
           decision_equals(*decisions, LIMITRY_VERDICT_ALLOW, 0, 0));
    EXPECT(limitry_check_all(claims, LIMITRY_MAX_CLAIMS + 1, decisions) ==
           LIMITRY_STATUS_BAD_ARGUMENT);
    limitry_keyed_free(keyed);
}

static void test_interface_id_and_struct_sizes(void) {
    EXPECT(limitry_interface_id() == LIMITRY_INTERFACE_ID);
    /* Programs that are already compiled depend on these sizes. */
    EXPECT(sizeof(limitry_decision) == 56 && sizeof(limitry_options) == 64 &&
           sizeof(limitry_key) == 24);
    EXPECT(sizeof(limitry_claim) == 48 && sizeof(limitry_reservation) == 312 &&
           sizeof(limitry_error) == 256);
}

int main(void) {
    test_charge_refund_reset_and_set_rule();
    test_wait_reserve_and_cancel();
    test_plans_permits_and_lockouts();
    test_queries_on_local_limits();
    test_check_all_and_check_batch();
    test_interface_id_and_struct_sizes();
    test_every_verdict_has_ok_status();
    test_key_equality();
    test_error_produces_denial();
    test_invalid_rule_has_error_message();
    test_threads_admit_exactly_the_limit();
    test_wall_clock_step_has_no_effect();
    return report_results();
}
