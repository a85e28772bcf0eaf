// Guards, breakers and bulkheads from C++.

#include <limitry.hpp>

#include <future>
#include <vector>

#include "expect.h"

using namespace std::chrono_literals;
using limitry::BreakerState;
using limitry::Outcome;

template <class Error, class Body> static std::optional<Error> catch_exception(Body body) {
    try {
        body();
    } catch (const Error &error) {
        return error;
    }
    return std::nullopt;
}

static int throw_range_error() { throw std::range_error("down"); }

static void test_exception_counts_as_failure_and_runs_fallback() {
    const limitry::ManualClock clock;
    limitry::GuardSettings settings;
    settings.breaker.min_calls = 4;
    std::vector<BreakerState> states;
    const auto listener = [&](const limitry::Event &event) {
        if (event.outcome == Outcome::none) {
            states.push_back(event.to);
        }
        throw 1;
    };
    const limitry::Guard backend(settings, listener, &clock);
    EXPECT(backend.call([](const limitry::Call &call) { return call.time_left(); }) == 1s);
    const int result = backend.call_or(throw_range_error, [] { return 0; });
    EXPECT(result == 0);
    EXPECT(catch_exception<limitry::BadRequest>([&] {
               backend.call_or([] { throw limitry::BadRequest("400"); }, [] {});
           }).has_value());

    const auto combined_error = catch_exception<limitry::GuardError>(
        [&] { backend.call_or(throw_range_error, throw_range_error); });
    EXPECT(combined_error && combined_error->outcome == Outcome::failure &&
           combined_error->fallback == Outcome::fallback_failure);
    EXPECT(catch_exception<std::range_error>([&] {
               std::rethrow_exception(combined_error->cause);
           }).has_value());

    const auto run_slow_work = [&] {
        clock.advance(1s);
        return Outcome::success;
    };
    const auto get_outcome = [](const limitry::GuardError &error) { return error.outcome; };
    EXPECT(backend.call_or(run_slow_work, get_outcome) == Outcome::timeout &&
           backend.call_or(run_slow_work, get_outcome) == Outcome::short_circuited);
    settings.breaker.force_open = true;
    backend.set_settings(settings);
    EXPECT(backend.settings().breaker.force_open &&
           states == std::vector({BreakerState::open, BreakerState::forced_open}));
    EXPECT(backend.snapshot().count(Outcome::failure) == 2 && backend.snapshot().in_flight() == 0);
    settings.timeout = -1s;
    EXPECT(catch_exception<limitry::Error>([&] { backend.set_settings(settings); }).has_value());
}

static void test_submitted_work_can_be_collected_or_cancelled() {
    const limitry::ManualClock clock;
    const limitry::Guard backend({}, {}, &clock);
    auto first = backend.submit([] { return std::make_unique<int>(7); });
    auto second = backend.submit(throw_range_error);
    EXPECT(*first.collect() == 7 && catch_exception<limitry::Error>([&] { first.collect(); }));
    EXPECT(catch_exception<limitry::GuardError>([&] { second.collect(); })->outcome ==
           Outcome::failure);

    std::promise<void> may_finish;
    const auto block_until_signalled = [ended = may_finish.get_future().share()] { ended.wait(); };
    auto hung = backend.submit(block_until_signalled),
         cancelled_work = backend.submit(block_until_signalled);
    cancelled_work.cancel();
    clock.advance(1s);
    EXPECT(catch_exception<limitry::GuardError>([&] { hung.collect(); })->outcome ==
           Outcome::timeout);
    may_finish.set_value();
    EXPECT(backend.snapshot().count(Outcome::cancelled) == 1);
}

static void test_permit_is_released_during_stack_unwinding() {
    limitry::BreakerSettings settings;
    settings.min_calls = 1;
    const limitry::Breaker breaker(settings);
    const limitry::Bulkhead bulkhead(1);
    EXPECT(breaker.enter() && breaker.state() == BreakerState::closed);
    catch_exception<std::range_error>([&] {
        const auto permit = breaker.enter(), bulkhead_permit = bulkhead.enter();
        EXPECT(bulkhead_permit && bulkhead.enter().refusal() == Outcome::rejected);
        throw_range_error();
    });
    EXPECT(!breaker.enter() && bulkhead.in_flight() == 0);
}

static void test_caller_deadline_counts_only_if_call_hung() {
    const limitry::ManualClock clock;
    const limitry::Guard backend({}, {}, &clock);
    const auto create_late_work = [&](limitry::Duration wait) {
        return [&clock, wait] {
            clock.advance(wait);
            throw limitry::CallerDeadline("late");
        };
    };
    EXPECT(catch_exception<limitry::CallerDeadline>([&] {
               backend.call(create_late_work(1ms));
           }).has_value());
    const auto hung = catch_exception<limitry::GuardError>(
        [&] { backend.submit(create_late_work(500ms)).collect(); });
    EXPECT(hung && hung->outcome == Outcome::timeout);
    EXPECT(backend.snapshot().count(Outcome::cancelled) == 1);
}

static void test_outgoing_call_waits_for_permit_or_fails_if_wait_exceeds_maximum() {
    limitry::GuardSettings settings;
    settings.max_concurrent = 1;
    settings.timeout = 1h;
    const limitry::Guard guard(settings);
    const limitry::Limit limit("v", "token-bucket 2/day");
    const limitry::Bell bell;
    const auto start_call = [&] { return limitry::OutgoingCall(guard, "a", limit.claim("a"), 1h); };
    auto first = start_call(), second = start_call(), third = start_call();
    auto permit = first.enter();
    EXPECT(permit && first.decision().remaining() == 1);
    EXPECT(second.poll(bell, 2) && !third.poll(bell, 3));
    EXPECT(third.enter().refusal() == Outcome::cancelled && !third.decision());
    permit.leave(Outcome::success);
    EXPECT(bell.take() == 2u && second.enter());
}

static void test_max_wait_reserves_time_for_work() {
    const limitry::ManualClock clock;
    const limitry::Guard guard({}, {}, &clock);
    limitry::OutgoingCall call(guard, "a", 0s);
    auto permit = call.enter();
    clock.advance(400ms);
    permit.leave(Outcome::success);
    EXPECT(guard.get_max_wait("a", 5s) == 4200ms && guard.get_max_wait("a", 1s) == 300ms);
    EXPECT(guard.get_max_wait("a", 300ms) == 0s && guard.get_max_wait("b", 1s) == 1s);
}

int main() {
    test_max_wait_reserves_time_for_work();
    test_outgoing_call_waits_for_permit_or_fails_if_wait_exceeds_maximum();
    test_caller_deadline_counts_only_if_call_hung();
    test_exception_counts_as_failure_and_runs_fallback();
    test_submitted_work_can_be_collected_or_cancelled();
    test_permit_is_released_during_stack_unwinding();
    return report_results();
}
