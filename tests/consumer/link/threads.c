/* A plugin that starts the kind of limitry background thread that the environment variable THREAD
 * names, and then returns. The plugin frees every handle, unless LEAK is set. */

#include <limitry.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <threads.h>

static uint32_t return_success(void *context, const limitry_call *call) {
    (void)context, (void)call;
    return LIMITRY_OUTCOME_SUCCESS;
}

static const char *get_rules(const char *thread) {
    if (strcmp(thread, "leases") == 0) {
        return "host = { path = 'limits', max_keys = 100 }\nlimit.a.rules = 'in-flight 1 hold 900ms'";
    }
    if (strcmp(thread, "redis") == 0) {
        return "redis.url = 'unix:///nowhere/redis.sock'\nlimit.a.rules = 'in-flight 9 hold 900ms'";
    }
    return "limit.a.rules = 'in-flight 1'\nguard.a.timeout = '1min'";
}

static int use_limitry(void *unused) {
    (void)unused;
    const char *thread = getenv("THREAD");
    FILE *file = fopen("rules.toml", "w");
    limitry_registry *registry;
    limitry_limit *limit;
    limitry_guard *guard;
    limitry_permit permit;
    limitry_decision decision;
    limitry_error error;
    if (!thread || !file || fputs(get_rules(thread), file) < 0 || fclose(file)) {
        return 1;
    }
    const char *rules = get_rules(thread);
    if ((strcmp(thread, "watcher") == 0
             ? limitry_registry_watch("rules.toml", &registry, &error)
             : limitry_registry_new(rules, strlen(rules), NULL, &registry, &error)) ||
        limitry_registry_limit(registry, "a", &limit, &error) ||
        limitry_registry_guard(registry, "a", &guard, &error)) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    limitry_enter(limitry_limit_claim(limit, limitry_key_text("alice"), 1), &permit, &decision);
    limitry_leave(&permit, LIMITRY_OUTCOME_SUCCESS, NULL);
    if (strcmp(thread, "guard") == 0) {
        limitry_pending *pending;
        limitry_outcome outcome;
        limitry_guard_submit(guard, return_success, NULL, NULL, &pending);
        limitry_pending_collect(pending, &outcome);
        limitry_pending_free(pending);
    }
    if (!getenv("LEAK")) {
        limitry_guard_free(guard);
        limitry_limit_free(limit);
        limitry_registry_free(registry);
    }
    return 0;
}

/* Uses limitry on a separate thread, because glibc does not unload a library while a live thread
 * has one of that library's thread-local destructors. */
int main(void) {
    thrd_t thread;
    int result = 1;
    return thrd_create(&thread, use_limitry, NULL) != thrd_success ||
           thrd_join(thread, &result) != thrd_success || result;
}
