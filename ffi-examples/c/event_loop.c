/* Checks a limit in Redis without blocking, from a loop around poll(2). Reads the server's address
 * from REDIS_URL. */

#include <limitry.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

static limitry_decision check_in_event_loop(const limitry_bell *bell, limitry_claim claim) {
    const uint64_t tag = 1;
    struct pollfd watched = {.events = POLLIN};
    limitry_bell_fd(bell, &watched.fd);

    limitry_query *query;
    limitry_decision decision;
    limitry_start(LIMITRY_OPERATION_CHECK, &claim, 0, &query, &decision);
    while (query) {
        uint64_t sleep_ns;
        limitry_query_poll(query, bell, tag, &sleep_ns, &decision);
        if (sleep_ns == 0) {
            break;
        }
        /* A server returns to its event loop here, and handles other requests. */
        poll(&watched, 1, (int)(sleep_ns / 1000000 + 1));
        uint64_t ready_tags[16];
        size_t ready_count;
        limitry_bell_take(bell, ready_tags, 16, &ready_count);
    }
    limitry_query_free(query);
    return decision;
}

int main(void) {
    const char *url = getenv("REDIS_URL");
    if (!url) {
        fputs("REDIS_URL is unset, expected a URL such as redis://127.0.0.1:6379\n", stderr);
        return 1;
    }
    const limitry_store_settings settings = {.deadline_ns = 5'000'000'000};
    const char *rules[] = {"sliding-window 2/min"};
    limitry_store *store = nullptr;
    limitry_shared *users = nullptr;
    limitry_bell *bell = nullptr;
    limitry_error error;
    const bool is_ready =
        limitry_store_new(url, &settings, &store, &error) == LIMITRY_STATUS_OK &&
        limitry_shared_new(store, "users", rules, 1, &users, &error) == LIMITRY_STATUS_OK &&
        limitry_bell_new(&bell, &error) == LIMITRY_STATUS_OK;
    if (is_ready) {
        const limitry_claim claim = limitry_shared_claim(users, limitry_key_text("alice"), 1);
        for (int i = 0; i < 3; i++) {
            puts(check_in_event_loop(bell, claim).allowed ? "served" : "refused");
        }
    } else {
        fprintf(stderr, "%s\n", error.message);
    }
    limitry_bell_free(bell);
    limitry_shared_free(users);
    limitry_store_free(store);
    return !is_ready;
}
