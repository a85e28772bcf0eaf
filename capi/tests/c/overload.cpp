// The load shedder, pauses and retries from C++.

#include <limitry.hpp>

#include "expect.h"

using namespace std::literals;

static void test_permits_end_with_their_scope() {
    const limitry::ManualClock clock;
    const limitry::Registry registry("[shedder.server]", &clock);
    EXPECT(registry.has_load_shedder("server") && !registry.has_load_shedder("other"));
    const limitry::LoadShedder shedder = registry.load_shedder("server");
    const limitry::Bell bell;
    {
        std::vector<limitry::ShedderPermit> permits;
        (void)shedder.start();
        while (permits.size() < shedder.snapshot().limit) {
            permits.push_back(shedder.start().take_permit());
        }
        auto hasty = shedder.start({.timeout = 5ms});
        auto urgent = shedder.start({.tenant = "acme", .priority = limitry::Priority::high});
        EXPECT(hasty.poll(bell, 1) && urgent.poll(bell, 2));
        permits.back().fail();
        EXPECT(bell.take() == 2u && !urgent.poll(bell, 2));
        const limitry::ShedderPermit permit = urgent.take_permit();
        EXPECT(permit && shedder.snapshot().in_flight == 20);
        clock.advance(5ms);
        EXPECT(!hasty.take_permit());
    }
    try {
        const limitry::ShedderPermit permit = shedder.acquire();
        throw std::runtime_error("the handler failed");
    } catch (const std::runtime_error &) {
        EXPECT(shedder.snapshot().in_flight == 0);
    }
    EXPECT(limitry::LoadShedder().acquire());
}

static void test_a_client_that_backs_off() {
    const limitry::ManualClock clock;
    const limitry::Registry registry("limit.vendor.rules = 'token-bucket 9/s'", &clock);
    const limitry::Limit vendor = registry.limit("vendor");
    EXPECT(vendor.pause("host", limitry::parse_retry_after(503, "7")).allowed());
    EXPECT(vendor.check("host").retry_after() == 7s);

    limitry::GuardSettings settings;
    settings.max_retries = 2;
    settings.auto_concurrency = true;
    const limitry::Guard guard(settings);
    EXPECT(guard.settings().auto_concurrency && guard.settings().max_retries == 2);
    EXPECT(guard.reserve_retry("host", 2) >= 100ms && !guard.reserve_retry("host", 3));
    EXPECT(!guard.reserve_retry("host", 1, 7s, 5s));
}

int main() {
    test_permits_end_with_their_scope();
    test_a_client_that_backs_off();
    return report_results();
}
