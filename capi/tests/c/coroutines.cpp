// Awaiting queries in coroutines. Runs under scripts/with-redis.sh.

#include <csignal>
#include <cstdlib>
#include <limitry.hpp>
#include <poll.h>

#include "expect.h"

using namespace std::literals;
using limitry::Operation;

namespace {

// A coroutine that starts immediately, and is destroyed with this object.
class Task {
  public:
    struct promise_type {
        Task get_return_object() {
            return Task(std::coroutine_handle<promise_type>::from_promise(*this));
        }
        std::suspend_never initial_suspend() { return {}; }
        std::suspend_always final_suspend() noexcept { return {}; }
        void return_void() {}
        void unhandled_exception() { throw; }
    };

    Task(Task &&other) noexcept : coroutine_(std::exchange(other.coroutine_, nullptr)) {}
    ~Task() {
        if (coroutine_) {
            coroutine_.destroy();
        }
    }
    bool is_done() const { return coroutine_.done(); }

  private:
    explicit Task(std::coroutine_handle<> coroutine) : coroutine_(coroutine) {}
    std::coroutine_handle<> coroutine_;
};

bool wait_until_readable(const limitry::Dispatcher &dispatcher, std::chrono::milliseconds timeout) {
    pollfd watched{dispatcher.fd(), POLLIN, 0};
    return poll(&watched, 1, static_cast<int>(timeout.count())) > 0;
}

// Runs an event loop that has no timer of its own. Returns the number of wake-ups.
int run_event_loop(limitry::Dispatcher &dispatcher) {
    int wake_up_count = 0;
    while (dispatcher.waiter_count() > 0 && wait_until_readable(dispatcher, 20s)) {
        dispatcher.dispatch();
        wake_up_count++;
    }
    EXPECT(dispatcher.waiter_count() == 0);
    return wake_up_count;
}

Task store_decision(limitry::Dispatcher &dispatcher, limitry::Query query,
                    limitry::Decision &decision) {
    decision = (co_await dispatcher.wait_for(std::move(query))).decision();
}

// The deadline is longer than the event loop's timeout, so only the bell can resume a query in
// time.
limitry::Store connect_to_redis(limitry::Duration deadline = 1min) {
    limitry::StoreSettings settings;
    settings.deadline = deadline;
    return limitry::Store(std::getenv("REDIS_URL"), settings);
}

void signal_redis(int signal) { EXPECT(kill(std::atoi(std::getenv("REDIS_PID")), signal) == 0); }

void test_an_available_result_does_not_suspend() {
    limitry::Dispatcher dispatcher;
    const limitry::Limiter limiter("token-bucket 1/day");
    limitry::Decision first, second, invalid;
    EXPECT(store_decision(dispatcher, start(Operation::check, limiter.claim()), first).is_done());
    EXPECT(store_decision(dispatcher, start(Operation::check, limiter.claim()), second).is_done());
    EXPECT(store_decision(dispatcher, start(Operation::check, {}), invalid).is_done());
    EXPECT(first && !second && invalid.status() == LIMITRY_STATUS_NULL);
    EXPECT(!wait_until_readable(dispatcher, 0ms));
}

void test_concurrent_checks_in_redis() {
    limitry::Dispatcher dispatcher;
    const limitry::SharedLimiter users(connect_to_redis(), "concurrent", {"token-bucket 60/day"});
    std::vector<limitry::Decision> decisions(100);
    std::vector<Task> tasks;
    signal_redis(SIGSTOP);
    for (auto &decision : decisions) {
        tasks.push_back(store_decision(dispatcher, users.start(Operation::check, "a"), decision));
    }
    EXPECT(dispatcher.waiter_count() == 100);
    signal_redis(SIGCONT);
    run_event_loop(dispatcher);
    EXPECT(std::ranges::count_if(decisions, &limitry::Decision::allowed) == 60);
    EXPECT(std::ranges::count(decisions, limitry::Source::redis, &limitry::Decision::source) ==
           100);
}

void test_the_deadline_resumes_a_query_while_redis_is_stopped() {
    limitry::Dispatcher dispatcher;
    const limitry::SharedLimiter users(connect_to_redis(200ms), "stopped", {"token-bucket 60/day"});
    limitry::Decision decision;
    signal_redis(SIGSTOP);
    const Task task = store_decision(dispatcher, users.start(Operation::check, "a"), decision);
    run_event_loop(dispatcher);
    signal_redis(SIGCONT);
    EXPECT(task.is_done() && decision.source() == limitry::Source::fallback);
}

void test_an_earlier_wait_rearms_the_timer() {
    limitry::Dispatcher dispatcher;
    const limitry::Limiter slow("token-bucket 1/hour"), fast("token-bucket 10/s burst 1");
    limitry::Decision slow_decision, fast_decision;
    const auto start_time = std::chrono::steady_clock::now();
    EXPECT(slow.check() && fast.check());
    std::optional slow_task =
        store_decision(dispatcher, start(Operation::wait, slow.claim(), 2h), slow_decision);
    const Task fast_task =
        store_decision(dispatcher, start(Operation::wait, fast.claim(), 2h), fast_decision);
    EXPECT(slow.peek().retry_after() > 1h);

    // Destroying the suspended coroutine cancels its reservation.
    slow_task.reset();
    EXPECT(slow.peek().retry_after() <= 1h);
    EXPECT(run_event_loop(dispatcher) <= 5 && !wait_until_readable(dispatcher, 0ms));
    EXPECT(fast_decision && std::chrono::steady_clock::now() - start_time >= 99ms);
}

Task reserve_and_settle(limitry::Dispatcher &dispatcher, const limitry::SharedLimiter &tokens) {
    auto query = co_await dispatcher.wait_for(tokens.start_reserve("a", 80, 0s));
    auto reservation = co_await dispatcher.wait_for(query.take_reservation());
    EXPECT(reservation.decision().remaining() == 20);
    auto settlement = co_await dispatcher.wait_for(reservation.start_settlement(10));
    EXPECT(settlement.usage().at(0).used == 10);
    auto denied = co_await dispatcher.wait_for(tokens.start_reserve("a", 91, 0s));
    EXPECT(denied.take_reservation().decision().reason() == limitry::Reason::over_limit);
    const auto rest = co_await dispatcher.wait_for(tokens.start(Operation::take_up_to, "a", 500));
    EXPECT(rest.decision().granted() == 90);
}

void test_a_reservation_in_redis() {
    limitry::Dispatcher dispatcher;
    const limitry::SharedLimiter tokens(connect_to_redis(), "tokens",
                                        {"fixed-window 100/1000days"});
    const Task task = reserve_and_settle(dispatcher, tokens);
    run_event_loop(dispatcher);
    EXPECT(task.is_done());
}

Task enter_limit(limitry::Dispatcher &dispatcher, const limitry::Limit &limit) {
    const auto first = co_await dispatcher.wait_for(limitry::start_entering({limit.claim("a")}));
    const auto second = co_await dispatcher.wait_for(limit.start(Operation::enter, "a"));
    EXPECT(first && second.decision().reason() == limitry::Reason::in_flight);
}

void test_the_result_holds_its_permit() {
    limitry::Dispatcher dispatcher;
    const limitry::Store store = connect_to_redis();
    limitry::LimitSettings settings;
    settings.store = &store;
    const limitry::Limit limit("exports", "in-flight 1", settings);
    const Task task = enter_limit(dispatcher, limit);
    run_event_loop(dispatcher);
    EXPECT(task.is_done() && store.flush(20s) && limit.usage("a").at(0).used == 0);
}

Task acquire_permit(limitry::Dispatcher &dispatcher, const limitry::LoadShedder &shedder) {
    auto query = co_await dispatcher.wait_for(shedder.start());
    EXPECT(query.take_permit());
}

Task call_dependency(limitry::Dispatcher &dispatcher, const limitry::Guard &guard) {
    auto call = co_await dispatcher.wait_for(limitry::OutgoingCall(guard, "", 1h));
    EXPECT(call.enter().leave(limitry::Outcome::success) == limitry::Outcome::success);
}

void test_a_released_permit_resumes_its_waiter() {
    limitry::Dispatcher dispatcher;
    const limitry::ManualClock clock;
    const limitry::LoadShedder shedder(&clock);
    std::vector<limitry::ShedderPermit> permits;
    while (permits.size() < shedder.snapshot().limit) {
        permits.push_back(shedder.acquire());
    }
    limitry::GuardSettings settings;
    settings.max_concurrent = 1;
    const limitry::Guard guard(settings, {}, &clock);
    limitry::Permit guard_permit = guard.enter();

    const Task shedder_task = acquire_permit(dispatcher, shedder);
    const Task guard_task = call_dependency(dispatcher, guard);
    dispatcher.dispatch();
    EXPECT(dispatcher.waiter_count() == 2);
    permits.pop_back();
    guard_permit.leave(limitry::Outcome::success);
    run_event_loop(dispatcher);
    EXPECT(shedder_task.is_done() && guard_task.is_done());
}

template <class Callback>
Task wait_and_call(limitry::Dispatcher &dispatcher, const limitry::Limiter &limiter,
                   Callback callback) {
    (void)co_await dispatcher.wait_for(start(Operation::wait, limiter.claim(), 1h));
    callback();
}

void test_a_resumed_coroutine_destroys_a_waiter_and_throws() {
    limitry::Dispatcher dispatcher;
    const limitry::ManualClock clock;
    const limitry::Limiter limiter("token-bucket 1000/s burst 1", {.clock = &clock});
    EXPECT(limiter.check());
    int resume_count = 0;
    std::optional<Task> destroyed;
    const auto destroy_and_throw = [&] {
        if (resume_count++ == 0) {
            destroyed.reset();
            throw std::runtime_error("the handler failed");
        }
    };
    const Task first = wait_and_call(dispatcher, limiter, destroy_and_throw);
    const Task second = wait_and_call(dispatcher, limiter, destroy_and_throw);
    destroyed.emplace(wait_and_call(dispatcher, limiter, [&] { resume_count += 100; }));
    clock.advance(1s);
    usleep(10'000);
    bool has_thrown = false;
    try {
        dispatcher.dispatch();
    } catch (const std::runtime_error &) {
        has_thrown = true;
    }
    EXPECT(has_thrown && dispatcher.waiter_count() == 1);
    run_event_loop(dispatcher);
    EXPECT(resume_count == 2);
}

void test_a_coroutine_outlives_its_dispatcher() {
    auto dispatcher = std::make_unique<limitry::Dispatcher>();
    const limitry::Limiter limiter("token-bucket 1/min");
    EXPECT(limiter.check());
    const Task task = wait_and_call(*dispatcher, limiter, [] {});
    dispatcher.reset();
    EXPECT(!task.is_done());
}

} // namespace

int main() {
    test_an_available_result_does_not_suspend();
    test_concurrent_checks_in_redis();
    test_an_earlier_wait_rearms_the_timer();
    test_a_reservation_in_redis();
    test_the_result_holds_its_permit();
    test_a_released_permit_resumes_its_waiter();
    test_a_resumed_coroutine_destroys_a_waiter_and_throws();
    test_a_coroutine_outlives_its_dispatcher();
    test_the_deadline_resumes_a_query_while_redis_is_stopped();
    return report_results();
}
