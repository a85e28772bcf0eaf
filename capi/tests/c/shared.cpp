// Shared limits from C++. Runs under scripts/with-redis.sh.

#include <cstdlib>
#include <limitry.hpp>
#include <poll.h>

#include "expect.h"

using namespace std::chrono_literals;

namespace {

limitry::Decision poll_until_final(limitry::Query query) {
    const limitry::Bell bell;
    while (const auto sleep_duration = query.poll(bell, 7)) {
        pollfd ready{bell.fd(), POLLIN, 0};
        if (poll(&ready, 1, static_cast<int>(*sleep_duration / 1ms + 1)) > 0) {
            EXPECT(bell.take() == 7u && !bell.take());
        }
    }
    return query.decision();
}

template <class Work> limitry_status get_thrown_status(Work work) {
    try {
        work();
    } catch (const limitry::Error &error) {
        return error.status();
    }
    return LIMITRY_STATUS_OK;
}

} // namespace

int main() {
    const std::string url = std::getenv("REDIS_URL");
    limitry::StoreSettings settings;
    settings.deadline = 5s;
    const limitry::Store store(url, settings);
    const limitry::SharedLimiter users(store, "adlist",
                                       {"sliding-window 2/5s", "fixed-window 1000/day"});
    EXPECT(users.check("alice").source() == limitry::Source::redis);
    EXPECT(users.peek("alice").remaining() == 1 && !users.check("alice", 2));
    EXPECT(poll_until_final(users.start(limitry::Operation::check, "alice")).allowed());
    EXPECT(users.wait("alice", 1, 1ms).verdict() == limitry::Verdict::deny);
    EXPECT(users.refund("alice", 1).remaining() == 1 && users.reset("alice").remaining() == 2);

    users.set_rules({"fixed-window 100/1000days"});
    users.reserve("erin", 80, 0s).settle(10);
    EXPECT(store.flush(20s) && store.health().unsynced_changes == 0);
    EXPECT(users.reserve("erin", 10, 0s).decision() && users.charge("erin", 10).remaining() == 70);
    const limitry::Limiter global_limiter("gcra 9/day; gcra 1/day");
    EXPECT(limitry::check_all({users.claim("erin", 5), global_limiter.claim()}).allowed());
    EXPECT(limitry::check_all({users.claim("erin", 5), global_limiter.claim()}).refused_by() == 1);
    limitry::Decision batch[2];
    users.check_batch(std::vector<std::string>(2, "erin"), batch);
    EXPECT(batch[1].remaining() == 63 && users.take_up_to("erin", 99).first == 63);

    users.set_rules({"leaky-bucket 20/s"});
    const auto start = std::chrono::steady_clock::now();
    EXPECT(users.wait(7, 1, 9s) &&
           poll_until_final(users.start(limitry::Operation::wait, 7, 1, 9s)));
    EXPECT(std::chrono::steady_clock::now() - start >= 50ms);

    EXPECT(store.health().problem.empty() && store.health().nodes == 1);
    EXPECT(get_thrown_status([] { limitry::Store("http://127.0.0.1"); }) ==
           LIMITRY_STATUS_BAD_STORE);
    EXPECT(get_thrown_status([&] { limitry::Store(url + '\0'); }) == LIMITRY_STATUS_BAD_ARGUMENT);
    EXPECT(get_thrown_status([&] { users.set_rules({}); }) == LIMITRY_STATUS_BAD_RULE);
    store.close();
    EXPECT(users.check("bob").source() == limitry::Source::fallback);
    EXPECT(store.health().problem == "the store is closed");
    return report_results();
}
