/* Shared limits from C. Runs under scripts/with-redis.sh. */

#define _POSIX_C_SOURCE 200809L

#include <limitry.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "expect.h"

static const uint64_t SECOND = 1000000000;
static int log_pipe[2];

static void on_log(void *context, limitry_level level, const char *message) {
    bool is_expected = level == LIMITRY_LEVEL_WARNING && strstr(message, "no reply before the timeout");
    if (is_expected && write(*(int *)context, "", 1) != 1) {
        abort();
    }
}

static limitry_decision run_in_event_loop(const limitry_shared *users, limitry_request request) {
    limitry_bell *bell;
    struct pollfd ready = {.events = POLLIN};
    EXPECT(!limitry_bell_new(&bell, NULL) && !limitry_bell_fd(bell, &ready.fd));
    limitry_query *query;
    limitry_decision decision;
    uint64_t sleep_ns, tag = 7;
    size_t count = 1;
    limitry_shared_start(users, &request, &query, &decision);
    while (query && !limitry_query_poll(query, bell, tag, &sleep_ns, &decision) && sleep_ns) {
        if (poll(&ready, 1, (int)(sleep_ns / 1000000 + 1)) > 0) {
            limitry_bell_take(bell, &tag, 1, &count);
        }
    }
    limitry_query_free(query);
    EXPECT(tag == 7 && count == 1);
    limitry_bell_free(bell);
    return decision;
}

static void test_invalid_arguments(const limitry_store *valid_store, const limitry_shared *users) {
    limitry_store *store;
    limitry_shared *shared;
    limitry_query *query;
    limitry_error error;
    limitry_decision decision;
    EXPECT(limitry_store_new("redis://:s3cret@", NULL, &store, &error) == LIMITRY_STATUS_BAD_STORE);
    EXPECT(!store && strstr(error.message, "URL") && !strstr(error.message, "s3cret"));
    EXPECT(limitry_store_new(NULL, NULL, &store, NULL) == LIMITRY_STATUS_NULL);
    limitry_store_settings settings = {.fallback = 9};
    EXPECT(limitry_store_new(getenv("REDIS_URL"), &settings, &store, NULL) ==
           LIMITRY_STATUS_BAD_STORE);
    const char *rules[] = {"token-bucket 1/s", NULL};
    EXPECT(limitry_shared_new(valid_store, "x", rules, 2, &shared, NULL) == LIMITRY_STATUS_NULL);
    EXPECT(limitry_shared_new(valid_store, "x", NULL, 0, &shared, NULL) == LIMITRY_STATUS_BAD_RULE);
    EXPECT(limitry_shared_new(NULL, "x", rules, 1, &shared, NULL) == LIMITRY_STATUS_NULL);
    EXPECT(limitry_shared_check(NULL, limitry_key_text("a"), 1, &decision) == LIMITRY_STATUS_NULL);
    limitry_request request = {99, limitry_key_text("a"), 1, 0};
    EXPECT(limitry_shared_start(users, &request, &query, &decision) == LIMITRY_STATUS_BAD_ARGUMENT);
    EXPECT(!query && !decision.allowed);
    EXPECT(limitry_query_poll(NULL, NULL, 0, NULL, &decision) == LIMITRY_STATUS_NULL);
}

/* Each child must receive its own responses, and must not use the parent's connection. */
static void test_forked_children_share_limit(const limitry_shared *users) {
    const char *rules[] = {"token-bucket 100/day"};
    EXPECT(limitry_shared_set_rules(users, rules, 1, NULL) == LIMITRY_STATUS_OK);
    limitry_decision decision;
    for (int child = 0; child < 3; child++) {
        if (fork() == 0) {
            int admitted_count = 0;
            for (int call = 0; call < 60; call++) {
                limitry_shared_check(users, limitry_key_integer(7), 1, &decision);
                admitted_count += decision.allowed && decision.source == LIMITRY_SOURCE_REDIS;
            }
            _exit(admitted_count);
        }
    }
    int admitted_count = 0, status;
    while (wait(&status) > 0) {
        admitted_count += WEXITSTATUS(status);
    }
    limitry_shared_check(users, limitry_key_integer(7), 1, &decision);
    EXPECT(admitted_count == 100 && !decision.allowed && decision.source == LIMITRY_SOURCE_REDIS);
}

