/* A child that is forked while other threads are checking still makes decisions and frees
 * memory. The child does not run work that its parent submitted, and has the current rules from
 * its first call. */

#define _POSIX_C_SOURCE 200809L

#include <limitry.h>

#include <pthread.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "expect.h"

enum { THREAD_COUNT = 3, FORK_COUNT = 20, PARENT_KEY_COUNT = 30000, CHILD_KEY_COUNT = 50000 };

static limitry_keyed *keyed;
static int is_stopping;

static bool is_key_allowed(limitry_key key) {
    limitry_decision decision;
    return limitry_keyed_check(keyed, key, 1, &decision) == LIMITRY_STATUS_OK && decision.allowed;
}

/* Keeps the table growing and rebuilding, so that a fork interrupts threads during those
 * operations. Also changes the rule if `changes_rules` is not NULL. */
static void *churn_table(void *changes_rules) {
    for (uint64_t call = 0; !__atomic_load_n(&is_stopping, __ATOMIC_RELAXED); call++) {
        is_key_allowed(limitry_key_integer(call % PARENT_KEY_COUNT));
        if (changes_rules && call % 5000 == 0) {
            limitry_keyed_set_rule(
                keyed, call % 10000 ? "token-bucket 1/day" : "token-bucket 1/2days", NULL);
        }
    }
    return NULL;
}

static int run_child(void) {
    alarm(60);
    int admitted_count = is_key_allowed(limitry_key_text("drained"));
    for (uint64_t call = 0; call < 2 * CHILD_KEY_COUNT; call++) {
        admitted_count += is_key_allowed(limitry_key_integer(PARENT_KEY_COUNT + call / 2));
    }
    size_t bytes_before_reset, bytes_after_reset;
    limitry_keyed_memory_bytes(keyed, &bytes_before_reset);
    limitry_keyed_reset_all(keyed);
    limitry_keyed_memory_bytes(keyed, &bytes_after_reset);
    if (admitted_count != CHILD_KEY_COUNT) {
        return 1;
    }
    return bytes_after_reset + 16 * CHILD_KEY_COUNT > bytes_before_reset ? 2 : 0;
}

static int run_count;

static uint32_t count_run(void *pipe, const limitry_call *call) {
    char byte;
    (void)call;
    __atomic_add_fetch(&run_count, 1, __ATOMIC_SEQ_CST);
    return pipe && read(*(int *)pipe, &byte, 1) != 1 ? LIMITRY_OUTCOME_FAILURE
                                                     : LIMITRY_OUTCOME_SUCCESS;
}

static bool collect_is_success(limitry_pending *pending) {
    limitry_outcome outcome;
    limitry_pending_collect(pending, &outcome);
    limitry_pending_free(pending);
    return outcome == LIMITRY_OUTCOME_SUCCESS;
}

static void test_child_does_not_run_work_submitted_by_parent(void) {
    limitry_guard_settings settings;
    limitry_guard_default_settings(&settings);
    settings.max_concurrent = 1;
    settings.queue = 2;
    settings.timeout_ns = 0;
    limitry_guard *guard;
    limitry_pending *running, *queued, *child_work;
    int unblock_pipe[2], status = -1;
    EXPECT(pipe(unblock_pipe) == 0 &&
           limitry_guard_new(&settings, NULL, NULL, &guard, NULL) == LIMITRY_STATUS_OK);
    limitry_guard_submit(guard, count_run, NULL, unblock_pipe, &running);
    limitry_guard_submit(guard, count_run, NULL, NULL, &queued);
    while (!__atomic_load_n(&run_count, __ATOMIC_SEQ_CST)) {
    }
    if (fork() == 0) {
        alarm(60);
        limitry_snapshot snapshot;
        limitry_guard_submit(guard, count_run, NULL, NULL, &child_work);
        _exit(!(collect_is_success(child_work) && run_count == 2 &&
                !limitry_guard_snapshot(guard, &snapshot) && snapshot.in_flight == 0));
    }
    EXPECT(wait(&status) > 0 && status == 0);
    EXPECT(write(unblock_pipe[1], "", 1) == 1 && collect_is_success(running) &&
           collect_is_success(queued));
    limitry_guard_free(guard);
}

