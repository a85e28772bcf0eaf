/* Named limits and guards from C. With an argument, the tests that fork are skipped. */

#define _POSIX_C_SOURCE 200809L

#include <arpa/inet.h>
#include <limitry.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "expect.h"

static const char RULES[] = "http.trusted_proxies = ['10.0.0.0/8']\n"
                            "limit.adlist.rules = ['token-bucket 2/min']\n"
                            "guard.backend.force_open = true\n";

static void test_client_address_and_headers(const limitry_limit *adlist) {
    struct in_addr peer = {htonl(0x0a000001)};
    const char *forwarded = "192.0.2.1, 198.51.100.7";
    limitry_address client;
    limitry_limit_client_address(adlist, &peer, sizeof peer, forwarded, strlen(forwarded), &client);
    limitry_key key = limitry_key_address(client.bytes, client.len);
    limitry_request request = {LIMITRY_OPERATION_ADMIT, key, 1, 0};
    limitry_decision decision;
    limitry_limit_run(adlist, &request, &decision);
    EXPECT(client.len == 4 && memcmp(client.bytes, "\xc6\x33\x64\x07", 4) == 0);
    EXPECT(decision.allowed && decision.has_limit && decision.limit == 2);
    EXPECT(decision.remaining == 1 && decision.reset_s == 30 && decision.retry_after_s == 0);

    EXPECT(!limitry_limit_check(adlist, key, 1, &decision) && decision.allowed);
    EXPECT(!decision.has_limit);
    limitry_query *query;
    EXPECT(!limitry_limit_start(adlist, &request, &query, &decision) && !query);
    EXPECT(!decision.allowed && decision.retry_after_s == 30);

    EXPECT(!limitry_limit_client_address(adlist, NULL, 0, NULL, 0, &client) && client.len == 0);
    EXPECT(limitry_limit_client_address(adlist, &peer, 3, NULL, 0, &client) ==
           LIMITRY_STATUS_BAD_ARGUMENT);
    EXPECT(limitry_limit_check(NULL, key, 1, &decision) == LIMITRY_STATUS_NULL);
    EXPECT(!decision.allowed);
}

static void test_unknown_limit_fails(const limitry_registry *registry) {
    const limitry_status unknown = LIMITRY_STATUS_UNKNOWN_LIMIT;
    limitry_limit *limit;
    limitry_error error;
    EXPECT(limitry_registry_limit(registry, "adlsit", &limit, &error) == unknown && !limit);
    EXPECT(strstr(error.message, "the nearest is \"adlist\""));

    const limitry_key key = limitry_key_text("alice");
    limitry_decision decision;
    EXPECT(!limitry_registry_limit_lazy(registry, "adlsit", &limit, NULL));
    EXPECT(limitry_limit_check(limit, key, 1, &decision) == unknown && !decision.allowed);
    const char *rules = "limit.adlist.mode = 'off'\nlimit.adlsit.rules = 'gcra 1/h'";
    EXPECT(!limitry_registry_reload(registry, rules, strlen(rules), NULL));
    EXPECT(!limitry_limit_check(limit, key, 1, &decision) && decision.allowed);
    limitry_limit_free(limit);
}

static bool wait_until_blocked(const limitry_limit *limit) {
    limitry_decision decision = {0};
    for (int attempt = 0; attempt < 2000 && decision.verdict != LIMITRY_VERDICT_NEVER; attempt++) {
        poll(NULL, 0, 10);
        limitry_limit_check(limit, limitry_key_text("alice"), 0, &decision);
    }
    return decision.verdict == LIMITRY_VERDICT_NEVER;
}

static void test_watched_file_is_reloaded(bool tests_child) {
    char path[] = "/tmp/limitry-rules-XXXXXX";
    const int file = mkstemp(path);
    EXPECT(write(file, RULES, strlen(RULES)) > 0 && close(file) == 0);
    limitry_registry *registry;
    limitry_limit *adlist;
    limitry_error error;
    if (limitry_registry_watch(path, &registry, &error) ||
        limitry_registry_limit(registry, "adlist", &adlist, &error)) {
        fprintf(stderr, "%s\n", error.message);
        exit(1);
    }
    limitry_registry_free(registry);
    if (tests_child && fork() == 0) {
        const bool is_blocked = wait_until_blocked(adlist);
        limitry_limit_free(adlist);
        _exit(!is_blocked);
    }
    FILE *appended_file = fopen(path, "a");
    EXPECT(fputs("limit.adlist.mode = 'block'", appended_file) >= 0 && fclose(appended_file) == 0);
    EXPECT(wait_until_blocked(adlist));
    int status = 0;
    EXPECT(!tests_child || (wait(&status) > 0 && status == 0));
    limitry_limit_free(adlist);
    EXPECT(unlink(path) == 0);
    EXPECT(limitry_registry_watch(path, &registry, &error) == LIMITRY_STATUS_BAD_RULE);
    EXPECT(!registry && strstr(error.message, path));
}

int main(int argc, char **argv) {
    (void)argv;
    limitry_clock *clock;
    limitry_registry *registry;
    limitry_limit *adlist;
    limitry_guard *backend;
    limitry_error error;
    EXPECT(!limitry_clock_new(&clock));
    EXPECT(!limitry_registry_new(RULES, strlen(RULES), clock, &registry, NULL));
    EXPECT(!limitry_registry_limit(registry, "adlist", &adlist, NULL));
    EXPECT(!limitry_registry_guard(registry, "backend", &backend, NULL));
    test_client_address_and_headers(adlist);

    limitry_permit permit;
    EXPECT(!limitry_guard_enter(backend, &permit) && !permit.admitted);
    char *metrics;
    EXPECT(!limitry_registry_metrics(registry, &metrics));
    EXPECT(strstr(metrics, "limitry_decisions_total{limit=\"adlist\",outcome=\"refused\"} 1\n"));
    EXPECT(strstr(metrics, "{guard=\"backend\",outcome=\"short_circuited\"} 1\n"));
    limitry_text_free(metrics);
    EXPECT(limitry_registry_metrics(NULL, &metrics) == LIMITRY_STATUS_NULL && !metrics);

    limitry_mode mode;
    EXPECT(limitry_registry_reload(registry, "\n[htp]", 6, &error) == LIMITRY_STATUS_BAD_RULE);
    EXPECT(strstr(error.message, "line 2: \"htp\" is unknown"));
    EXPECT(limitry_registry_reload(registry, NULL, 0, NULL) == LIMITRY_STATUS_BAD_RULE);
    EXPECT(!limitry_limit_get_mode(adlist, &mode) && mode == LIMITRY_MODE_ENFORCE);
    EXPECT(limitry_registry_reload(registry, "[http]", 6, &error) == LIMITRY_STATUS_BAD_RULE);
    EXPECT(strstr(error.message, "mode = \"off\""));
    test_unknown_limit_fails(registry);
    EXPECT(!limitry_limit_get_mode(adlist, &mode) && mode == LIMITRY_MODE_OFF);
    limitry_store_health health;
    EXPECT(!limitry_registry_get_store_health(registry, &health) && health.nodes == 0);

    EXPECT(!limitry_registry_close(registry));
    limitry_registry_free(registry);
    limitry_limit_free(adlist);
    limitry_guard_free(backend);
    limitry_clock_free(clock);
    test_watched_file_is_reloaded(argc == 1);
    return report_results();
}
