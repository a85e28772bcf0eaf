/* Runs one operation of benches/recipes.rs on a named limit, on one thread.
 *
 * Usage: recipes OPERATION RULES_FILE LIMIT_NAME KEY_COUNT REQUESTS_FILE
 *
 * benches/src/contender.rs defines the protocol on stdin and stdout. The ADMITTED field of a
 * response is the number of calls that had the expected verdict. */

#define _POSIX_C_SOURCE 200809L

#include <limitry.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "commands.h"

/* benches/recipes.rs defines the same costs and plan names. */
enum { ESTIMATED_COST = 10, ACTUAL_COST = 4 };
static const struct plan_name {
    const char *text;
    size_t length;
} PLAN_NAMES[] = {{"free", sizeof "free" - 1}, {"pro", sizeof "pro" - 1}};

static limitry_limit *limit;

/* The contents of REQUESTS_FILE: request_count lines, each a key of key_length bytes. */
static char *request_lines;
static size_t request_count, key_length;

/* For each request, an index into PLAN_NAMES. It changes after every KEY_COUNT requests. */
static uint8_t *plan_indexes;

/* For custom rules: each customer's record, and each request's index into them. */
static struct customer {
    const char *key, *rule;
    size_t rule_length;
    limitry_limit *limit;
} *customers;
static uint32_t *customer_indexes;

static limitry_key get_key(size_t index) {
    return limitry_key_bytes(request_lines + index * (key_length + 1), key_length);
}

/* Each operation handles the request at `index`, and returns whether its verdict was the expected
 * one. A call that fails reports a refusal, with a verdict other than LIMITRY_VERDICT_DENY. */

static inline bool check_allowed(size_t index) {
    limitry_decision decision;
    limitry_limit_check(limit, get_key(index), 1, &decision);
    return decision.allowed;
}

static inline bool check_denied(size_t index) {
    limitry_decision decision;
    limitry_limit_check(limit, get_key(index), 1, &decision);
    return decision.verdict == LIMITRY_VERDICT_DENY;
}

static inline bool enter_and_release(size_t index) {
    limitry_permit permit;
    limitry_decision decision;
    limitry_enter(limitry_limit_claim(limit, get_key(index), 1), &permit, &decision);
    const limitry_status status = limitry_leave(&permit, LIMITRY_OUTCOME_SUCCESS, nullptr);
    return decision.allowed && status == LIMITRY_STATUS_OK;
}

static inline bool reserve_and_settle(size_t index) {
    limitry_reservation reservation;
    limitry_reserve(limitry_limit_claim(limit, get_key(index), ESTIMATED_COST), 0, &reservation);
    const bool is_allowed = reservation.decision.allowed;
    const limitry_status status = limitry_settle(&reservation, ACTUAL_COST);
    return is_allowed && status == LIMITRY_STATUS_OK;
}

static inline bool alternate_plans(size_t index) {
    const struct plan_name *name = &PLAN_NAMES[plan_indexes[index]];
    const limitry_limit *plan;
    if (limitry_limit_plan(limit, name->text, name->length, &plan) != LIMITRY_STATUS_OK) {
        return false;
    }
    limitry_decision decision;
    limitry_limit_check(plan, get_key(index), 1, &decision);
    return decision.allowed;
}

static inline bool check_under(const limitry_limit *handle, const struct customer *customer) {
    limitry_decision decision;
    limitry_limit_check(handle, limitry_key_bytes(customer->key, key_length), 1, &decision);
    return decision.allowed;
}

static inline bool check_customer(size_t index) {
    return check_under(limit, &customers[customer_indexes[index]]);
}

static inline bool check_kept_rules(size_t index) {
    const struct customer *customer = &customers[customer_indexes[index]];
    return check_under(customer->limit, customer);
}

static inline bool check_with_rules(size_t index) {
    const struct customer *customer = &customers[customer_indexes[index]];
    limitry_limit *custom;
    limitry_limit_with_rules(limit, customer->rule, customer->rule_length, &custom, nullptr);
    const bool is_allowed = check_under(custom, customer);
    limitry_limit_free(custom);
    return is_allowed;
}

/* Each operation has its own loop, so that the compiler inlines it as in a user's code. */
#define DEFINE_LOOP(operation)                                                                     \
    static size_t repeat_##operation(size_t first_call, size_t call_count) {                       \
        size_t expected_verdict_count = 0;                                                         \
        size_t index = first_call % request_count;                                                 \
        for (size_t call = 0; call < call_count; call++) {                                         \
            expected_verdict_count += operation(index);                                            \
            index = index + 1 == request_count ? 0 : index + 1;                                    \
        }                                                                                          \
        return expected_verdict_count;                                                             \
    }

