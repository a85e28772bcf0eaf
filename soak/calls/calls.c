/* Decodes the fuzzer's input as a sequence of C calls, with any arguments that the header allows
 * or promises to reject. No call may crash, leak, catch a panic, or admit along with an error. */

#include <limitry.h>
#include <stdio.h>
#include <stdlib.h>

enum { SLOT_COUNT = 4 };

static const char *const RULES[] = {
    "token-bucket 3/s",
    "token-bucket 1000000000000/s burst 1000000000000000",
    "token-bucket 0/s burst 2",
    "token-bucket 1/3660day burst 1000000000000000",
    "leaky-bucket 7/s queue 3",
    "leaky-bucket 1/3660day queue 9",
    "leaky-bucket 1000/ns",
    "fixed-window 3/s offset -23:59",
    "fixed-window 1000000000000000/3660day",
    "fixed-window 0/ms",
    "sliding-window 3/s slices 1",
    "sliding-window 1000000000/ms slices 120",
    "sliding-window 2/3660day slices 7",
    "fixed-window 2/month zone Europe/Paris",
    "fixed-window 3/month anchor 2024-02-29 debt expires",
    "fixed-window 1000000000000000/3660day anchor 2099-12-31 zone Pacific/Apia debt expires",
    "in-flight 2 hold 1s",
    "gcra 0.5/s; in-flight 1; lockout 1min",
    "bucket",
    "",
    NULL,
};
static const char *const RULES_FILES[] = {
    "limit.a.rules = 'leaky-bucket 1/s queue 3'",
    "limit.a = { rules = 'gcra 2/s', lockout = '1s', plans.pro = 'in-flight 1' }",
    "limit.a = { rules = ['leaky-bucket 2/s', 'sliding-window 5/min'], max_keys = 2, overrides.1 = "
    "'gcra 0/s burst 1' }",
    "limit.a = { rules = 'fixed-window 2/s', mode = 'shadow', blocked = ['::/0'] "
    "}\nguard.a.force_open = true",
    "limit.a.mode = 'block'\nguard.a = { min_calls = 1, open_time = '1ms', probes = 2 }",
    "http.trusted_proxies = ['0.0.0.0/0', 'unix']",
    "[",
};

static const uint8_t *input, *input_end;
static limitry_clock *clock;
static limitry_bell *bell;
static limitry_limiter *limiter;
static limitry_keyed *keyed;
static limitry_registry *registry;
static limitry_limit *limit;
static limitry_guard *guard;
static limitry_reservation reservations[SLOT_COUNT];
static limitry_query *queries[SLOT_COUNT];
static limitry_permit permits[SLOT_COUNT];
static limitry_decision decision;

static uint8_t read_byte(void) { return input < input_end ? *input++ : 0; }

/* Decodes an integer that is usually small, and otherwise near a power of two or of any
 * magnitude. */
static uint64_t read_integer(void) {
    const uint8_t kind = read_byte();
    if (kind < 128) {
        return kind % 8;
    }
    return kind < 192 ? (2ULL << kind % 64) - read_byte() % 3 : (uint64_t)read_byte() << kind % 57;
}

static const char *read_rule(void) { return RULES[read_byte() % (sizeof RULES / sizeof *RULES)]; }
static const char *read_rules_file(void) {
    return RULES_FILES[read_byte() % (sizeof RULES_FILES / sizeof *RULES_FILES)];
}

static limitry_key read_key(void) {
    static const char BYTES[2100] = "1";
    static const uint64_t LENGTHS[] = {0, 1, 4, 16, 113, sizeof BYTES, UINT64_MAX, 1};
    const uint8_t selector = read_byte();
    limitry_key result = {selector % 8 == 7 ? NULL : BYTES, LENGTHS[selector % 8],
                          selector / 8 % 4};
    return result;
}

static limitry_claim read_claim(void) {
    const uint8_t selector = read_byte() % 16;
    limitry_claim result = selector < 7
                               ? limitry_limiter_claim(limiter, 0)
                               : limitry_keyed_claim(selector < 15 ? keyed : NULL, read_key(), 0);
    result.kind += selector == 6 ? 99 : 0;
    result.tokens = read_integer();
    return result;
}

