/* Forked processes share a host file, and the permits of a killed process expire. The file also
 * works under a wrong wall clock and on other file systems, for which this program has mocks. */

#define _GNU_SOURCE

#include <limitry.h>

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "expect.h"

enum { WORKER_COUNT = 4 };

static char path[] = "/tmp/limitry-host-XXXXXX";

static limitry_limit *open_limit(const char *name, const char *rule) {
    limitry_limit_settings settings = {.host_path = path, .max_keys = 1000};
    limitry_limit *limit = NULL;
    EXPECT(limitry_limit_new(name, rule, &settings, &limit, NULL) == LIMITRY_STATUS_OK);
    return limit;
}

static limitry_claim create_claim(const limitry_limit *limit) {
    return limitry_limit_claim(limit, limitry_key_text("alice"), 1);
}

static void sleep_ms(long duration_ms) {
    nanosleep(&(struct timespec){0, duration_ms * 1000000}, NULL);
}

static void test_workers_share_one_limit(void) {
    limitry_limit *limit = open_limit("rate", "sliding-window 200/day");
    int total = 0, status;
    for (int worker = 0; worker < WORKER_COUNT; worker++) {
        if (fork() == 0) {
            int admitted_count = 0;
            for (int call = 0; call < 200; call++) {
                admitted_count += limitry_allow(create_claim(limit));
            }
            _exit(admitted_count);
        }
    }
    while (wait(&status) > 0) {
        total += WEXITSTATUS(status);
    }
    EXPECT(total == 200);
    limitry_limit_free(limit);
}

static bool try_enter(const limitry_limit *limit, limitry_permit *permit) {
    limitry_decision decision;
    limitry_enter(create_claim(limit), permit, &decision);
    return decision.allowed;
}

static void test_permits_of_killed_worker_expire(void) {
    limitry_limit *limit = open_limit("calls", "in-flight 2 hold 600ms");
    limitry_permit parent_permit, other_permit;
    int ready_pipe[2];
    char has_entered = 0;
    EXPECT(pipe(ready_pipe) == 0);
    pid_t worker = fork();
    if (worker == 0) {
        has_entered = try_enter(limit, &other_permit);
        _exit(write(ready_pipe[1], &has_entered, 1) == 1 && pause());
    }
    EXPECT(read(ready_pipe[0], &has_entered, 1) == 1 && has_entered &&
           try_enter(limit, &parent_permit));
    /* A child does not release its parent's permit. */
    if (fork() == 0) {
        _exit(limitry_leave(&parent_permit, LIMITRY_OUTCOME_SUCCESS, NULL));
    }
    wait(NULL);
    sleep_ms(900);
    EXPECT(!try_enter(limit, &other_permit));
    kill(worker, SIGKILL);
    wait(NULL);
    sleep_ms(650);
    EXPECT(try_enter(limit, &other_permit) && !limitry_allow(create_claim(limit)));
    limitry_leave(&parent_permit, LIMITRY_OUTCOME_SUCCESS, NULL);
    limitry_leave(&other_permit, LIMITRY_OUTCOME_SUCCESS, NULL);
    EXPECT(limitry_allow(create_claim(limit)));
    limitry_limit_free(limit);
}

/* Runs `test` in a process that has not used the library yet, and counts its failures here. */
static void run_in_child(void (*test)(void)) {
    int status = -1;
    fflush(stdout);
    if (fork() == 0) {
        failed_count = 0;
        test();
        fflush(stdout);
        _exit(failed_count != 0);
    }
    EXPECT(wait(&status) > 0 && status == 0);
}

enum { HOUR = 3600, DAY = 24 * HOUR, JANUARY_15_2027 = 1799971200 };

/* `skipped_seconds` advances the wall clock and the boot clock. `wall_clock_offset_seconds`
 * shifts only the wall clock. */
static long skipped_seconds, wall_clock_offset_seconds;

