/* Guards, breakers and bulkheads, through the C interface. */

#define _POSIX_C_SOURCE 200809L

#include <limitry.h>

#include <semaphore.h>
#include <stdlib.h>

#include "expect.h"

#define SECOND UINT64_C(1000000000)
#define OK LIMITRY_STATUS_OK

typedef struct {
    int call_count, state_change_count, release_count;
} event_counts;

static void count_event(void *context, const limitry_event *event) {
    event_counts *counts = context;
    if (event->outcome == LIMITRY_OUTCOME_NONE) {
        counts->state_change_count++;
    } else {
        counts->call_count++;
    }
}

static void count_release(void *context) { ((event_counts *)context)->release_count++; }

/* Runs a guarded call that ends with `work_outcome`, as a service would. Returns 1 for the
 * work's result, 0 for the fallback's, or -1 for neither. */
static int run_guarded_call(const limitry_guard *guard, limitry_outcome work_outcome) {
    limitry_permit permit;
    limitry_guard_enter(guard, &permit);
    limitry_outcome outcome = permit.refusal;
    if (permit.admitted) {
        limitry_leave(&permit, work_outcome, &outcome);
    }
    if (outcome == LIMITRY_OUTCOME_SUCCESS) {
        return 1;
    }
    limitry_guard_enter_fallback(guard, outcome, &permit);
    int result = permit.admitted ? 0 : -1;
    limitry_leave(&permit, LIMITRY_OUTCOME_SUCCESS, NULL);
    return result;
}

static void test_guarded_call_on_caller_thread(const limitry_clock *clock) {
    limitry_guard_settings settings;
    EXPECT(limitry_guard_default_settings(&settings) == OK && settings.timeout_ns == SECOND);
    settings.breaker.min_calls = 3;
    event_counts counts = {0};
    limitry_listener listener = {count_event, count_release, &counts};
    limitry_guard *guard;
    EXPECT(limitry_guard_new(&settings, clock, &listener, &guard, NULL) == OK);
    EXPECT(run_guarded_call(guard, LIMITRY_OUTCOME_SUCCESS) == 1 &&
           run_guarded_call(guard, LIMITRY_OUTCOME_BAD_REQUEST) == -1);
    EXPECT(run_guarded_call(guard, 99) == 0);

    limitry_permit late_permit;
    limitry_outcome counted;
    uint64_t time_left_ns;
    limitry_snapshot snapshot;
    EXPECT(limitry_guard_enter(guard, &late_permit) == OK &&
           limitry_permit_time_left(&late_permit, &time_left_ns) == OK && time_left_ns == SECOND);
    limitry_clock_advance(clock, SECOND);
    EXPECT(limitry_give_up(&late_permit, LIMITRY_OUTCOME_TIMEOUT, &counted) == OK &&
           counted == LIMITRY_OUTCOME_TIMEOUT);
    EXPECT(limitry_guard_snapshot(guard, &snapshot) == OK && snapshot.in_flight == 1);
    for (int i = 0; i < 2; i++) {
        EXPECT(limitry_leave(&late_permit, LIMITRY_OUTCOME_SUCCESS, &counted) == OK &&
               counted == LIMITRY_OUTCOME_NONE);
    }
    EXPECT(run_guarded_call(guard, LIMITRY_OUTCOME_SUCCESS) == 0 &&
           limitry_guard_snapshot(guard, &snapshot) == OK);
    EXPECT(snapshot.state == LIMITRY_BREAKER_STATE_OPEN && snapshot.in_flight == 0 &&
           snapshot.max_ns > SECOND * 9 / 10);
    EXPECT(snapshot.counts[LIMITRY_OUTCOME_SHORT_CIRCUITED] == 1 &&
           snapshot.counts[LIMITRY_OUTCOME_FALLBACK_SUCCESS] == 2);

    limitry_error error;
    settings.breaker.force_closed = true;
    EXPECT(limitry_guard_set_settings(guard, &settings, NULL) == OK &&
           run_guarded_call(guard, LIMITRY_OUTCOME_SUCCESS) == 1);
    settings.max_concurrent = 0;
    EXPECT(limitry_guard_set_settings(guard, &settings, &error) == LIMITRY_STATUS_BAD_ARGUMENT &&
           strstr(error.message, "max_concurrent"));
    limitry_guard_free(guard);
    EXPECT(counts.call_count == 8 && counts.state_change_count == 2 && counts.release_count == 1);
    EXPECT(limitry_guard_new(&settings, NULL, &listener, &guard, NULL) != OK && !guard &&
           counts.release_count == 2);
    EXPECT(run_guarded_call(NULL, LIMITRY_OUTCOME_SUCCESS) == -1 &&
           limitry_leave(NULL, 1, NULL) == LIMITRY_STATUS_NULL);
}

static sem_t started, may_finish, released;

static uint32_t block_until_signalled(void *result, const limitry_call *call) {
    limitry_call_time_left(call, result);
    sem_post(&started);
    sem_wait(&may_finish);
    return LIMITRY_OUTCOME_SUCCESS;
}

static void free_context(void *result) {
    free(result);
    sem_post(&released);
}

