/* The leaf functions, as a binding calls them. With an argument, the test does not require that
 * they complete, since the fast path needs the CPU's counter and Valgrind emulates that. */

#define _POSIX_C_SOURCE 200809L

#include <limitry_internal.h>

#include <pthread.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "expect.h"

/* Programs that were built for release 0.1.0 depend on these layouts. */
static_assert(sizeof(limitry_decision) == 56);
static_assert(sizeof(limitry_reservation) == 56 + 256);
static_assert(sizeof(limitry_permit) == 8 + 88);
static_assert(offsetof(limitry_shortcuts, are_proven) == 24 * sizeof(void *));
static_assert(offsetof(limitry_shortcuts, succeed) == 28 * sizeof(void *));

#define BUCKET "token-bucket 0/s burst 1000000000"
enum : uint64_t { BURST = 1'000'000'000 };
enum { ROUND_COUNT = 1000, THREAD_COUNT = 4 };

static const limitry_leaves *leaves;
static bool requires_completion;
static int calls_per_thread;

/* A test's limit, of any kind that has leaf functions. */
typedef enum { SINGLE, KEYED, NAMED, HOST } backend;
static char host_path[] = "/tmp/limitry-leaves-XXXXXX";

static limitry_claim create_limit(backend backend_kind, const char *rules) {
    const limitry_key key = limitry_key_text("alice");
    if (backend_kind == SINGLE) {
        limitry_limiter *limiter;
        EXPECT(!limitry_limiter_new(rules, nullptr, &limiter, nullptr));
        return limitry_limiter_claim(limiter, 1);
    }
    if (backend_kind == KEYED) {
        limitry_keyed *keyed;
        EXPECT(!limitry_keyed_new(rules, nullptr, &keyed, nullptr));
        return limitry_keyed_claim(keyed, key, 1);
    }
    static int limit_count;
    char name[32];
    snprintf(name, sizeof name, "limit%d", limit_count++);
    const limitry_limit_settings settings = {
        .host_path = backend_kind == HOST ? host_path : nullptr, .max_keys = 1000};
    limitry_limit *limit;
    EXPECT(!limitry_limit_new(name, rules, &settings, &limit, nullptr));
    return limitry_limit_claim(limit, key, 1);
}

static void free_limit(limitry_claim claim) {
    if (claim.kind == LIMITRY_KIND_LIMITER) {
        limitry_limiter_free((limitry_limiter *)claim.handle);
    } else if (claim.kind == LIMITRY_KIND_KEYED) {
        limitry_keyed_free((limitry_keyed *)claim.handle);
    } else {
        limitry_limit_free((limitry_limit *)claim.handle);
    }
}

static uint64_t get_usage(limitry_claim claim) {
    limitry_decision decision;
    claim.tokens = 0;
    EXPECT(!limitry_peek(claim, &decision));
    return BURST - decision.remaining;
}

/* Returns whether `attempt` completed, and rolls it back if it was interrupted. */
static bool finish_attempt(limitry_attempt attempt, const limitry_claim *claim,
                           const limitry_decision *decision) {
    if (attempt == LIMITRY_ATTEMPT_INTERRUPTED && limitry_roll_back(claim, decision)) {
        abort();
    }
    return attempt == LIMITRY_ATTEMPT_COMPLETED;
}

/* A leaf misses a shard's first key, and periodically for the clock's or the table's
 * maintenance. */
static void expect_mostly_completed(int completed_count, const char *call, backend backend_kind,
                                    const char *rules) {
    const bool is_enough = !requires_completion || completed_count > ROUND_COUNT / 2;
    if (!is_enough) {
        printf("%s, backend %d, \"%s\": %d completed\n", call, backend_kind, rules,
               completed_count);
    }
    EXPECT(is_enough);
}

static void test_checks(backend backend_kind, const char *rules) {
    const limitry_claim claim = create_limit(backend_kind, rules);
    const limitry_run_leaf check = leaves->run[claim.kind][LIMITRY_OPERATION_CHECK];
    int completed_count = 0, mismatch_count = 0;
    for (uint64_t round = 1; round <= ROUND_COUNT; round++) {
        limitry_decision decision;
        const limitry_run_result result = check(claim.handle, claim.key.data, claim.key.len,
                                                claim.key.kind, claim.tokens, &decision);
        if (result.attempt == LIMITRY_ATTEMPT_ADMITTED) {
            decision = (limitry_decision){.allowed = true, .remaining = result.remaining};
            completed_count++;
        } else {
            EXPECT(!finish_attempt(result.attempt, &claim, &decision));
            limitry_check(claim, &decision);
        }
        mismatch_count += !decision.allowed || decision.remaining != BURST - round;
    }
    EXPECT(mismatch_count == 0);
    expect_mostly_completed(completed_count, "check", backend_kind, rules);
    free_limit(claim);
}

static void test_reservations(backend backend_kind, const char *rules) {
    limitry_claim claim = create_limit(backend_kind, rules);
    const uint64_t actual = 4;
    claim.tokens = 10;
    int reserved_count = 0, settled_count = 0, mismatch_count = 0;
    for (int round = 0; round < ROUND_COUNT; round++) {
        limitry_reservation reservation;
        const limitry_attempt attempt = leaves->reserve[claim.kind](&claim, &reservation);
        if (finish_attempt(attempt, &claim, &reservation.decision)) {
            reserved_count++;
        } else {
            limitry_reserve(claim, 0, &reservation);
        }
        mismatch_count +=
            !reservation.decision.allowed || limitry_reservation_owns_memory(&reservation);
        if (leaves->settle[claim.kind](&reservation, &actual)) {
            settled_count++;
        } else {
            limitry_settle(&reservation, actual);
        }
        /* The reservation has ended, so cancelling it refunds no tokens. */
        limitry_cancel(&reservation);
    }
    EXPECT(mismatch_count == 0 && get_usage(claim) == ROUND_COUNT * actual);
    expect_mostly_completed(reserved_count, "reserve", backend_kind, rules);
    expect_mostly_completed(settled_count, "settle", backend_kind, rules);
    free_limit(claim);
}

/* Enters as a binding does, and returns whether the leaf completed. */
static bool enter_limit(const limitry_claim *claim, limitry_entry *entry) {
    if (finish_attempt(leaves->enter[claim->kind](claim, entry), claim, &entry->decision)) {
        return true;
    }
    limitry_enter(*claim, &entry->permit, &entry->decision);
    return false;
}

static void release_permit(limitry_permit *permit) {
    if (!leaves->succeed(permit)) {
        limitry_leave(permit, LIMITRY_OUTCOME_SUCCESS, nullptr);
    }
}

static void test_permits(backend backend_kind) {
    const char *rules = BUCKET "; in-flight 1";
    const limitry_claim claim = create_limit(backend_kind, rules);
    int completed_count = 0, mismatch_count = 0;
    for (int round = 0; round < ROUND_COUNT; round++) {
        limitry_entry first, second;
        completed_count += enter_limit(&claim, &first);
        enter_limit(&claim, &second);
        mismatch_count += !first.permit.admitted || first.decision.limit != BURST;
        mismatch_count +=
            second.permit.admitted || second.decision.reason != LIMITRY_REASON_IN_FLIGHT;
        /* The headers of the denial describe the in-flight rule. */
        mismatch_count += second.decision.limit != 1 || second.decision.remaining != 0;
        release_permit(&second.permit);
        mismatch_count += limitry_allow(claim);
        release_permit(&first.permit);
        release_permit(&first.permit);
    }
    EXPECT(mismatch_count == 0 && get_usage(claim) == ROUND_COUNT);
    /* A permit in a host file is a lease, which takes the general path. */
    if (backend_kind != HOST) {
        expect_mostly_completed(completed_count, "enter", backend_kind, rules);
    }
    free_limit(claim);
}

static void test_enter_at_once(backend backend_kind) {
    const limitry_claim claim = create_limit(backend_kind, BUCKET);
    limitry_reservation reservation;
    for (uint64_t actual = 0; actual <= 1; actual++) {
        EXPECT(limitry_enter_at_once(&claim, &reservation));
        EXPECT(reservation.decision.allowed && reservation.decision.limit == BURST);
        EXPECT(!limitry_settle(&reservation, actual) && get_usage(claim) == actual);
    }
    free_limit(claim);
}

static void test_reserved_entries(backend backend_kind, const char *rules) {
    limitry_claim claim = create_limit(backend_kind, rules);
    int completed_count = 0, mismatch_count = 0;
    for (int round = 0; round < ROUND_COUNT; round++) {
        limitry_reserved_entry entry;
        limitry_decision *decision = &entry.reservation.decision;
        if (!finish_attempt(leaves->enter_reserved(&claim, &entry), &claim, decision)) {
            // The ordinary call also prepares the fast path.
            limitry_enter(claim, &entry.permit, decision);
            limitry_leave(&entry.permit, LIMITRY_OUTCOME_SUCCESS, NULL);
            if (round % 2 == 1) {
                limitry_refund(claim);
            }
            continue;
        }
        completed_count++;
        mismatch_count += !decision->allowed || decision->limit != BURST || !entry.permit.admitted;
        if (strstr(rules, "in-flight")) {
            limitry_decision peek;
            limitry_peek(claim, &peek);
            mismatch_count += peek.reason != LIMITRY_REASON_IN_FLIGHT;
        }
        limitry_settle(&entry.reservation, round % 2 == 0);
        limitry_leave(&entry.permit, LIMITRY_OUTCOME_SUCCESS, NULL);
    }
    EXPECT(mismatch_count == 0 && get_usage(claim) == ROUND_COUNT / 2);
    expect_mostly_completed(completed_count, "enter_reserved", backend_kind, rules);
    free_limit(claim);
}

typedef struct {
    pthread_t thread;
    limitry_claim claim;
    bool uses_leaves;
    uint64_t admitted_count;
} worker;

static void *enter_repeatedly(void *argument) {
    worker *self = argument;
    for (int call = 0; call < calls_per_thread; call++) {
        limitry_entry entry;
        if (self->uses_leaves) {
            enter_limit(&self->claim, &entry);
        } else {
            limitry_enter(self->claim, &entry.permit, &entry.decision);
        }
        self->admitted_count += entry.permit.admitted;
        release_permit(&entry.permit);
    }
    return nullptr;
}

/* A call that loses the race for the one permit has charged the bucket already. */
static void test_interrupted_calls_consume_nothing(backend backend_kind) {
    const limitry_claim claim = create_limit(backend_kind, BUCKET "; in-flight 1");
    worker workers[THREAD_COUNT];
    for (int index = 0; index < THREAD_COUNT; index++) {
        workers[index] = (worker){.claim = claim, .uses_leaves = index % 2 == 0};
        EXPECT(!pthread_create(&workers[index].thread, nullptr, enter_repeatedly, &workers[index]));
    }
    uint64_t admitted_count = 0;
    for (int index = 0; index < THREAD_COUNT; index++) {
        EXPECT(!pthread_join(workers[index].thread, nullptr));
        admitted_count += workers[index].admitted_count;
    }
    EXPECT(admitted_count > 0 && get_usage(claim) == admitted_count);
    EXPECT(limitry_allow(claim));
    free_limit(claim);
}

static void test_invalid_arguments(void) {
    limitry_claim claim = create_limit(KEYED, BUCKET);
    limitry_decision decision;
    EXPECT(!limitry_check(claim, &decision));
    EXPECT(limitry_roll_back(&claim, &decision) == LIMITRY_STATUS_BAD_ARGUMENT);
    EXPECT(limitry_roll_back(&claim, &(limitry_decision){}) == LIMITRY_STATUS_BAD_ARGUMENT);
    EXPECT(limitry_roll_back(nullptr, &decision) == LIMITRY_STATUS_NULL);
    EXPECT(limitry_roll_back(&claim, nullptr) == LIMITRY_STATUS_NULL);
    EXPECT(!limitry_reservation_owns_memory(nullptr) && !limitry_limit_is_plan_cacheable(nullptr));

    limitry_reservation reservation;
    limitry_query *query;
    EXPECT(limitry_start_reserve(claim, 0, nullptr, &reservation) == LIMITRY_STATUS_NULL);
    EXPECT(!reservation.decision.allowed && get_usage(claim) == 1);
    EXPECT(!limitry_start_reserve(claim, 0, &query, &reservation) && !query);
    /* The function for another kind of limit does not modify the reservation. */
    EXPECT(!leaves->settle[LIMITRY_KIND_LIMIT](&reservation, &(uint64_t){0}));
    EXPECT(reservation.decision.allowed && get_usage(claim) == 2);
    EXPECT(!limitry_cancel(&reservation) && get_usage(claim) == 1);

    claim.key.kind = 99;
    EXPECT(leaves->reserve[claim.kind](&claim, &reservation) == LIMITRY_ATTEMPT_MISSED);
    EXPECT(limitry_reserve(claim, 0, &reservation) == LIMITRY_STATUS_BAD_ARGUMENT);
    free_limit(claim);
}

/* False from a function of release 0.1.0 means that nothing was consumed. */
static void test_fast_paths_of_first_release(void) {
    const limitry_shortcuts *shortcuts = limitry_get_shortcuts();
    const char *rules = BUCKET "; " BUCKET;
    const limitry_claim claim = create_limit(NAMED, rules);
    limitry_decision decision;
    EXPECT(!shortcuts->are_proven && !limitry_check(claim, &decision));
    uint64_t completed_count = 0;
    for (int round = 0; round < ROUND_COUNT; round++) {
        if (shortcuts->run[claim.kind][LIMITRY_OPERATION_CHECK](&claim, &decision)) {
            completed_count++;
        } else {
            limitry_peek(claim, &decision);
        }
    }
    limitry_reservation reservation;
    EXPECT(!shortcuts->enter_limit(&claim, &reservation));
    EXPECT(get_usage(claim) == 1 + completed_count);
    expect_mostly_completed((int)completed_count, "shortcut", NAMED, rules);
    free_limit(claim);
}

/* A thread has no fast path until it has measured the rate of the CPU's counter. */
static void calibrate_clock(void) {
    const limitry_claim claim = create_limit(SINGLE, BUCKET);
    for (int round = 0; round < 100; round++) {
        limitry_allow(claim);
        nanosleep(&(struct timespec){.tv_nsec = 1'000'000}, nullptr);
    }
    free_limit(claim);
}

int main(int argc, char **) {
    leaves = &limitry_get_shortcuts()->leaves;
    requires_completion = argc == 1 && leaves->are_proven;
    calls_per_thread = argc == 1 ? 300'000 : 2000;
    close(mkstemp(host_path));
    calibrate_clock();
    const char *const plans[] = {
        BUCKET,
        BUCKET "; lockout 1min",
        BUCKET "; " BUCKET,
        BUCKET "; fixed-window 2000000000/3650days; " BUCKET "; lockout 1min",
    };
#ifdef __linux__
    const backend last_backend = HOST;
#else
    const backend last_backend = NAMED;
#endif
    for (backend backend_kind = SINGLE; backend_kind <= last_backend; backend_kind++) {
        for (size_t index = 0; index < sizeof plans / sizeof *plans; index++) {
            test_checks(backend_kind, plans[index]);
            test_reservations(backend_kind, plans[index]);
        }
        test_permits(backend_kind);
        if (backend_kind >= NAMED) {
            test_reserved_entries(backend_kind, BUCKET "; " BUCKET);
            test_enter_at_once(backend_kind);
        }
        if (backend_kind == NAMED) {
            test_reserved_entries(backend_kind, BUCKET "; in-flight 1");
        }
        test_interrupted_calls_consume_nothing(backend_kind);
    }
    test_invalid_arguments();
    test_fast_paths_of_first_release();
    unlink(host_path);
    return report_results();
}
