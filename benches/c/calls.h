/* The C call of each feature, for bench.c. Each takes a request's index, and returns whether the
 * request was admitted. */

#include <limitry.h>

static limitry_limiter **limiters;
static limitry_keyed *keyed, *two_rule_keyed;
static limitry_limit *limit;
static limitry_breaker *breaker;
static limitry_guard *guard;
static limitry_shared *shared;

static void create_handles(const char *rule, uint64_t max_keys, bool uses_redis) {
    const limitry_options options = {.max_keys = max_keys};
    char rules[200];
    limitry_registry *registry;
    limitry_store *store;
    limiters = calloc(limiter_count, sizeof *limiters);
    for (size_t i = 0; i < limiter_count; i++) {
        limitry_limiter_new(rule, NULL, &limiters[i], NULL);
    }
    limitry_keyed_new(rule, &options, &keyed, NULL);
    snprintf(rules, sizeof rules, "%s" SECOND_RULE, rule);
    limitry_keyed_new(rules, &options, &two_rule_keyed, NULL);
    const int length = snprintf(rules, sizeof rules, "limit.a.rules = '%s'", rule);
    limitry_registry_new(rules, (size_t)length, NULL, &registry, NULL);
    limitry_registry_limit(registry, "a", &limit, NULL);
    limitry_breaker_new(NULL, NULL, NULL, &breaker, NULL);
    limitry_guard_new(NULL, NULL, NULL, &guard, NULL);
    if (uses_redis && !limitry_store_new(getenv("REDIS_URL"), NULL, &store, NULL)) {
        limitry_shared_new(store, "C", &rule, 1, &shared, NULL);
    }
}

static limitry_key get_key(size_t i) { return limitry_key_bytes(get_request(i), key_length); }
static limitry_claim create_claim(size_t i) { return limitry_keyed_claim(keyed, get_key(i), 1); }

static void charge_key(size_t i, uint64_t amount) {
    limitry_decision decision;
    limitry_charge(limitry_keyed_claim(keyed, get_key(i), amount), &decision);
}

#define DEFINE_DECISION_CALL(name, call)                                                           \
    static bool call_##name([[maybe_unused]] size_t i) {                                           \
        limitry_decision decision;                                                                 \
        call;                                                                                      \
        return decision.allowed;                                                                   \
    }

#define DEFINE_ALLOW_CALL(name, claim)                                                             \
    static bool call_##name([[maybe_unused]] size_t i) { return limitry_allow(claim); }

DEFINE_ALLOW_CALL(one, limitry_limiter_claim(limiters[0], 1))
DEFINE_ALLOW_CALL(many, limitry_limiter_claim(limiters[limiter_indexes[i]], 1))
DEFINE_ALLOW_CALL(keyed, create_claim(i))
DEFINE_ALLOW_CALL(fresh, limitry_keyed_claim(keyed, limitry_key_integer(generate_new_key()), 1))
DEFINE_ALLOW_CALL(two, limitry_keyed_claim(two_rule_keyed, get_key(i), 1))
DEFINE_ALLOW_CALL(named, limitry_limit_claim(limit, get_key(i), 1))
DEFINE_DECISION_CALL(whole_one, limitry_limiter_check(limiters[0], 1, &decision))
DEFINE_DECISION_CALL(whole_keyed, limitry_keyed_check(keyed, get_key(i), 1, &decision))
DEFINE_DECISION_CALL(peek, limitry_peek(create_claim(i), &decision))
DEFINE_DECISION_CALL(wait, limitry_wait(create_claim(i), UINT64_MAX, &decision))

static bool call_admit(size_t i) {
    const limitry_request admit = {LIMITRY_OPERATION_ADMIT, get_key(i), 1, 0};
    limitry_decision decision;
    limitry_limit_run(limit, &admit, &decision);
    return decision.allowed && decision.has_limit;
}

static bool call_shared(size_t i) {
    limitry_decision decision;
    limitry_shared_check(shared, get_key(i), 1, &decision);
    return decision.source == LIMITRY_SOURCE_REDIS;
}

static bool call_batch(size_t i) {
    limitry_key keys[BATCH_SIZE];
    limitry_decision decisions[BATCH_SIZE];
    bool allowed = true;
    for (size_t j = 0; j < BATCH_SIZE; j++) {
        keys[j] = get_key(i * BATCH_SIZE + j);
    }
    limitry_keyed_check_batch(keyed, keys, NULL, BATCH_SIZE, decisions);
    for (size_t j = 0; j < BATCH_SIZE; j++) {
        allowed &= decisions[j].allowed;
    }
    return allowed;
}

static bool leave_with_success(limitry_permit *permit) {
    limitry_outcome counted;
    return permit->admitted && !limitry_leave(permit, LIMITRY_OUTCOME_SUCCESS, &counted);
}

static bool call_breaker(size_t) {
    limitry_permit permit;
    return !limitry_breaker_enter(breaker, &permit) && leave_with_success(&permit);
}

static bool call_guard(size_t) {
    limitry_permit permit;
    return !limitry_guard_enter(guard, &permit) && leave_with_success(&permit);
}