/* Workers that have made no call when Redis stops are still counted as nodes. */
static void test_idle_workers_divide_limit(const char *url, pid_t server) {
    limitry_store_settings settings = {.prefix = "workers"};
    limitry_store *store;
    limitry_shared *users;
    const char *rules[] = {"fixed-window 120/1000days"};
    int start_pipe[2], admitted_count = 0, status;
    EXPECT(!pipe(start_pipe) && !limitry_store_new(url, &settings, &store, NULL));
    EXPECT(!limitry_shared_new(store, "api", rules, 1, &users, NULL));
    for (int worker = 0; worker < 4; worker++) {
        if (fork() == 0) {
            limitry_decision decision;
            close(start_pipe[1]);
            for (int call = (int)read(start_pipe[0], &status, 1); call < 200; call++) {
                limitry_shared_check(users, limitry_key_integer(7), 1, &decision);
                admitted_count += decision.allowed;
            }
            _exit(admitted_count);
        }
    }
    /* A child that execs another program is not counted as a node. */
    pid_t exec_child = fork();
    if (exec_child == 0) {
        close(start_pipe[1]);
        dup2(start_pipe[0], STDIN_FILENO);
        execlp("cat", "cat", (char *)NULL);
        _exit(100);
    }
    poll(NULL, 0, 1000);
    limitry_store_health health = {.nodes = 0};
    for (int attempt = 0; attempt < 1000 && health.nodes != 5; attempt++) {
        poll(NULL, 0, 10);
        limitry_store_get_health(store, &health);
    }
    kill(server, SIGSTOP);
    close(start_pipe[0]);
    close(start_pipe[1]);
    while (wait(&status) > 0) {
        admitted_count += WEXITSTATUS(status);
    }
    kill(server, SIGCONT);
    /* The workers' parent has the fifth share. */
    EXPECT(health.nodes == 5 && admitted_count == 4 * 120 / 5);
    limitry_shared_free(users);
    limitry_store_free(store);
}

static void test_settle_and_check_all_with_local_limit(const limitry_shared *users) {
    limitry_limiter *global_limiter;
    limitry_reservation estimate;
    limitry_decision decision, batch[2];
    limitry_key keys[] = {limitry_key_text("dave"), limitry_key_text("dave")};
    uint64_t granted;
    EXPECT(!limitry_limiter_new("gcra 9/day; gcra 1/day", NULL, &global_limiter, NULL));
    EXPECT(!limitry_reserve(limitry_shared_claim(users, keys[0], 80), 0, &estimate));
    EXPECT(estimate.decision.allowed && !limitry_settle(&estimate, 10) && !limitry_keep(&estimate));
    limitry_claim claims[] = {limitry_shared_claim(users, keys[0], 20),
                              limitry_limiter_claim(global_limiter, 1)};
    EXPECT(!limitry_check_all(claims, 2, &decision) && decision.allowed);
    EXPECT(!limitry_check_all(claims, 2, &decision) && decision.refused_by == 1);
    EXPECT(!limitry_admit(claims[1], &decision) && decision.limit == 1 && decision.retry_after_s);
    EXPECT(!limitry_charge(claims[0], &decision) && decision.remaining == 50);
    EXPECT(!limitry_check_batch(claims[0], keys, NULL, 2, batch) && batch[1].remaining == 48);
    claims[0].tokens = 99;
    EXPECT(!limitry_take_up_to(claims[0], &granted, &decision) && granted == 48);
    limitry_limiter_free(global_limiter);
}

static uint64_t get_redis_balance(const limitry_shared *users) {
    limitry_request peek = {LIMITRY_OPERATION_PEEK, limitry_key_text("carol"), 1, 0};
    limitry_decision decision;
    while (!limitry_shared_run(users, &peek, &decision) &&
           decision.source != LIMITRY_SOURCE_REDIS) {
        poll(NULL, 0, 10);
    }
    return decision.remaining;
}

static void test_child_does_not_sync_inherited_usage(const limitry_store *store,
                                                     const limitry_shared *users) {
    int status;
    bool is_flushed = false;
    if (fork() == 0) {
        get_redis_balance(users);
        _exit(limitry_store_flush(store, 20 * SECOND, &is_flushed) || !is_flushed);
    }
    EXPECT(wait(&status) > 0 && status == 0);
    EXPECT(!limitry_store_flush(store, 20 * SECOND, &is_flushed) && is_flushed);
    /* The balance would be 80 if the child had sent the usage that it inherited. */
    EXPECT(get_redis_balance(users) == 90);
}

