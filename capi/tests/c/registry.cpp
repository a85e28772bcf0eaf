// Named limits and guards from C++. Runs under scripts/with-redis.sh.

#include <cstdlib>
#include <limitry.hpp>

#include <unistd.h>

#include "expect.h"

using namespace std::literals;

int main() {
    const std::string rules = "http.trusted_proxies = ['::1']\n"
                              "limit.adlist.rules = ['leaky-bucket 5/s queue 2']\n"
                              "guard.backend.timeout = '7s'\n";
    const limitry::Registry registry(rules);
    const limitry::Limit adlist = registry.limit("adlist");
    EXPECT(adlist.mode() == limitry::Mode::enforce && !registry.store_health());
    EXPECT(registry.guard("backend").settings().timeout == 7s);

    sockaddr_in6 address{};
    address.sin6_family = AF_INET6;
    address.sin6_addr = in6addr_loopback;
    const auto *peer = reinterpret_cast<const sockaddr *>(&address);
    const std::string_view forwarded_for = "2001:db8::1";
    const auto start = std::chrono::steady_clock::now();
    const auto client = adlist.client_address(peer, forwarded_for);
    const limitry::Decision decision = adlist.admit(client.value());
    EXPECT(client->bytes[0] == 0x20 && !adlist.client_address(nullptr, forwarded_for));
    const limitry::Headers headers = decision.headers();
    EXPECT(headers.limit == 2u && headers.remaining == 1u && headers.reset == 1u);
    EXPECT(!headers.retry_after && !adlist.check("alice").headers().limit);
    EXPECT(adlist.admit(*client) && std::chrono::steady_clock::now() - start >= 199ms);

    EXPECT(adlist.client_header() == "x-forwarded-for");
    const auto snapshot = registry.snapshot();
    const limitry_metric &decisions = snapshot->metrics[0],
                         &last = snapshot->metrics[snapshot->count - 1];
    EXPECT(decisions.name == "limitry_decisions_total"s && decisions.samples[0].value == 3);
    EXPECT(decisions.samples[0].labels[0].value == "adlist"s && !decisions.samples[0].buckets);
    EXPECT(last.kind == LIMITRY_METRIC_KIND_HISTOGRAM &&
           last.samples[0].buckets[0].bound == 0.0005);

    registry.reload(rules + "[redis]\ndeadline = '5s'\nurl = '" + std::getenv("REDIS_URL") + "'");
    EXPECT(adlist.check("bob").source() == limitry::Source::redis);
    EXPECT(registry.store_health()->problem.empty());
    EXPECT(registry.metrics().find("\nlimitry_redis_up 1\n") != std::string::npos);
    try {
        (void)limitry::Registry::watch("missing.toml");
        EXPECT(false);
    } catch (const limitry::Error &error) {
        EXPECT(std::string(error.what()).find("missing.toml") != std::string::npos);
    }
    try {
        (void)registry.require_limit("adlsit");
        EXPECT(false);
    } catch (const limitry::Error &error) {
        EXPECT(error.status() == LIMITRY_STATUS_UNKNOWN_LIMIT);
    }
    const limitry::Decision unknown_limit_decision = registry.limit("adlsit").check("alice");
    EXPECT(!unknown_limit_decision &&
           unknown_limit_decision.status() == LIMITRY_STATUS_UNKNOWN_LIMIT);
    const auto [status, json] = registry.admin("limit=adlist&key=bob");
    EXPECT(status == 200 && json.contains(R"("key":"bob")"));

    limitry::LimitSettings settings;
    settings.host_path = "/dev/shm/limitry-test-" + std::to_string(getpid());
    settings.max_keys = 100;
    EXPECT(limitry::Limit("api", "token-bucket 5/day", settings).check("alice", 3));
    EXPECT(limitry::Limit("api", "token-bucket 5/day", settings).check("alice").remaining() == 1);
    EXPECT(unlink(settings.host_path.c_str()) == 0);

    registry.close();
    EXPECT(adlist.check("carol").source() == limitry::Source::fallback);
    return report_results();
}