static void release_all_permits(void) {
    limitry_outcome counted;
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        limitry_leave(&permits[slot], LIMITRY_OUTCOME_CANCELLED, &counted);
    }
}

static limitry_status call_limiter_function(uint8_t selector, limitry_reservation *reservation) {
    limitry_options options = {clock, read_byte() % 4, {0}};
    uint64_t count;
    switch (selector % 16) {
    case 0:
        memset(reservations, 0, sizeof reservations);
        limitry_limiter_free(limiter);
        return limitry_limiter_new(read_rule(), &options, &limiter, NULL);
    case 1:
        memset(reservations, 0, sizeof reservations);
        limitry_keyed_free(keyed);
        return limitry_keyed_new(read_rule(), &options, &keyed, NULL);
    case 2:
        return read_byte() % 2
                   ? limitry_limiter_set_rule(limiter, read_rule(), NULL)
                   : limitry_limiter_set_rule_keeping_available(limiter, read_rule(), NULL);
    case 3:
        return read_byte() % 8 ? limitry_keyed_set_rule(keyed, read_rule(), NULL)
                               : limitry_keyed_reset_all(keyed);
    case 4:
        return limitry_limiter_check(limiter, read_integer(), &decision);
    case 5:
        return limitry_keyed_check(keyed, read_key(), read_integer(), &decision);
    case 6:
        return limitry_peek(read_claim(), &decision);
    case 7:
        return limitry_take_up_to(read_claim(), &count, &decision);
    case 8:
        return limitry_charge(read_claim(), &decision);
    case 9:
        return read_byte() % 4 ? limitry_refund(read_claim()) : limitry_reset(read_claim());
    case 10:
        return limitry_reserve(read_claim(), read_integer(), reservation);
    case 11:
        return limitry_poll(reservation, &count);
    case 12:
        return limitry_cancel(reservation);
    case 13:
        return limitry_wait(read_claim(), 0, &decision);
    case 14: {
        const limitry_claim claims[] = {read_claim(), read_claim(), read_claim(), read_claim()};
        return limitry_check_all(claims, read_byte() % 5, &decision);
    }
    default: {
        const limitry_key keys[] = {read_key(), read_key(), read_key()};
        const uint64_t costs[] = {read_integer(), read_integer(), read_integer()};
        limitry_decision decisions[3];
        return limitry_keyed_check_batch(keyed, keys, read_byte() % 2 ? costs : NULL,
                                         read_byte() % 4, decisions);
    }
    }
}

/* Replaces `limit` with a handle under custom rules, changes it, or reads its usage. */
static limitry_status call_quota_function(uint8_t selector) {
    const limitry_claim claim = limitry_limit_claim(limit, read_key(), read_integer());
    const char *rule = read_rule();
    limitry_usage usage;
    limitry_status status;
    switch (selector % 8) {
    case 0:
        limitry_limit_free(limit);
        return limitry_limit_new("b", rule, &(limitry_limit_settings){.clock = clock}, &limit,
                                 NULL);
    case 1:
        return limitry_limit_set_rules(limit, read_byte() % 2 ? "pro" : NULL, rule, NULL);
    case 2:
        return read_byte() % 2 ? limitry_limit_set_mode(limit, read_byte() % 5, NULL)
                               : limitry_registry_register(registry, limit, NULL);
    case 3:
        return limitry_get_usage(claim, &usage);
    case 4: {
        limitry_reservation reservation;
        limitry_query *query;
        limitry_reserve(claim, 0, &reservation);
        limitry_start_settlement(&reservation, read_integer(), &query);
        status = limitry_query_get_usage(query, &usage);
        limitry_query_free(query);
        return status;
    }
    default: {
        limitry_limit *custom;
        status = limitry_limit_with_rules(limit, rule, rule ? strlen(rule) : 0, &custom, NULL);
        if (status == LIMITRY_STATUS_OK) {
            limitry_limit_free(limit);
            limit = custom;
        }
        return status;
    }
    }
}