static limitry_limit *watched_limit;

static void *count_admissions(void *count) {
    for (int call = 0; call < 100; call++) {
        *(int *)count +=
            limitry_allow(limitry_limit_claim(watched_limit, limitry_key_text("mallory"), 1));
    }
    return NULL;
}

/* Writes `text` to the rules file with a modification time `age_seconds` in the past, forks a
 * worker with several threads, and returns whether any of its calls were admitted. */
static bool is_admitted_in_a_new_worker(int file, const char *text, time_t age_seconds) {
    const struct timespec modified = {time(NULL) - age_seconds, 0};
    int status = -1;
    EXPECT(ftruncate(file, 0) == 0 && lseek(file, 0, SEEK_SET) == 0 &&
           dprintf(file, "%s", text) > 0);
    EXPECT(age_seconds == 0 || futimens(file, (struct timespec[]){modified, modified}) == 0);
    if (fork() == 0) {
        alarm(60);
        pthread_t threads[THREAD_COUNT];
        int counts[THREAD_COUNT] = {0}, total = 0;
        for (int i = 0; i < THREAD_COUNT; i++) {
            pthread_create(&threads[i], NULL, count_admissions, &counts[i]);
        }
        for (int i = 0; i < THREAD_COUNT; i++) {
            pthread_join(threads[i], NULL);
            total += counts[i];
        }
        _exit(total != 0);
    }
    EXPECT(wait(&status) > 0 && WIFEXITED(status));
    return status != 0;
}

static void test_forked_worker_has_current_guard_settings(void) {
    char path[] = "/tmp/limitry-rules-XXXXXX";
    limitry_registry *registry;
    limitry_guard *guard;
    int file = mkstemp(path), status = -1;
    EXPECT(dprintf(file, "[guard.vendor]\nforce_open = false\n") > 0);
    EXPECT(limitry_registry_watch(path, &registry, NULL) == LIMITRY_STATUS_OK &&
           limitry_registry_guard(registry, "vendor", &guard, NULL) == LIMITRY_STATUS_OK);
    fflush(stdout);
    if (fork() == 0) {
        alarm(60);
        /* The child has no watcher until its first call. */
        EXPECT(ftruncate(file, 0) == 0 && lseek(file, 0, SEEK_SET) == 0 &&
               dprintf(file, "[guard.vendor]\nforce_open = true\n") > 0);
        limitry_pending *pending;
        limitry_guard_submit(guard, count_run, NULL, NULL, &pending);
        _exit(collect_is_success(pending));
    }
    EXPECT(wait(&status) > 0 && status == 0);
    limitry_guard_free(guard);
    limitry_registry_free(registry);
    close(file);
    unlink(path);
}

static void test_worker_forked_from_daemon_has_current_rules(void) {
    char path[] = "/tmp/limitry-rules-XXXXXX";
    limitry_registry *registry;
    int file = mkstemp(path), status = -1;
    EXPECT(dprintf(file, "[limit.a]\nrules = 'gcra 1M/s'\nmode = 'off'\nblocked = "
                         "['mallory']\nmax_keys = 99\n") > 0);
    EXPECT(limitry_registry_watch(path, &registry, NULL) == LIMITRY_STATUS_OK &&
           limitry_registry_limit(registry, "a", &watched_limit, NULL) == LIMITRY_STATUS_OK);
    fflush(stdout);
    /* The daemon makes no call, so it has no watcher. */
    const pid_t daemon = fork();
    if (daemon == 0) {
        const char *blocked =
            "[limit.a]\nrules = 'gcra 1M/s'\nblocked = ['mallory']\nmax_keys = 99\n";
        const char *truncated = "[limit.a]\nrules = 'gcra 1M/s'\nblocked = ['mallory']\n";
        EXPECT(!is_admitted_in_a_new_worker(file, blocked, 3600));
        EXPECT(!is_admitted_in_a_new_worker(file, blocked, 0));
        /* A file that has lost its last line may be half written, unless it is old. */
        EXPECT(!is_admitted_in_a_new_worker(file, truncated, 3600));
        EXPECT(is_admitted_in_a_new_worker(file, truncated, 1));
        fflush(stdout);
        _exit(failed_count != 0);
    }
    EXPECT(waitpid(daemon, &status, 0) == daemon && status == 0);
    limitry_limit_free(watched_limit);
    limitry_registry_free(registry);
    close(file);
    unlink(path);
}