int clock_gettime(clockid_t clock, struct timespec *time) {
    const int result = (int)syscall(SYS_clock_gettime, clock, time);
    if (clock == CLOCK_REALTIME) {
        time->tv_sec += skipped_seconds + wall_clock_offset_seconds;
    } else if (clock == CLOCK_BOOTTIME) {
        time->tv_sec += skipped_seconds;
    }
    return result;
}

/* The correct UTC time of day at which a scenario starts, and the wall clock's error in the
 * scenario's first process. */
static long start_seconds, clock_error_seconds;

static const struct {
    const char *rule;
    /* The UTC time of day at which the rule's window ends. */
    long day_end_seconds;
} WINDOWS[] = {{"fixed-window 10/day", 0}, {"fixed-window 10/day zone America/New_York", 5 * HOUR}};

static limitry_decision check_n(const limitry_limit *limit, uint64_t cost) {
    limitry_decision decision;
    limitry_check(limitry_limit_claim(limit, limitry_key_text("alice"), cost), &decision);
    return decision;
}

static bool has_wait(const limitry_limit *limit, long seconds) {
    return labs((long)(check_n(limit, 1).wait_ns / 1000000000) - seconds) < 600;
}

static limitry_limit *windows[2], *bucket;

static void open_limits(void) {
    for (int i = 0; i < 2; i++) {
        windows[i] = open_limit(WINDOWS[i].rule, WINDOWS[i].rule);
    }
    bucket = open_limit("bucket", "token-bucket 1/h burst 10");
}

static void exhaust_limits_with_wrong_clock(void) {
    wall_clock_offset_seconds += clock_error_seconds;
    open_limits();
    EXPECT(check_n(windows[0], 10).allowed && check_n(windows[1], 10).allowed);
    EXPECT(check_n(bucket, 10).allowed);
    wall_clock_offset_seconds -= clock_error_seconds;
}

static void expect_correct_windows_and_no_new_tokens(void) {
    EXPECT(has_wait(bucket, HOUR));
    for (int i = 0; i < 2; i++) {
        EXPECT(has_wait(windows[i], (WINDOWS[i].day_end_seconds - start_seconds + DAY) % DAY));
    }
}

static void check_in_a_later_process(void) {
    open_limits();
    expect_correct_windows_and_no_new_tokens();
}

static void check_after_midnight(void) {
    skipped_seconds += DAY - start_seconds + 60;
    open_limits();
    EXPECT(check_n(windows[0], 10).allowed && has_wait(windows[0], DAY));
}

static void check_in_the_same_process(void) {
    exhaust_limits_with_wrong_clock();
    skipped_seconds += 2;
    sleep_ms(5);
    expect_correct_windows_and_no_new_tokens();
}

static void test_wrong_wall_clock_is_corrected(void) {
    /* In the second scenario, the clock is wrong across midnight. */
    const long scenarios[][2] = {
        {15 * HOUR, -6 * HOUR}, {3 * HOUR, -6 * HOUR}, {21 * HOUR, 6 * HOUR}};
    for (int i = 0; i < 3; i++) {
        struct timespec now;
        start_seconds = scenarios[i][0];
        clock_error_seconds = scenarios[i][1];
        clock_gettime(CLOCK_REALTIME, &now);
        wall_clock_offset_seconds += JANUARY_15_2027 + start_seconds - now.tv_sec;

        EXPECT(truncate(path, 0) == 0);
        run_in_child(exhaust_limits_with_wrong_clock);
        run_in_child(check_in_a_later_process);
        /* A reboot makes the header's fourth cell, which anchors the file's time, invalid. */
        const int file = open(path, O_WRONLY);
        EXPECT(pwrite(file, "reboot", 6, 48) == 6 && close(file) == 0);
        run_in_child(check_in_a_later_process);
        run_in_child(check_after_midnight);

        EXPECT(truncate(path, 0) == 0);
        run_in_child(check_in_the_same_process);
    }
    wall_clock_offset_seconds = 0;
}