int main(int argc, char **argv) {
    (void)argv;
    EXPECT(pipe(log_pipe) == 0 && !limitry_set_logger(on_log, &log_pipe[1]));
    const char *url = getenv("REDIS_URL");
    limitry_store_settings settings = {.prefix = "c", .deadline_ns = SECOND};
    limitry_store *store;
    limitry_shared *users;
    limitry_error error;
    const char *rules[] = {"sliding-window 2/5s", "fixed-window 1000/day"};
    if (limitry_store_new(url, &settings, &store, &error) ||
        limitry_shared_new(store, "adlist", rules, 2, &users, &error)) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    limitry_decision decision;
    limitry_shared_check(users, limitry_key_text("alice"), 1, &decision);
    EXPECT(decision.allowed && decision.remaining == 1 && decision.source == LIMITRY_SOURCE_REDIS);

    limitry_request request = {LIMITRY_OPERATION_CHECK, limitry_key_text("alice"), 1, 0};
    EXPECT(run_in_event_loop(users, request).allowed);
    EXPECT(run_in_event_loop(users, request).verdict == LIMITRY_VERDICT_DENY);
    limitry_query *query;
    limitry_shared_start(users, &request, &query, &decision);
    EXPECT(!query && decision.verdict == LIMITRY_VERDICT_DENY);
    request.operation = LIMITRY_OPERATION_REFUND;
    EXPECT(!limitry_shared_run(users, &request, &decision) && decision.remaining == 1);
    request.operation = LIMITRY_OPERATION_RESET;
    EXPECT(!limitry_shared_start(users, &request, &query, &decision) && query);
    EXPECT(!limitry_query_finish(query, &decision) && decision.remaining == 2);
    limitry_query_free(query);
    test_invalid_arguments(store, users);
    /* Valgrind would report a child's inherited memory as a leak, and change its exit status. */
    if (argc == 1) {
        test_forked_children_share_limit(users);
    }

    const char *daily[] = {"token-bucket 100/day"};
    EXPECT(!limitry_shared_set_rules(users, daily, 1, NULL));
    test_settle_and_check_all_with_local_limit(users);

    pid_t server = (pid_t)atoi(getenv("REDIS_PID"));
    kill(server, SIGSTOP);
    request.operation = LIMITRY_OPERATION_CHECK;
    decision = run_in_event_loop(users, request);
    EXPECT(decision.allowed && decision.source == LIMITRY_SOURCE_FALLBACK);
    struct pollfd logged = {log_pipe[0], POLLIN, 0};
    EXPECT(poll(&logged, 1, 10000) == 1);
    limitry_store_health health;
    EXPECT(!limitry_store_get_health(store, &health) && health.fallback_decisions == 1);
    EXPECT(strstr(health.problem.message, "no reply before the timeout"));
    for (int call = 0; call < 10 && argc == 1; call++) {
        limitry_shared_check(users, limitry_key_text("carol"), 1, &decision);
    }
    bool is_flushed = true;
    EXPECT(!limitry_store_flush(store, SECOND / 100, &is_flushed) && !is_flushed);
    EXPECT(!limitry_store_get_health(store, &health) && health.unsynced_changes > 0);
    kill(server, SIGCONT);
    if (argc == 1) {
        test_child_does_not_sync_inherited_usage(store, users);
        test_idle_workers_divide_limit(url, server);
    }

    if (argc == 1 && fork() == 0) {
        limitry_store_close(store);
        limitry_shared_check(users, limitry_key_text("bob"), 1, &decision);
        _exit(decision.source != LIMITRY_SOURCE_FALLBACK);
    }
    int status = 0;
    EXPECT((wait(&status) > 0) == (argc == 1) && status == 0);
    EXPECT(!limitry_store_flush(store, 20 * SECOND, &is_flushed) && is_flushed);
    EXPECT(!limitry_store_close(store));
    limitry_store_free(store);
    limitry_shared_check(users, limitry_key_text("bob"), 1, &decision);
    EXPECT(decision.allowed && decision.source == LIMITRY_SOURCE_FALLBACK);
    limitry_shared_free(users);
    return report_results();
}