DEFINE_LOOP(check_allowed)
DEFINE_LOOP(check_denied)
DEFINE_LOOP(enter_and_release)
DEFINE_LOOP(reserve_and_settle)
DEFINE_LOOP(alternate_plans)
DEFINE_LOOP(check_customer)
DEFINE_LOOP(check_kept_rules)
DEFINE_LOOP(check_with_rules)

static loop_function *find_loop(const char *operation) {
    static const struct {
        const char *operation;
        loop_function *loop;
    } loops[] = {
        {"check", repeat_check_allowed},
        {"check-denied", repeat_check_denied},
        {"enter-and-release", repeat_enter_and_release},
        {"reserve-and-settle", repeat_reserve_and_settle},
        {"alternate-plans", repeat_alternate_plans},
        {"check-customer", repeat_check_customer},
        {"check-kept-rules", repeat_check_kept_rules},
        {"check-with-rules", repeat_check_with_rules},
    };
    for (size_t index = 0; index < sizeof loops / sizeof *loops; index++) {
        if (strcmp(operation, loops[index].operation) == 0) {
            return loops[index].loop;
        }
    }
    exit_with_error("unknown OPERATION", operation);
}

static void read_requests(const char *path) {
    size_t file_size;
    request_lines = read_requests_file(path, &file_size);
    key_length = strcspn(request_lines, "\n");
    request_count = file_size / (key_length + 1);
}

static void assign_plans(size_t key_count) {
    plan_indexes = malloc(request_count);
    if (!plan_indexes) {
        exit_with_error("cannot allocate plan_indexes", "out of memory");
    }
    for (size_t index = 0; index < request_count; index++) {
        plan_indexes[index] = index / key_count % 2;
    }
}

/* Reads the customers file that `Fixture` in benches/recipes.rs describes. Its memory lasts until
 * the program exits. */
static void read_customers(const char *rules_path, size_t customer_count, bool keeps_handles) {
    char path[4096];
    size_t file_size;
    snprintf(path, sizeof path, "%s.customers", rules_path);
    char *line = read_requests_file(path, &file_size);
    customers = calloc(customer_count, sizeof *customers);
    customer_indexes = calloc(request_count, sizeof *customer_indexes);
    if (!customers || !customer_indexes) {
        exit_with_error("cannot allocate the customers", "out of memory");
    }
    for (struct customer *customer = customers; customer < customers + customer_count; customer++) {
        customer->key = line;
        line += key_length + 1;
        customer->rule = line;
        customer->rule_length = strcspn(line, "\n");
        if (keeps_handles) {
            limitry_limit_with_rules(limit, line, customer->rule_length, &customer->limit, nullptr);
        }
        line += customer->rule_length + 1;
    }
    for (size_t index = 0; index < request_count; index++) {
        customer_indexes[index] = (uint32_t)strtoul(line, &line, 10);
    }
}

int main(int argc, char **argv) {
    if (argc != 6) {
        exit_with_error("usage", "OPERATION RULES_FILE LIMIT_NAME KEY_COUNT REQUESTS_FILE");
    }
    loop_function *loop = find_loop(argv[1]);
    limitry_registry *registry;
    limitry_error error;
    if (limitry_registry_watch(argv[2], &registry, &error) != LIMITRY_STATUS_OK) {
        exit_with_error("cannot load RULES_FILE", error.message);
    }
    if (limitry_registry_limit(registry, argv[3], &limit, &error) != LIMITRY_STATUS_OK) {
        exit_with_error("cannot find LIMIT_NAME", error.message);
    }
    const size_t key_count = strtoull(argv[4], nullptr, 10);
    if (key_count == 0) {
        exit_with_error("KEY_COUNT is not a positive integer", argv[4]);
    }
    read_requests(argv[5]);
    assign_plans(key_count);
    if (loop == repeat_check_customer || loop == repeat_check_kept_rules ||
        loop == repeat_check_with_rules) {
        read_customers(argv[2], key_count, loop == repeat_check_kept_rules);
    }

    /* The warm-up inserts every key, and consumes the tokens for check_denied. */
    loop(0, 2 * request_count);
    serve_commands(loop);

    free(plan_indexes);
    free(request_lines);
    limitry_limit_free(limit);
    limitry_registry_free(registry);
    return EXIT_SUCCESS;
}
