// The C++ wrapper.

#include <limitry.hpp>

#include <arpa/inet.h>

#include <cmath>
#include <cstring>
#include <vector>

#include "expect.h"

using namespace std::chrono_literals;
using namespace std::string_view_literals;
using limitry::Verdict;

static_assert(!std::is_copy_constructible_v<limitry::Limiter> &&
              std::is_nothrow_move_assignable_v<limitry::Limiter>);
static_assert(!std::is_copy_constructible_v<limitry::KeyedLimiter> &&
              std::is_nothrow_move_constructible_v<limitry::KeyedLimiter>);

static_assert(!std::is_convertible_v<double, limitry::Tokens>);

static void test_decisions_use_chrono_durations() {
    const limitry::ManualClock clock;
    const limitry::Limiter limiter("leaky-bucket 10/s queue 2", {&clock});
    EXPECT(limiter.check(3).verdict() == Verdict::never);
    EXPECT(limiter.check().remaining() == 1);
    const auto delayed = limiter.check();
    EXPECT(delayed && delayed.delay() == 100ms && !delayed.retry_after());
    clock.advance(0.025s);
    clock.advance(-1h);
    clock.advance(std::chrono::duration<double>(NAN));
    const auto denied = limiter.check();
    EXPECT(!denied && denied.retry_after() == 75ms && denied.delay() == 0s);
    clock.set(100ms);
    EXPECT(limiter.check().allowed() && clock.now() == 100ms);
    clock.set(std::chrono::hours::max());
    EXPECT(clock.now() == limitry::Duration::max());
}

static void test_key_equality() {
    const limitry::KeyedLimiter limiter("token-bucket 0/s burst 1", {nullptr, 4});
    in_addr v4{};
    in6_addr v6{};
    inet_pton(AF_INET, "0.0.0.1", &v4);
    inet_pton(AF_INET6, "::ffff:0.0.0.1", &v6);
    EXPECT(limiter.check("1") && !limiter.check(std::string("1")) && !limiter.check("1"sv));
    EXPECT(limiter.check(0) && !limiter.check(std::uint64_t{0}));
    EXPECT(limiter.check(v4) && !limiter.check(v6));
    EXPECT(limiter.check(std::string_view()) && !limiter.check(""));
    EXPECT(limiter.check("fifth") && limiter.check("fifth").verdict() == Verdict::full);
    EXPECT(limiter.key_count() == 4 && limiter.memory_bytes() > 0);
}

template <class Text> static bool is_rule_rejected(Text rule, const char *expected_text) {
    try {
        const limitry::Limiter limiter(rule);
    } catch (const limitry::Error &error) {
        return error.status() == LIMITRY_STATUS_BAD_RULE &&
               std::strstr(error.what(), expected_text);
    }
    return false;
}

static void test_invalid_rule_throws() {
    EXPECT(is_rule_rejected(std::string("token-bucket 5/eon"), "eon"));
    EXPECT(is_rule_rejected("token-bucket 5/s\0 burst 1"sv, "NUL"));
    EXPECT(is_rule_rejected<const char *>(nullptr, "NULL"));
}

static void test_moved_from_limiter_denies() {
    limitry::Limiter first("token-bucket 0/s burst 1");
    const limitry::Limiter second = std::move(first);
    const auto decision = first.check();
    EXPECT(!decision && decision.verdict() == Verdict::invalid &&
           decision.status() == LIMITRY_STATUS_NULL);
    EXPECT(second.check().allowed());
}

static void test_wait_reserve_refund_and_set_rule() {
    const limitry::ManualClock clock;
    const limitry::KeyedLimiter limiter("token-bucket 1/s burst 5", {&clock});
    EXPECT(limiter.take_up_to("a", 9).first == 5 && limiter.peek("a").retry_after() == 1s);
    limiter.refund("a", 1);
    try {
        limiter.refund("a", -1);
    } catch (const limitry::Error &) {
    }
    EXPECT(limiter.peek("a").remaining() == 1);
    EXPECT(limiter.charge("a", 3) && limiter.wait("a", 1, 2s).verdict() == Verdict::deny);
    auto first = limiter.reserve("a", 1, 1h);
    auto moved = std::move(first);
    first.cancel();
    EXPECT(moved.decision().delay() == 3s && moved.poll() && limiter.peek("a").retry_after() == 4s);
    moved.cancel();
    moved.cancel();
    auto second = limiter.reserve("a", 1, limitry::Duration::max());
    clock.advance(3s);
    EXPECT(!second.poll() && second.decision().verdict() == Verdict::allow);
    limiter.reset("a");
    limiter.set_rule("token-bucket 1/s burst 7");
    EXPECT(limiter.peek("a").remaining() == 7);
    limiter.reset_all();
    EXPECT(limiter.key_count() == 0);

    const auto running = limitry::ManualClock::running();
    const limitry::Limiter fast("token-bucket 1/ms", {&running});
    EXPECT(fast.wait(1, 1min) && fast.wait(1, 1min));
    running.advance(1s);
    fast.set_rule_keeping_available("token-bucket 1/ms burst 9");
    EXPECT(fast.peek().remaining() == 1);
}

static void test_check_all_and_check_batch() {
    const limitry::Limiter global_limiter("token-bucket 0/s burst 9");
    const limitry::KeyedLimiter users("token-bucket 0/s burst 40");
    EXPECT(limitry::check_all({global_limiter.claim(), users.claim("a", 2)}).remaining() == 8);
    EXPECT(limitry::check_all({global_limiter.claim(), users.claim("a", 39)}).refused_by() == 1);
    auto query = limitry::start_all({global_limiter.claim(9), users.claim("a")});
    EXPECT(!query.poll() && query.decision().refused_by() == 0);
    EXPECT(
        limitry::start(limitry::Operation::peek, global_limiter.claim()).decision().remaining() ==
        8);
    std::vector<limitry::Decision> decisions;
    users.check_batch(std::vector<std::string>(40, "a"), std::back_inserter(decisions));
    EXPECT(decisions.size() == 40 && decisions[37] && !decisions[38]);
    const std::pair<int, int> weighted[] = {{7, 30}, {7, 30}};
    users.check_batch(weighted, decisions.begin());
    EXPECT(decisions[0].remaining() == 10 && !decisions[1] &&
           global_limiter.peek().remaining() == 8);
}

static void test_plans_and_permits() {
    limitry::LimitSettings settings;
    settings.plans = {{"pro", "fixed-window 2/year zone Asia/Tokyo"}};
    const limitry::Limit api("api", "fixed-window 1/year zone Asia/Tokyo", settings);
    EXPECT(api.allow("a") && !api.allow("a") && api.plan("pro").allow("a"));
    EXPECT(api.plan("pro").check("a").reason() == limitry::Reason::over_limit);
    const limitry::KeyedLimiter uploads("in-flight 1");
    const limitry::Limiter global_limiter("in-flight 1");
    for (int round = 0; round < 3; round++) {
        auto permit = uploads.enter("a");
        const auto moved = std::move(permit), global_permit = global_limiter.enter();
        permit.release();
        EXPECT(moved && global_permit && !global_limiter.allow() && !uploads.allow("a"));
        EXPECT(uploads.enter("a").decision().reason() == limitry::Reason::in_flight);
    }
}

int main() {
    test_plans_and_permits();
    test_wait_reserve_refund_and_set_rule();
    test_check_all_and_check_batch();
    test_decisions_use_chrono_durations();
    test_key_equality();
    test_invalid_rule_throws();
    test_moved_from_limiter_denies();
    return report_results();
}
