/* The library's threads receive none of the program's signals, and a forked child frees memory
 * even if `membarrier` is unregistered or denied. Runs under scripts/with-redis.sh, on Linux. */

#define _GNU_SOURCE

#include <limitry.h>

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <linux/membarrier.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "expect.h"

static long (*real_syscall)(long, ...);
static pid_t registered_pid;
static bool denies_membarrier;

/* Simulates a kernel on which a registration for `membarrier` does not survive `fork`. */
long syscall(long number, ...) {
    long arguments[6];
    va_list list;
    va_start(list, number);
    for (int i = 0; i < 6; i++) {
        arguments[i] = va_arg(list, long);
    }
    va_end(list);
    if (number == SYS_membarrier) {
        if ((int)arguments[0] == MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) {
            registered_pid = getpid();
        }
        if (denies_membarrier || registered_pid != getpid()) {
            errno = EPERM;
            return -1;
        }
    }
    return real_syscall(number, arguments[0], arguments[1], arguments[2], arguments[3],
                        arguments[4], arguments[5]);
}

static bool passes_in_child(bool (*test)(void)) {
    int status = -1;
    if (fork() == 0) {
        alarm(60);
        _exit(!test());
    }
    return wait(&status) > 0 && status == 0;
}

static bool test_memory_is_freed(void) {
    limitry_keyed *keyed;
    limitry_decision decision;
    size_t bytes_before_reset, bytes_after_reset;
    limitry_keyed_new("token-bucket 1/day", NULL, &keyed, NULL);
    for (uint64_t key = 0; key < 50000; key++) {
        limitry_keyed_check(keyed, limitry_key_integer(key), 1, &decision);
    }
    limitry_keyed_memory_bytes(keyed, &bytes_before_reset);
    limitry_keyed_reset_all(keyed);
    limitry_keyed_memory_bytes(keyed, &bytes_after_reset);
    limitry_keyed_free(keyed);
    return bytes_after_reset < bytes_before_reset / 4;
}

static bool test_child_registers_and_frees_memory(void) {
    return registered_pid == getpid() && test_memory_is_freed();
}

/* Returns the number of threads that do not block `signal`, or -1 if the process has fewer than
 * two threads. */
static int count_threads_not_blocking(int signal) {
    int thread_count = 0, unblocked_count = 0;
    DIR *tasks = opendir("/proc/self/task");
    for (struct dirent *task; (task = readdir(tasks));) {
        char line[300];
        snprintf(line, sizeof line, "/proc/self/task/%s/status", task->d_name);
        FILE *status = task->d_name[0] == '.' ? NULL : fopen(line, "r");
        for (unsigned long long mask; status && fgets(line, sizeof line, status);) {
            if (sscanf(line, "SigBlk: %llx", &mask) == 1) {
                thread_count++;
                unblocked_count += !(mask >> (signal - 1) & 1);
            }
        }
        if (status) {
            fclose(status);
        }
    }
    closedir(tasks);
    return thread_count < 2 ? -1 : unblocked_count;
}

static bool program_receives_signal(void) {
    sigset_t hangup;
    struct signalfd_siginfo received;
    sigemptyset(&hangup);
    sigaddset(&hangup, SIGHUP);
    sigprocmask(SIG_BLOCK, &hangup, NULL);
    const int signal_fd = signalfd(-1, &hangup, 0);
    kill(getpid(), SIGHUP);
    /* The library has not changed this thread's mask, so only this thread has the other signals
     * unblocked. */
    return count_threads_not_blocking(SIGTERM) == 1 && count_threads_not_blocking(SIGRTMAX) == 1 &&
           read(signal_fd, &received, sizeof received) > 0 && received.ssi_signo == SIGHUP;
}

static bool test_signals_with_file_watcher(void) {
    char path[] = "/tmp/limitry-rules-XXXXXX";
    limitry_registry *registry;
    const bool is_watching = write(mkstemp(path), "[limit]\n", 8) == 8 &&
                             limitry_registry_watch(path, &registry, NULL) == LIMITRY_STATUS_OK;
    unlink(path);
    /* A new thread has every signal blocked until it first runs. */
    usleep(50000);
    return is_watching && program_receives_signal();
}

static bool test_signals_with_store(void) {
    limitry_store *store;
    return limitry_store_new(getenv("REDIS_URL"), NULL, &store, NULL) == LIMITRY_STATUS_OK &&
           program_receives_signal();
}

static uint32_t succeed_if_sigsegv_is_unblocked(void *context, const limitry_call *call) {
    sigset_t blocked;
    (void)context;
    (void)call;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    return sigismember(&blocked, SIGSEGV) ? LIMITRY_OUTCOME_FAILURE : LIMITRY_OUTCOME_SUCCESS;
}

static bool test_signals_with_thread_pool(void) {
    limitry_guard_settings settings;
    limitry_guard *guard;
    limitry_pending *pending;
    limitry_outcome outcome;
    limitry_guard_default_settings(&settings);
    settings.timeout_ns = 0;
    limitry_guard_new(&settings, NULL, NULL, &guard, NULL);
    limitry_guard_submit(guard, succeed_if_sigsegv_is_unblocked, NULL, NULL, &pending);
    limitry_pending_collect(pending, &outcome);
    return outcome == LIMITRY_OUTCOME_SUCCESS && program_receives_signal();
}

int main(void) {
    *(void **)&real_syscall = dlsym(RTLD_NEXT, "syscall");
    EXPECT(passes_in_child(test_signals_with_file_watcher));
    EXPECT(passes_in_child(test_signals_with_store));
    EXPECT(passes_in_child(test_signals_with_thread_pool));

    EXPECT(test_memory_is_freed() && registered_pid == getpid());
    EXPECT(passes_in_child(test_child_registers_and_frees_memory));
    denies_membarrier = true;
    EXPECT(passes_in_child(test_memory_is_freed));
    return report_results();
}
