// The C++ call of each feature, for bench.c. Each takes a request's index, and returns whether the
// request was admitted.

#include <array>
#include <limitry.hpp>

static std::vector<limitry::Limiter> limiters;
static std::optional<limitry::KeyedLimiter> keyed, two_rule_keyed;
static std::optional<limitry::Limit> limit;
static std::optional<limitry::Breaker> breaker;
static std::optional<limitry::Guard> guard;
static std::optional<limitry::SharedLimiter> shared;

static void create_handles(const std::string &rule, uint64_t max_keys, bool uses_redis) {
    limitry::Options options;
    options.max_keys = max_keys;
    while (limiters.size() < limiter_count) {
        limiters.emplace_back(rule);
    }
    keyed.emplace(rule, options);
    two_rule_keyed.emplace(rule + SECOND_RULE, options);
    limit = limitry::Registry("limit.a.rules = '" + rule + "'").limit("a");
    breaker.emplace();
    guard.emplace();
    if (uses_redis) {
        shared = limitry::SharedLimiter(limitry::Store(getenv("REDIS_URL")), "C++", {rule});
    }
}

static std::string_view get_key(size_t i) { return {get_request(i), key_length}; }
static void charge_key(size_t i, uint64_t amount) { (void)keyed->charge(get_key(i), amount); }

static bool call_one(size_t) { return limiters[0].allow(); }
static bool call_many(size_t i) { return limiters[limiter_indexes[i]].allow(); }
static bool call_keyed(size_t i) { return keyed->allow(get_key(i)); }
static bool call_fresh(size_t) { return keyed->allow(generate_new_key()); }
static bool call_two(size_t i) { return two_rule_keyed->allow(get_key(i)); }
static bool call_whole_one(size_t) { return limiters[0].check().allowed(); }
static bool call_whole_keyed(size_t i) { return keyed->check(get_key(i)).allowed(); }
static bool call_peek(size_t i) { return keyed->peek(get_key(i)).allowed(); }
static bool call_wait(size_t i) {
    return keyed->wait(get_key(i), 1, limitry::Duration::max()).allowed();
}
static bool call_named(size_t i) { return limit->allow(get_key(i)); }
static bool call_admit(size_t i) { return limit->admit(get_key(i)).headers().reset.has_value(); }
static bool call_shared(size_t i) {
    return shared->check(get_key(i)).source() == limitry::Source::redis;
}
static bool call_guard(size_t) {
    return guard->call([] { return true; });
}

static bool call_breaker(size_t) {
    limitry::Permit permit = breaker->enter();
    return permit && permit.leave(limitry::Outcome::success) == limitry::Outcome::success;
}

static bool call_batch(size_t i) {
    std::array<std::string_view, BATCH_SIZE> keys;
    std::array<limitry::Decision, BATCH_SIZE> decisions;
    bool allowed = true;
    for (size_t j = 0; j < BATCH_SIZE; j++) {
        keys[j] = get_key(i * BATCH_SIZE + j);
    }
    keyed->check_batch(keys, decisions.begin());
    for (const limitry::Decision &decision : decisions) {
        allowed &= decision.allowed();
    }
    return allowed;
}