static limitry_status call_registry_function(uint8_t selector, limitry_query **query,
                                             limitry_permit *permit) {
    const char *text = read_rules_file();
    limitry_outcome counted;
    uint64_t ns;
    switch (selector % 13) {
    case 0:
        limitry_registry_free(registry);
        return limitry_registry_new(text, strlen(text), clock, &registry, NULL);
    case 1:
        return limitry_registry_reload(registry, text, strlen(text), NULL);
    case 2:
        limitry_limit_free(limit);
        return read_byte() % 2 ? limitry_registry_limit(registry, "a", &limit, NULL)
                               : limitry_registry_limit_lazy(registry, "a", &limit, NULL);
    case 3: {
        const limitry_request request = {read_byte() % 7, read_key(), read_integer(),
                                         read_integer()};
        limitry_query_free(*query);
        return limitry_limit_start(limit, &request, query, &decision);
    }
    case 4:
        return limitry_query_poll(*query, bell, 0, &ns, &decision);
    case 5: {
        char *metrics;
        const limitry_status status = limitry_registry_metrics(registry, &metrics);
        limitry_text_free(metrics);
        return status;
    }
    case 6:
        release_all_permits();
        limitry_guard_free(guard);
        return read_byte() % 2 ? limitry_registry_guard(registry, "a", &guard, NULL)
                               : limitry_guard_new(NULL, clock, NULL, &guard, NULL);
    case 7:
        limitry_leave(permit, LIMITRY_OUTCOME_FAILURE, &counted);
        return read_byte() % 4 ? limitry_guard_enter(guard, permit)
                               : limitry_guard_enter_fallback(guard, read_byte() % 13, permit);
    case 8:
        return read_byte() % 4 ? limitry_leave(permit, read_byte() % 13, &counted)
                               : limitry_give_up(permit, read_byte() % 13, &counted);
    case 9: {
        const limitry_guard_settings settings = {{read_integer(),
                                                  read_integer(),
                                                  read_integer(),
                                                  read_byte() % 4,
                                                  read_byte() % 102,
                                                  read_byte() % 102,
                                                  read_byte() % 4,
                                                  read_byte() > 240,
                                                  read_byte() > 240,
                                                  {0}},
                                                 read_integer(),
                                                 (uint32_t)read_integer(),
                                                 (uint32_t)read_integer(),
                                                 (uint32_t)read_integer(),
                                                 read_byte(),
                                                 read_byte(),
                                                 read_byte() > 128,
                                                 {0}};
        return limitry_guard_set_settings(guard, &settings, NULL);
    }
    case 10: {
        limitry_snapshot snapshot;
        return limitry_guard_snapshot(guard, &snapshot);
    }
    case 11:
        return limitry_permit_time_left(permit, &ns);
    default: {
        const limitry_key peer = read_key();
        limitry_address client;
        return limitry_limit_client_address(limit, peer.data, peer.len, (const char *)input,
                                            (size_t)(input_end - input), &client);
    }
    }
}

void make_calls(const uint8_t *bytes, size_t len) {
    input = bytes;
    input_end = bytes + len;
    if ((!bell && limitry_bell_new(&bell, NULL)) || limitry_clock_new(&clock)) {
        abort();
    }
    while (input < input_end) {
        const uint8_t selector = read_byte();
        const uint8_t slot = read_byte() % SLOT_COUNT;
        decision.allowed = false;
        limitry_status status;
        if (selector < 128) {
            status = call_limiter_function(selector, &reservations[slot]);
        } else if (selector < 160) {
            status = call_quota_function(selector);
        } else if (selector < 232) {
            status = call_registry_function(selector, &queries[slot], &permits[slot]);
        } else {
            status = limitry_clock_advance(clock, read_integer());
        }
        if (status == LIMITRY_STATUS_INTERNAL ||
            (status != LIMITRY_STATUS_OK && decision.allowed)) {
            fprintf(stderr, "call %d: %s\n", selector, limitry_status_text(status));
            abort();
        }
    }
    release_all_permits();
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        limitry_query_free(queries[slot]);
        queries[slot] = NULL;
    }
    memset(reservations, 0, sizeof reservations);
    limitry_clock_free(clock);
    limitry_limiter_free(limiter);
    limitry_keyed_free(keyed);
    limitry_registry_free(registry);
    limitry_limit_free(limit);
    limitry_guard_free(guard);
    limiter = NULL;
    keyed = NULL;
    registry = NULL;
    limit = NULL;
    guard = NULL;
}
