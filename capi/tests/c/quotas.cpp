// Custom rules, usage and header names from C++.

#include <limitry.hpp>

#include "expect.h"

using namespace std::literals;

template <class Call> static limitry_status get_thrown_status(Call call) {
    try {
        call();
    } catch (const limitry::Error &error) {
        return error.status();
    }
    return LIMITRY_STATUS_OK;
}

static void test_a_customers_quota() {
    const limitry::ManualClock clock;
    const limitry::Registry registry("limit.tokens.rules = 'gcra 1/day'", &clock);
    const limitry::Limit tokens = registry.limit("tokens");
    const limitry::Limit customer = tokens.with_rules("fixed-window 1M/month anchor 2026-08-15");
    limitry::Reservation estimate = customer.reserve("acme", 8000, 0s);
    const std::vector<limitry::RuleUsage> usage = estimate.settle_with_usage(1200);
    EXPECT(usage.size() == 1 && usage[0].used == 1200 && usage[0].reset_after == 14 * 24h);
    EXPECT(estimate.decision().allowed() && estimate.settle_with_usage(0).empty());
    EXPECT(customer.usage("acme")[0].remaining == 998'800);
    EXPECT(customer.start(limitry::Operation::usage, "acme").usage()[0].limit == 1'000'000);

    EXPECT(get_thrown_status([&] { tokens.with_rules("gcra"); }) == LIMITRY_STATUS_BAD_RULE);
    EXPECT(get_thrown_status([&] { registry.limit("missing").usage("acme"); }) ==
           LIMITRY_STATUS_UNKNOWN_LIMIT);
    EXPECT(!limitry::Limiter("in-flight 3").usage()[0].reset_after);
}

static void test_a_limit_that_is_built_in_code() {
    const limitry::ManualClock clock;
    limitry::LimitSettings settings;
    settings.clock = &clock;
    settings.header_format = limitry::HeaderFormat::ietf;
    settings.header_suffix = "daily";
    const limitry::Limit api("api", "fixed-window 2/day", settings);
    const limitry::Registry registry;
    registry.register_limit(api);
    EXPECT(api.format_headers("acme", api.admit("acme")) ==
           "RateLimit-Policy: \"daily\";q=2;w=86400\r\nRateLimit: \"daily\";r=1;t=86400\r\n");

    api.set_rules("fixed-window 5/day");
    api.set_plan("pro", "fixed-window 50/day");
    EXPECT(api.peek("acme").remaining() == 4 && api.plan("pro").peek("acme").remaining() == 49);
    api.set_mode(limitry::Mode::block);
    EXPECT(api.check("acme").reason() == limitry::Reason::blocked);
    EXPECT(registry.admin("limit=api").second.contains(R"("mode":"block")"));
}

int main() {
    test_a_customers_quota();
    test_a_limit_that_is_built_in_code();
    return report_results();
}
