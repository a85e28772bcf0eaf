// The C++ operations for servers: middleware, abandoned calls, logs and the version. Runs under
// scripts/with-redis.sh.

#include <cstdlib>
#include <limitry.hpp>

#include "expect.h"

using namespace std::literals;
using limitry::Outcome;

namespace {

constexpr std::string_view RULES = R"(
[limit.requests]
rules = ["fixed-window 5/1000days"]
[limit.tokens]
rules = ["fixed-window 100/1000days"]
header_suffix = "Tokens"
[limit.exports]
rules = ["in-flight 1"]
[limit.disabled]
rules = ["fixed-window 5/1000days"]
mode = "off"
)";

template <class Work> bool throws_error(Work work) {
    try {
        (void)work();
    } catch (const limitry::Error &) {
        return true;
    }
    return false;
}

void test_entering_several_limits(const limitry::Registry &registry) {
    const auto requests = registry.limit("requests"), tokens = registry.limit("tokens"),
               exports = registry.limit("exports");
    EXPECT(!tokens.has_plain_headers());
    {
        auto query = limitry::start_entering(
            {requests.claim("a"), tokens.claim("a", 80), exports.claim("a")});
        EXPECT(query.finish() && query && !exports.enter("a"));
        EXPECT(tokens.format_headers("a", query.get_claim_headers(1))
                   .contains("X-RateLimit-Remaining-Tokens: 20\r\n"));
        query.take_reservation(1).settle(10);
        EXPECT(throws_error([&] { return query.take_reservation(3); }));
    }
    EXPECT(registry.flush(20s) && tokens.peek("a", 0).remaining() == 90 && exports.enter("a"));

    auto cancelled = limitry::start_entering({requests.claim("b"), tokens.claim("b", 80)});
    EXPECT(cancelled.finish());
    cancelled.cancel_admission();
    EXPECT(registry.flush(20s) && tokens.peek("b", 0).remaining() == 100);

    auto denied = limitry::start_entering({requests.claim("c"), tokens.claim("c", 101)});
    EXPECT(denied.finish().refused_by() == 1 && !denied);
    EXPECT(throws_error([&] { return denied.get_claim_headers(0); }));

    const auto disabled = registry.limit("disabled");
    auto unlimited = limitry::start_entering({disabled.claim("a")});
    EXPECT(unlimited.finish() && unlimited.get_claim_headers(0));
    EXPECT(unlimited.take_reservation(0).decision().status() == LIMITRY_STATUS_OK);

    auto reservation = tokens.start_reserve("d", 30, 0s).take_reservation();
    EXPECT(reservation.decision().remaining() == 70);
    EXPECT(reservation.settle_with_usage(5).at(0).used == 5);
}

void test_charging_a_request_once() {
    const limitry::Registry registry(RULES);
    const auto requests = registry.limit("requests"), exports = registry.limit("exports");
    EXPECT(requests.is_same_limit(requests.plan("")) && !requests.is_same_limit(exports));
    EXPECT(limitry::claim_covers(requests.claim("a"), requests.claim("a")));
    EXPECT(!limitry::claim_covers(requests.claim("a"), requests.claim("b")));

    EXPECT(requests.check("a") && !exports.enter_at_once("a"));
    auto reservation = requests.enter_at_once("a");
    EXPECT(reservation && reservation->decision().headers().remaining == 3u);
    reservation.value().cancel();
    limitry::count_refund(requests.claim("a"));
    EXPECT(requests.peek("a", 0).remaining() == 4);
    EXPECT(registry.metrics().contains(R"(cancelled"} 1)"));
}

void test_cancelling_an_outgoing_call() {
    const limitry::Limit vendor("vendor", "fixed-window 5/1000days");
    const limitry::Guard guard;
    limitry::OutgoingCall call(guard, "host", vendor.claim("a", 2), 1s);
    EXPECT(!call.poll() && call.enter() && vendor.peek("a", 0).remaining() == 3);
    call.cancel_admission();
    EXPECT(vendor.peek("a", 0).remaining() == 5);
    const limitry::LoadShedder shedder;
    EXPECT(!shedder.start().poll());
}

void test_abandoning_a_guarded_call() {
    const limitry::ManualClock clock;
    const limitry::Guard guard({}, {}, &clock);
    limitry::Permit permit = guard.enter();
    EXPECT(permit.time_left() == 1s);
    EXPECT(permit.give_up(Outcome::timeout) == Outcome::timeout && permit.time_left() == 0s);
    EXPECT(guard.snapshot().in_flight() == 1 && permit.leave(Outcome::success) == Outcome::none);
    EXPECT(guard.enter_fallback(Outcome::timeout).leave(Outcome::success) ==
           Outcome::fallback_success);
    EXPECT(!guard.enter_fallback(Outcome::bad_request));
    const limitry::Bulkhead bulkhead(1);
    EXPECT(throws_error([&] { return bulkhead.enter().give_up(Outcome::timeout); }));
}

void test_logging() {
    const auto messages = std::make_shared<std::string>();
    limitry::set_logger([messages](limitry::Level level, std::string_view message) {
        if (level != limitry::Level::info) {
            *messages += message;
        }
        throw std::runtime_error("the log is full");
    });
    const limitry::Limit limit("logged", "token-bucket 9/s");
    EXPECT(limit.plan("platinum").check("a") && messages->contains("platinum"));
    limitry::set_logger({});
    EXPECT(messages.use_count() == 1 && limit.plan("diamond").check("a"));
}

} // namespace

int main() {
    EXPECT(limitry::get_version() == LIMITRY_VERSION && limitry::is_interface_current());
    test_entering_several_limits(limitry::Registry(RULES));
    test_entering_several_limits(limitry::Registry("[redis]\ndeadline = '20s'\nurl = '"s +
                                                   std::getenv("REDIS_URL") + "'" +
                                                   std::string(RULES)));
    test_charging_a_request_once();
    test_cancelling_an_outgoing_call();
    test_abandoning_a_guarded_call();
    test_logging();
    return report_results();
}