static limitry_limit *changing_limit;
static int is_done_changing;

static void *change_rules(void *argument) {
    while (!__atomic_load_n(&is_done_changing, __ATOMIC_RELAXED)) {
        limitry_limit_set_rules(changing_limit, NULL, "fixed-window 10/s", NULL);
    }
    return argument;
}

/* Keeps the earlier rules pinned, so that a change waits for its readers. */
static void *read_mode(void *argument) {
    limitry_mode mode;
    while (!__atomic_load_n(&is_done_changing, __ATOMIC_RELAXED)) {
        limitry_limit_get_mode(changing_limit, &mode);
    }
    return argument;
}

static void test_child_forked_during_a_change_can_change_the_rules(void) {
    EXPECT(!limitry_limit_new("api", "fixed-window 5/s", NULL, &changing_limit, NULL));
    pthread_t threads[THREAD_COUNT + 1];
    for (int i = 0; i <= THREAD_COUNT; i++) {
        pthread_create(&threads[i], NULL, i == 0 ? change_rules : read_mode, NULL);
    }
    int status = 0;
    for (int i = 0; i < 100 && status == 0; i++) {
        nanosleep(&(struct timespec){.tv_nsec = 200000}, NULL);
        if (fork() == 0) {
            alarm(20);
            _exit((int)limitry_limit_set_rules(changing_limit, NULL, "fixed-window 7/s", NULL));
        }
        wait(&status);
    }
    EXPECT(status == 0);
    __atomic_store_n(&is_done_changing, 1, __ATOMIC_RELAXED);
    for (int i = 0; i <= THREAD_COUNT; i++) {
        pthread_join(threads[i], NULL);
    }
    limitry_limit_free(changing_limit);
}

int main(int argc, char **argv) {
    (void)argv;
    /* An argument means that the test runs under QEMU, which cannot start a thread in the forked
     * child of a multithreaded process. */
    if (argc == 1) {
        test_child_does_not_run_work_submitted_by_parent();
        test_worker_forked_from_daemon_has_current_rules();
        test_forked_worker_has_current_guard_settings();
        test_child_forked_during_a_change_can_change_the_rules();
    }
    EXPECT(limitry_keyed_new("token-bucket 1/day", NULL, &keyed, NULL) == LIMITRY_STATUS_OK);
    EXPECT(is_key_allowed(limitry_key_text("drained")));
    pthread_t threads[THREAD_COUNT];
    for (int i = 0; i < THREAD_COUNT; i++) {
        pthread_create(&threads[i], NULL, churn_table, i == 0 ? keyed : NULL);
    }
    for (int i = 0; i < FORK_COUNT; i++) {
        pid_t child_pid = fork();
        if (child_pid == 0) {
            _exit(run_child());
        }
        int status = -1;
        EXPECT(waitpid(child_pid, &status, 0) == child_pid && status == 0);
    }
    __atomic_store_n(&is_stopping, 1, __ATOMIC_RELAXED);
    for (int i = 0; i < THREAD_COUNT; i++) {
        pthread_join(threads[i], NULL);
    }
    /* The children consumed tokens only from their own copies. */
    EXPECT(is_key_allowed(limitry_key_integer(PARENT_KEY_COUNT)));
    limitry_keyed_free(keyed);
    return report_results();
}