static void test_submitted_work_outlives_its_timeout(const limitry_clock *clock) {
    limitry_guard *guard;
    EXPECT(limitry_guard_new(NULL, clock, NULL, &guard, NULL) == OK);
    limitry_pending *pending;
    limitry_outcome outcome;
    uint64_t *result = malloc(sizeof *result);
    EXPECT(limitry_guard_submit(guard, block_until_signalled, free_context, result, &pending) ==
           OK);
    sem_wait(&started);
    sem_post(&may_finish);
    EXPECT(limitry_pending_collect(pending, &outcome) == OK && outcome == LIMITRY_OUTCOME_SUCCESS &&
           *result == SECOND);
    limitry_pending_free(pending);
    sem_wait(&released);

    EXPECT(limitry_guard_submit(guard, block_until_signalled, free_context, malloc(sizeof *result),
                                &pending) == OK);
    sem_wait(&started);
    limitry_clock_advance(clock, SECOND);
    limitry_guard_free(guard);
    EXPECT(limitry_pending_collect(pending, &outcome) == OK && outcome == LIMITRY_OUTCOME_TIMEOUT);
    limitry_pending_free(pending);
    EXPECT(sem_trywait(&released) != 0);
    sem_post(&may_finish);
    sem_wait(&released);
    EXPECT(limitry_guard_submit(NULL, block_until_signalled, free_context, NULL, &pending) ==
               LIMITRY_STATUS_NULL &&
           sem_trywait(&released) == 0);
}

static void test_standalone_breaker_and_bulkhead(void) {
    limitry_breaker *breaker;
    limitry_permit permit, second;
    EXPECT(limitry_breaker_new(NULL, NULL, NULL, &breaker, NULL) == OK);
    int failure_count = 0;
    while (limitry_breaker_enter(breaker, &permit) == OK && permit.admitted) {
        limitry_leave(&permit, LIMITRY_OUTCOME_FAILURE, NULL);
        limitry_leave(&permit, LIMITRY_OUTCOME_FAILURE, NULL);
        failure_count++;
    }
    limitry_breaker_state state;
    EXPECT(failure_count == 20 && permit.refusal == LIMITRY_OUTCOME_SHORT_CIRCUITED);
    EXPECT(limitry_breaker_get_state(breaker, &state) == OK && state == LIMITRY_BREAKER_STATE_OPEN);
    limitry_breaker_free(breaker);

    limitry_bulkhead *bulkhead;
    uint32_t count;
    EXPECT(limitry_bulkhead_new(1, &bulkhead) == OK &&
           limitry_bulkhead_enter(bulkhead, &permit) == OK && permit.admitted);
    EXPECT(limitry_bulkhead_enter(bulkhead, &second) == OK &&
           second.refusal == LIMITRY_OUTCOME_REJECTED);
    limitry_leave(&second, LIMITRY_OUTCOME_SUCCESS, NULL);
    EXPECT(limitry_bulkhead_in_flight(bulkhead, &count) == OK && count == 1);
    limitry_leave(&permit, LIMITRY_OUTCOME_SUCCESS, NULL);
    EXPECT(limitry_bulkhead_in_flight(bulkhead, &count) == OK && count == 0);
    limitry_bulkhead_free(bulkhead);
}

static void test_caller_deadline_counts_only_if_call_hung(const limitry_clock *clock) {
    limitry_guard *guard;
    limitry_breaker *breaker;
    EXPECT(limitry_guard_new(NULL, clock, NULL, &guard, NULL) == OK);
    EXPECT(limitry_breaker_new(NULL, clock, NULL, &breaker, NULL) == OK);
    for (int has_hung = 0; has_hung < 2; has_hung++) {
        limitry_permit permits[2];
        limitry_guard_enter(guard, &permits[0]);
        limitry_breaker_enter(breaker, &permits[1]);
        limitry_clock_advance(clock, has_hung ? SECOND / 2 : SECOND / 1000);
        for (int i = 0; i < 2; i++) {
            limitry_outcome counted;
            EXPECT(limitry_leave(&permits[i], LIMITRY_OUTCOME_CALLER_DEADLINE, &counted) == OK &&
                   counted == (has_hung ? LIMITRY_OUTCOME_TIMEOUT : LIMITRY_OUTCOME_CANCELLED));
        }
    }
    limitry_breaker_free(breaker);
    limitry_guard_free(guard);
}

/* Polls a query, and returns the time until its next poll. */
static uint64_t poll_query(limitry_query *query, const limitry_bell *bell, uint64_t tag) {
    uint64_t sleep_ns;
    limitry_decision decision;
    EXPECT(limitry_query_poll(query, bell, tag, &sleep_ns, &decision) == OK);
    return sleep_ns;
}

/* Returns the bell's next tag, or 0 if it has none. */
static uint64_t take_tag(const limitry_bell *bell) {
    uint64_t tag = 0;
    size_t count;
    limitry_bell_take(bell, &tag, 1, &count);
    return tag;
}