#ifdef __GLIBC__
/* From linux/magic.h and linux/fs.h. */
static const unsigned BTRFS_MAGIC = 0x9123683e, GET_FLAGS = 0x80086601, SET_FLAGS = 0x40086602;
enum { NO_COPY_ON_WRITE = 0x800000 };

static enum { REAL, EXT3, PROTECTED_REGULAR, BTRFS } file_system;
static int btrfs_flags;

int fallocate(int file, int mode, off_t offset, off_t length) {
    if (file_system == EXT3) {
        errno = EOPNOTSUPP;
        return -1;
    }
    return (int)syscall(SYS_fallocate, file, mode, offset, length);
}

int open64(const char *name, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    const int mode = flags & O_CREAT ? va_arg(arguments, int) : 0;
    va_end(arguments);
    if (file_system == PROTECTED_REGULAR && flags & O_CREAT && access(name, F_OK) == 0) {
        errno = EACCES;
        return -1;
    }
    return (int)syscall(SYS_openat, AT_FDCWD, name, flags, mode);
}

int fstatfs(int file, struct statfs *description) {
    const int result = (int)syscall(SYS_fstatfs, file, description);
    description->f_type = file_system == BTRFS ? BTRFS_MAGIC : description->f_type;
    return result;
}

int ioctl(int file, unsigned long request, int *flags) {
    struct stat status;
    if (file_system != BTRFS || (request != GET_FLAGS && request != SET_FLAGS)) {
        return (int)syscall(SYS_ioctl, file, request, flags);
    }
    /* Btrfs ignores the flag on a file that has data. */
    if (request == SET_FLAGS && fstat(file, &status) == 0 && status.st_size == 0) {
        btrfs_flags = *flags;
    }
    *flags = btrfs_flags;
    return 0;
}

static void check_limit_on_file_system(void) {
    struct stat status;
    EXPECT(truncate(path, 0) == 0);
    const limitry_limit *first = open_limit("a", "gcra 10/day"),
                        *second = open_limit("a", "gcra 10/day");
    EXPECT(check_n(first, 10).allowed && !check_n(second, 1).allowed);
    EXPECT(stat(path, &status) == 0 && status.st_blocks * 512 >= status.st_size);
    EXPECT(file_system != BTRFS || btrfs_flags == NO_COPY_ON_WRITE);
}

static void test_other_file_systems(void) {
    for (file_system = EXT3; file_system <= BTRFS; file_system++) {
        run_in_child(check_limit_on_file_system);
    }
    file_system = REAL;
}
#endif

static void test_file_without_permission_is_system_error(void) {
    limitry_limit_settings settings = {.host_path = path};
    limitry_limit *limit;
    limitry_registry *registry;
    limitry_error error;
    char rules[100];
    const size_t length = (size_t)snprintf(rules, sizeof rules, "host.path = '%s'", path);
    EXPECT(chmod(path, 0) == 0 && (getuid() != 0 || setuid(65534) == 0));
    EXPECT(limitry_limit_new("a", "gcra 1/s", &settings, &limit, &error) == LIMITRY_STATUS_SYSTEM &&
           strstr(error.message, "Permission denied"));
    EXPECT(limitry_registry_new(rules, length, NULL, &registry, NULL) == LIMITRY_STATUS_SYSTEM);
    EXPECT(limitry_registry_watch(path, &registry, NULL) == LIMITRY_STATUS_SYSTEM);
}

int main(void) {
    close(mkstemp(path));
    test_wrong_wall_clock_is_corrected();
#ifdef __GLIBC__
    test_other_file_systems();
#endif
    EXPECT(truncate(path, 0) == 0);
    test_workers_share_one_limit();
    test_permits_of_killed_worker_expire();
    run_in_child(test_file_without_permission_is_system_error);
    unlink(path);
    return report_results();
}
