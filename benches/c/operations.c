/* Repeats one public operation from C. benches/src/runner.rs defines the arguments. */

#define _POSIX_C_SOURCE 200809L

#include <arpa/inet.h>
#include <limitry.h>
#include <stdint.h>
#include <string.h>

#include "commands.h"

/* The Rust and Go programs define the same constants. */
enum { ESTIMATED_COST = 10, ACTUAL_COST = 4, BATCH_SIZE = 32, MAX_WAIT_NS = 1'000'000'000 };
static const char HOST[] = "api.example.com";
static const uint8_t PROXY_ADDRESS[] = {10, 0, 0, 1};

static limitry_limiter *limiter, *global_limiter;
static limitry_keyed *keyed;
static limitry_registry *registry;
static limitry_limit *limit;
static limitry_breaker *breaker;
static limitry_shedder *shedder;
static limitry_bulkhead *bulkhead;
static limitry_guard *guard, *open_guard;

/* RULE and RULES_TEXT, each with a copy in which the first rate of 1/min is doubled. */
static const char *rule_variants[2], *rules_text_variants[2];

/* For each request, its line of REQUESTS_FILE and its key. */
static limitry_key *lines, *keys;
static size_t request_count;

#define OPERATION(name)                                                                            \
    [[gnu::always_inline]] static inline bool name([[maybe_unused]] limitry_kind kind,             \
                                                   [[maybe_unused]] size_t index)

static inline limitry_claim create_claim(limitry_kind kind, size_t index, uint64_t cost) {
    switch (kind) {
    case LIMITRY_KIND_LIMITER:
        return limitry_limiter_claim(limiter, cost);
    case LIMITRY_KIND_KEYED:
        return limitry_keyed_claim(keyed, keys[index], cost);
    default:
        return limitry_limit_claim(limit, keys[index], cost);
    }
}

static inline limitry_decision get_decision(limitry_kind kind, size_t index, uint64_t cost) {
    limitry_decision decision;
    switch (kind) {
    case LIMITRY_KIND_LIMITER:
        limitry_limiter_check(limiter, cost, &decision);
        break;
    case LIMITRY_KIND_KEYED:
        limitry_keyed_check(keyed, keys[index], cost, &decision);
        break;
    default:
        limitry_limit_check(limit, keys[index], cost, &decision);
    }
    return decision;
}

static inline bool leave_with_success(limitry_permit *permit) {
    return permit->admitted && !limitry_leave(permit, LIMITRY_OUTCOME_SUCCESS, nullptr);
}

/* Each operation handles the request at `index`, on the target of that `kind`, and returns whether
 * its result was the expected one. LIMITRY_STATUS_OK is 0. */

OPERATION(allow) { return limitry_allow(create_claim(kind, index, 1)); }
OPERATION(check) { return get_decision(kind, index, 1).allowed; }
OPERATION(check_denied) { return get_decision(kind, index, 1).verdict == LIMITRY_VERDICT_DENY; }

OPERATION(peek) {
    limitry_decision decision;
    return !limitry_peek(create_claim(kind, index, 1), &decision) && decision.allowed;
}

OPERATION(admit) {
    limitry_decision decision;
    limitry_admit(create_claim(kind, index, 1), &decision);
    return decision.allowed && decision.has_limit;
}

OPERATION(wait_for_tokens) {
    limitry_decision decision;
    return !limitry_wait(create_claim(kind, index, 1), UINT64_MAX, &decision) && decision.allowed;
}

OPERATION(take_up_to) {
    limitry_decision decision;
    uint64_t granted;
    return !limitry_take_up_to(create_claim(kind, index, 2), &granted, &decision) && granted == 2;
}

OPERATION(charge) {
    limitry_decision decision;
    return !limitry_charge(create_claim(kind, index, 1), &decision) && decision.allowed;
}

OPERATION(check_and_refund) {
    return get_decision(kind, index, 2).allowed && !limitry_refund(create_claim(kind, index, 1));
}

OPERATION(check_and_reset) {
    return get_decision(kind, index, 1).allowed && !limitry_reset(create_claim(kind, index, 0));
}

OPERATION(reserve_and_cancel) {
    limitry_reservation reservation;
    limitry_reserve(create_claim(kind, index, ESTIMATED_COST), 0, &reservation);
    return reservation.decision.allowed && !limitry_cancel(&reservation);
}

OPERATION(reserve_and_settle) {
    limitry_reservation reservation;
    limitry_reserve(create_claim(kind, index, ESTIMATED_COST), 0, &reservation);
    return reservation.decision.allowed && !limitry_settle(&reservation, ACTUAL_COST);
}

OPERATION(enter_and_release) {
    limitry_permit permit;
    limitry_decision decision;
    return !limitry_enter(create_claim(kind, index, 1), &permit, &decision) &&
           leave_with_success(&permit);
}

OPERATION(check_all) {
    const limitry_claim claims[] = {limitry_limiter_claim(global_limiter, 1),
                                    create_claim(kind, index, 1)};
    limitry_decision decision;
    return !limitry_check_all(claims, 2, &decision) && decision.allowed;
}

OPERATION(start_and_poll) {
    const limitry_claim claim = create_claim(kind, index, 1);
    limitry_query *query = nullptr;
    limitry_decision decision;
    limitry_start(LIMITRY_OPERATION_CHECK, &claim, 0, &query, &decision);
    if (query) {
        uint64_t sleep_ns;
        limitry_query_poll(query, nullptr, 0, &sleep_ns, &decision);
        limitry_query_free(query);
    }
    return decision.allowed;
}

OPERATION(check_batch) {
    const limitry_key *batch = &keys[index % (request_count / BATCH_SIZE) * BATCH_SIZE];
    limitry_decision decisions[BATCH_SIZE];
    bool are_all_allowed =
        !limitry_check_batch(create_claim(kind, 0, 0), batch, nullptr, BATCH_SIZE, decisions);
    for (size_t offset = 0; offset < BATCH_SIZE; offset++) {
        are_all_allowed &= decisions[offset].allowed;
    }
    return are_all_allowed;
}

OPERATION(check_new_key) {
    static uint64_t key_count;
    const limitry_key key = limitry_key_integer(++key_count * 0x9e3779b97f4a7c15);
    return limitry_allow(limitry_keyed_claim(keyed, key, 1));
}

OPERATION(count_keys) {
    size_t key_count;
    return !limitry_keyed_key_count(keyed, &key_count) && key_count > 0;
}

OPERATION(set_rule) {
    const char *rule = rule_variants[(index + 1) % 2];
    return kind == LIMITRY_KIND_LIMITER ? !limitry_limiter_set_rule(limiter, rule, nullptr)
                                        : !limitry_keyed_set_rule(keyed, rule, nullptr);
}

OPERATION(check_and_reset_all) { return check(kind, index) && !limitry_keyed_reset_all(keyed); }

OPERATION(create_limiter) {
    limitry_limiter *created = nullptr;
    const limitry_status status = limitry_limiter_new(rule_variants[0], nullptr, &created, nullptr);
    limitry_limiter_free(created);
    return !status;
}

OPERATION(check_plan_by_name) {
    const limitry_limit *plan;
    limitry_decision decision;
    return !limitry_limit_plan(limit, "pro", sizeof "pro" - 1, &plan) &&
           !limitry_limit_check(plan, keys[index], 1, &decision) && decision.allowed;
}

OPERATION(enter_all) {
    const limitry_claim claim = create_claim(kind, index, 1);
    limitry_query *query = nullptr;
    limitry_decision decision;
    limitry_start_entering(&claim, 1, &query, &decision);
    if (query) {
        limitry_query_finish(query, &decision);
        limitry_query_free(query);
    }
    return decision.allowed;
}

OPERATION(find_client_address) {
    limitry_address client;
    return !limitry_limit_client_address(limit, PROXY_ADDRESS, sizeof PROXY_ADDRESS,
                                         lines[index].data, lines[index].len, &client) &&
           client.len == sizeof(struct in6_addr);
}

static inline bool call_host(const char *host, size_t host_length, size_t index) {
    const limitry_claim claim = create_claim(LIMITRY_KIND_LIMIT, index, 1);
    limitry_query *query = nullptr;
    limitry_permit permit;
    const bool has_succeeded =
        !limitry_start_outgoing(guard, host, host_length, &claim, MAX_WAIT_NS, &query) &&
        !limitry_outgoing_enter(query, &permit) && leave_with_success(&permit);
    limitry_query_free(query);
    return has_succeeded;
}

OPERATION(call_one_host) { return call_host(HOST, sizeof HOST - 1, index); }
OPERATION(call_each_host) { return call_host(lines[index].data, lines[index].len, index); }

OPERATION(find_limit) {
    limitry_limit *found = nullptr;
    const limitry_status status = limitry_registry_limit(registry, "api", &found, nullptr);
    limitry_limit_free(found);
    return !status;
}

OPERATION(format_metrics) {
    char *text = nullptr;
    const bool has_text = !limitry_registry_metrics(registry, &text) && *text;
    limitry_text_free(text);
    return has_text;
}

OPERATION(snapshot_metrics) {
    limitry_metrics *metrics = nullptr;
    const bool has_metrics = !limitry_registry_snapshot(registry, &metrics) && metrics->count > 0;
    limitry_metrics_free(metrics);
    return has_metrics;
}

OPERATION(query_admin) {
    uint16_t http_status = 0;
    char *json = nullptr;
    limitry_registry_admin(registry, "limit=api&key=alice", &http_status, &json);
    limitry_text_free(json);
    return http_status == 200;
}

OPERATION(reload_rules) {
    const char *text = rules_text_variants[(index + 1) % 2];
    return !limitry_registry_reload(registry, text, strlen(text), nullptr);
}

OPERATION(call_breaker) {
    limitry_permit permit;
    return !limitry_breaker_enter(breaker, &permit) && leave_with_success(&permit);
}

OPERATION(call_bulkhead) {
    limitry_permit permit;
    return !limitry_bulkhead_enter(bulkhead, &permit) && leave_with_success(&permit);
}

OPERATION(call_shedder) {
    limitry_permit permit;
    return !limitry_shedder_acquire(shedder, nullptr, &permit) && leave_with_success(&permit);
}

OPERATION(call_guard) {
    limitry_permit permit;
    return !limitry_guard_enter(guard, &permit) && leave_with_success(&permit);
}

OPERATION(call_fallback) {
    limitry_permit permit, fallback_permit;
    return !limitry_guard_enter(open_guard, &permit) && !permit.admitted &&
           !limitry_guard_enter_fallback(open_guard, permit.refusal, &fallback_permit) &&
           leave_with_success(&fallback_permit);
}

static uint32_t run_work(void *, const limitry_call *) { return LIMITRY_OUTCOME_SUCCESS; }

OPERATION(submit_and_collect) {
    limitry_pending *pending = nullptr;
    limitry_outcome outcome = LIMITRY_OUTCOME_NONE;
    limitry_guard_submit(guard, run_work, nullptr, nullptr, &pending);
    limitry_pending_collect(pending, &outcome);
    limitry_pending_free(pending);
    return outcome == LIMITRY_OUTCOME_SUCCESS;
}

OPERATION(snapshot_guard) {
    limitry_snapshot snapshot;
    return !limitry_guard_snapshot(guard, &snapshot) && snapshot.in_flight == 0;
}

/* Each OPERATION argument, and its function. */
/* clang-format off */
#define FOR_EACH_OPERATION(apply)                                                                  \
    apply("allow", allow)                                                                          \
    apply("check", check)                                                                          \
    apply("check-denied", check_denied)                                                            \
    apply("peek", peek)                                                                            \
    apply("admit", admit)                                                                          \
    apply("wait", wait_for_tokens)                                                                 \
    apply("take-up-to", take_up_to)                                                                \
    apply("charge", charge)                                                                        \
    apply("check-and-refund", check_and_refund)                                                    \
    apply("check-and-reset", check_and_reset)                                                      \
    apply("reserve-and-cancel", reserve_and_cancel)                                                \
    apply("reserve-and-settle", reserve_and_settle)                                                \
    apply("enter-and-release", enter_and_release)                                                  \
    apply("check-all", check_all)                                                                  \
    apply("start-and-poll", start_and_poll)                                                        \
    apply("check-batch", check_batch)                                                              \
    apply("check-new-key", check_new_key)                                                          \
    apply("key-count", count_keys)                                                                 \
    apply("set-rule", set_rule)                                                                    \
    apply("check-and-reset-all", check_and_reset_all)                                              \
    apply("create", create_limiter)                                                                \
    apply("plan-by-name", check_plan_by_name)                                                      \
    apply("enter-all", enter_all)                                                                  \
    apply("client-address", find_client_address)                                                   \
    apply("outgoing", call_one_host)                                                               \
    apply("outgoing-to-each-host", call_each_host)                                                 \
    apply("find-limit", find_limit)                                                                \
    apply("metrics-text", format_metrics)                                                          \
    apply("metrics-snapshot", snapshot_metrics)                                                    \
    apply("admin", query_admin)                                                                    \
    apply("reload", reload_rules)                                                                  \
    apply("breaker", call_breaker)                                                                 \
    apply("bulkhead", call_bulkhead)                                                               \
    apply("shedder", call_shedder)                                                                 \
    apply("guard", call_guard)                                                                     \
    apply("guard-fallback", call_fallback)                                                         \
    apply("guard-submit", submit_and_collect)                                                      \
    apply("guard-snapshot", snapshot_guard)
/* clang-format on */

/* Each operation has a loop for each kind, which is a constant there as in a user's code. */
#define DEFINE_LOOP(function, kind)                                                                \
    static size_t repeat_##function##_##kind(size_t first_call, size_t call_count) {               \
        size_t expected_result_count = 0;                                                          \
        size_t index = first_call % request_count;                                                 \
        for (size_t call = 0; call < call_count; call++) {                                         \
            expected_result_count += function(LIMITRY_KIND_##kind, index);                         \
            index = index + 1 == request_count ? 0 : index + 1;                                    \
        }                                                                                          \
        return expected_result_count;                                                              \
    }
#define DEFINE_LOOPS(name, function)                                                               \
    DEFINE_LOOP(function, LIMITER) DEFINE_LOOP(function, KEYED) DEFINE_LOOP(function, LIMIT)
FOR_EACH_OPERATION(DEFINE_LOOPS)

static loop_function *find_loop(const char *operation, const char *target) {
    static const char *const TARGETS[] = {"Limiter", "KeyedLimiter", "Limit"};
#define LIST_LOOPS(name, function)                                                                 \
    {name, {repeat_##function##_LIMITER, repeat_##function##_KEYED, repeat_##function##_LIMIT}},
    static const struct {
        const char *operation;
        loop_function *loops[3];
    } OPERATIONS[] = {FOR_EACH_OPERATION(LIST_LOOPS)};
    for (size_t row = 0; row < sizeof OPERATIONS / sizeof *OPERATIONS; row++) {
        for (size_t column = 0; column < sizeof TARGETS / sizeof *TARGETS; column++) {
            if (!strcmp(operation, OPERATIONS[row].operation) && !strcmp(target, TARGETS[column])) {
                return OPERATIONS[row].loops[column];
            }
        }
    }
    exit_with_error("unknown OPERATION or TARGET", operation);
}

static void *allocate_array(size_t count, size_t element_size) {
    void *array = calloc(count, element_size);
    if (!array) {
        exit_with_error("cannot allocate an array", "out of memory");
    }
    return array;
}

static void read_requests(const char *path, bool are_addresses) {
    size_t file_size;
    char *line = read_requests_file(path, &file_size);
    for (size_t offset = 0; offset < file_size; offset++) {
        request_count += line[offset] == '\n';
    }
    keys = lines = allocate_array(request_count, sizeof *lines);
    for (size_t index = 0; index < request_count; index++) {
        char *end = strchr(line, '\n');
        *end = '\0';
        lines[index] = limitry_key_text(line);
        line = end + 1;
    }
    if (!are_addresses) {
        return;
    }
    keys = allocate_array(request_count, sizeof *keys);
    struct in6_addr *addresses = allocate_array(request_count, sizeof *addresses);
    for (size_t index = 0; index < request_count; index++) {
        if (inet_pton(AF_INET6, lines[index].data, &addresses[index]) != 1) {
            exit_with_error("a request is not an IPv6 address", lines[index].data);
        }
        keys[index] = limitry_key_address(&addresses[index], sizeof *addresses);
    }
}

static void create_variants(const char *text, const char *variants[2]) {
    char *copy = strcpy(allocate_array(strlen(text) + 1, 1), text);
    char *rate = strstr(copy, "1/min");
    if (rate) {
        *rate = '2';
    }
    variants[0] = text;
    variants[1] = copy;
}

static void create_handles(const char *rule, const char *rules_text) {
    limitry_error error = {};
    limitry_guard_settings open_settings;
    limitry_guard_default_settings(&open_settings);
    open_settings.breaker.force_open = true;
    if (limitry_limiter_new(rule, nullptr, &limiter, &error) ||
        limitry_limiter_new(rule, nullptr, &global_limiter, &error) ||
        limitry_keyed_new(rule, nullptr, &keyed, &error) ||
        limitry_registry_new(rules_text, strlen(rules_text), nullptr, &registry, &error) ||
        limitry_registry_limit(registry, "api", &limit, &error) ||
        limitry_breaker_new(nullptr, nullptr, nullptr, &breaker, &error) ||
        limitry_bulkhead_new(10, &bulkhead) || limitry_shedder_new(nullptr, &shedder) ||
        limitry_guard_new(nullptr, nullptr, nullptr, &guard, &error) ||
        limitry_guard_new(&open_settings, nullptr, nullptr, &open_guard, &error)) {
        exit_with_error("cannot create a handle", error.message);
    }
}

int main(int argc, char **argv) {
    if (argc != 7) {
        exit_with_error("usage", "OPERATION TARGET RULE RULES_TEXT KEY_KIND REQUESTS_FILE");
    }
    const char *operation = argv[1], *target = argv[2], *rule = argv[3], *rules_text = argv[4];
    create_handles(rule, rules_text);
    create_variants(rule, rule_variants);
    create_variants(rules_text, rules_text_variants);
    read_requests(argv[6], strcmp(argv[5], "ipv6") == 0);

    find_loop("check", target)(0, request_count);
    /* This gives the guard's snapshot a latency to report. */
    find_loop("guard", target)(0, 1);
    serve_commands(find_loop(operation, target));
    return EXIT_SUCCESS;
}