static void test_release_notifies_first_waiter(void) {
    limitry_limit *limit;
    limitry_bell *bell;
    EXPECT(limitry_limit_new("v", "in-flight 1", NULL, &limit, NULL) == OK);
    limitry_bell_new(&bell, NULL);
    const limitry_claim claim = limitry_limit_claim(limit, limitry_key_bytes("k", 1), 1);
    /* The later rounds take the permit on the fast path. */
    for (int round = 0; round < 3; round++) {
        limitry_permit permit;
        limitry_decision decision;
        limitry_query *queries[2];
        EXPECT(limitry_enter(claim, &permit, &decision) == OK && permit.admitted);
        for (uint64_t index = 0; index < 2; index++) {
            limitry_start(LIMITRY_OPERATION_WAIT_TO_ENTER, &claim, UINT64_MAX, &queries[index],
                          &decision);
            EXPECT(poll_query(queries[index], NULL, 0) <= SECOND / 100);
            EXPECT(poll_query(queries[index], bell, index + 1) > SECOND);
        }
        limitry_leave(&permit, LIMITRY_OUTCOME_SUCCESS, NULL);
        EXPECT(take_tag(bell) == 1 && take_tag(bell) == 0);
        EXPECT(poll_query(queries[1], bell, 2) > 0 && poll_query(queries[0], bell, 1) == 0);
        limitry_query_free(queries[0]);
        EXPECT(take_tag(bell) == 2 && poll_query(queries[1], bell, 2) == 0);
        limitry_query_free(queries[1]);
    }
    limitry_bell_free(bell);
    limitry_limit_free(limit);
}

static void test_outgoing_call_waits_for_bulkhead_of_its_host(void) {
    limitry_guard_settings settings;
    limitry_guard_default_settings(&settings);
    settings.max_concurrent = settings.breaker.min_calls = 1;
    settings.breaker.open_time_ns = settings.timeout_ns = 3600 * SECOND;
    limitry_guard *guard;
    limitry_bell *bell;
    limitry_guard_new(&settings, NULL, NULL, &guard, NULL);
    limitry_bell_new(&bell, NULL);
    limitry_query *queries[4];
    for (uint64_t index = 0; index < 4; index++) {
        EXPECT(limitry_start_outgoing(guard, index < 3 ? "a" : "b", 1, NULL, UINT64_MAX,
                                      &queries[index]) == OK);
        EXPECT((poll_query(queries[index], bell, index) == 0) == (index == 0 || index == 3));
    }
    limitry_guard_free(guard);

    limitry_permit permit;
    EXPECT(limitry_outgoing_enter(queries[0], &permit) == OK && permit.admitted);
    limitry_leave(&permit, LIMITRY_OUTCOME_SUCCESS, NULL);
    EXPECT(take_tag(bell) == 1 && take_tag(bell) == 0);
    EXPECT(limitry_outgoing_enter(queries[1], &permit) == OK && permit.admitted);
    limitry_leave(&permit, LIMITRY_OUTCOME_FAILURE, NULL);
    EXPECT(take_tag(bell) == 2 && poll_query(queries[2], bell, 2) == 0);
    limitry_outgoing_enter(queries[2], &permit);
    EXPECT(permit.refusal == LIMITRY_OUTCOME_SHORT_CIRCUITED);
    EXPECT(limitry_outgoing_enter(queries[3], &permit) == OK && permit.admitted);
    limitry_leave(&permit, LIMITRY_OUTCOME_SUCCESS, NULL);
    EXPECT(limitry_outgoing_enter(NULL, &permit) == LIMITRY_STATUS_NULL && !permit.admitted);
    for (int index = 0; index < 4; index++) {
        limitry_query_free(queries[index]);
    }
    limitry_bell_free(bell);
}

static void test_burst_does_not_open_breaker(const limitry_clock *clock) {
    limitry_guard *guard;
    limitry_guard_new(NULL, clock, NULL, &guard, NULL);
    limitry_permit permits[30];
    for (int index = 0; index < 30; index++) {
        limitry_guard_enter(guard, &permits[index]);
    }
    for (int index = 0; index < 30; index++) {
        limitry_leave(&permits[index], LIMITRY_OUTCOME_SUCCESS, NULL);
    }
    limitry_snapshot snapshot;
    limitry_guard_snapshot(guard, &snapshot);
    EXPECT(snapshot.state == LIMITRY_BREAKER_STATE_CLOSED &&
           snapshot.counts[LIMITRY_OUTCOME_REJECTED] == 20);
    limitry_guard_free(guard);
}

int main(void) {
    sem_init(&started, 0, 0);
    sem_init(&may_finish, 0, 0);
    sem_init(&released, 0, 0);
    limitry_clock *clock;
    limitry_clock_new(&clock);
    test_guarded_call_on_caller_thread(clock);
    test_submitted_work_outlives_its_timeout(clock);
    test_standalone_breaker_and_bulkhead();
    test_caller_deadline_counts_only_if_call_hung(clock);
    test_burst_does_not_open_breaker(clock);
    test_release_notifies_first_waiter();
    test_outgoing_call_waits_for_bulkhead_of_its_host();
    limitry_clock_free(clock);
    return report_results();
}
