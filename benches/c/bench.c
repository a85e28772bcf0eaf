/* A benchmark program: bench WHO FEATURE RULE MAX_KEYS REQUESTS_FILE
 *
 * benches/src/contender.rs defines the protocol on stdin and stdout.
 *
 * This file is compiled as C, and again as C++, where it calls limitry.hpp or folly. For the
 * feature `many`, MAX_KEYS is the number of limiters. */

#define _POSIX_C_SOURCE 200809L

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { BATCH_SIZE = 32, MAX_THREADS = 64, EXHAUSTING_COST = 200000000 };

/* The contents of REQUESTS_FILE: one key per line, each of key_length bytes. */
static char *request_lines;
static size_t request_count, key_length, limiter_count = 1;
static uint32_t *limiter_indexes;

static const char *get_request(size_t index) { return request_lines + index * (key_length + 1); }

#ifdef BENCH_FOLLY
#include "folly.hpp"
#else
#define FEATURES(each)                                                                             \
    each(one) each(keyed) each(batch) each(two) each(peek) each(wait) each(fresh) each(many)       \
        each(named) each(admit) each(breaker) each(guard) each(shared) each(whole_one)             \
            each(whole_keyed)
#define SECOND_RULE "; token-bucket 1/h burst 100000000"
static uint64_t new_key_count;
static uint64_t generate_new_key(void) { return ++new_key_count * 0x9e3779b97f4a7c15ULL; }
#ifdef __cplusplus
#include "calls.hpp"
#else
#include "calls.h"
#endif
#endif

typedef struct {
    size_t first_call, count, admitted_count;
    /* Receives the latency of each call, or is NULL. */
    uint32_t *latencies_ns;
    long long start_ns, end_ns;
} thread_job;

static long long get_monotonic_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static size_t call_count;

/* Each feature has a loop of its own, so that its call is inlined there as in a user's code. */
#define DEFINE_LOOP(name)                                                                          \
    static size_t loop_##name(size_t first_call, size_t count) {                                   \
        size_t admitted_count = 0;                                                                 \
        for (size_t i = first_call % call_count; count > 0; count--) {                             \
            admitted_count += call_##name(i);                                                      \
            i = i + 1 == call_count ? 0 : i + 1;                                                   \
        }                                                                                          \
        return admitted_count;                                                                     \
    }
FEATURES(DEFINE_LOOP)

static size_t (*loop)(size_t first_call, size_t count);
static pthread_barrier_t barrier;

static void *run_job(void *argument) {
    thread_job *job = (thread_job *)argument;
    pthread_barrier_wait(&barrier);
    job->start_ns = get_monotonic_ns();
    size_t admitted_count = 0;
    if (job->latencies_ns) {
        for (size_t i = 0; i < job->count; i++) {
            const long long call_start_ns = get_monotonic_ns();
            admitted_count += loop(job->first_call + i, 1);
            job->latencies_ns[i] = (uint32_t)(get_monotonic_ns() - call_start_ns);
        }
    } else {
        admitted_count = loop(job->first_call, job->count);
    }
    job->end_ns = get_monotonic_ns();
    job->admitted_count = admitted_count;
    return NULL;
}

static int compare_latencies(const void *a, const void *b) {
    const uint32_t left = *(const uint32_t *)a;
    const uint32_t right = *(const uint32_t *)b;
    return (left > right) - (left < right);
}

static void run_measurement(size_t thread_count, size_t first_call, size_t count,
                            bool measures_tail) {
    thread_job jobs[MAX_THREADS];
    pthread_t threads[MAX_THREADS];
    uint32_t *latencies_ns =
        measures_tail ? (uint32_t *)calloc(thread_count * count, sizeof *latencies_ns) : NULL;
    pthread_barrier_init(&barrier, NULL, (unsigned)thread_count);
    for (size_t i = thread_count; i-- > 0;) {
        const thread_job next = {first_call + i * call_count / thread_count,     count, 0,
                                 latencies_ns ? latencies_ns + i * count : NULL, 0,     0};
        jobs[i] = next;
        if (i > 0 && pthread_create(&threads[i], NULL, run_job, &jobs[i]) != 0) {
            abort();
        }
    }
    run_job(jobs);
    for (size_t i = 1; i < thread_count; i++) {
        pthread_join(threads[i], NULL);
        jobs->start_ns = jobs[i].start_ns < jobs->start_ns ? jobs[i].start_ns : jobs->start_ns;
        jobs->end_ns = jobs[i].end_ns > jobs->end_ns ? jobs[i].end_ns : jobs->end_ns;
        jobs->admitted_count += jobs[i].admitted_count;
    }
    pthread_barrier_destroy(&barrier);
    if (latencies_ns) {
        qsort(latencies_ns, thread_count * count, sizeof *latencies_ns, compare_latencies);
    }
    const unsigned tail_latency_ns =
        latencies_ns ? latencies_ns[thread_count * count * 999 / 1000] : 0;
    printf("%lld %zu %u\n", jobs->end_ns - jobs->start_ns, jobs->admitted_count, tail_latency_ns);
    free(latencies_ns);
}

static void read_requests(const char *path) {
    FILE *file = fopen(path, "r");
    size_t capacity = 0;
    const ssize_t size = file ? getdelim(&request_lines, &capacity, '\0', file) : -1;
    if (size <= 0) {
        abort();
    }
    key_length = strcspn(request_lines, "\n");
    request_count = (size_t)size / (key_length + 1);
    limiter_indexes = (uint32_t *)calloc(request_count, sizeof *limiter_indexes);
    for (size_t i = 0; i < request_count; i++) {
        limiter_indexes[i] =
            (uint32_t)(strtoull(get_request(i) + key_length - 16, NULL, 16) % limiter_count);
    }
}

int main(int argc, char **argv) {
    if (argc != 6) {
        return 2;
    }
    const char *feature = argv[2];
#define SELECT_LOOP(name) loop = strcmp(feature, #name) == 0 ? loop_##name : loop;
    FEATURES(SELECT_LOOP)
#define IS_FEATURE(name) (strcmp(feature, #name) == 0)
    const uint64_t max_keys = strtoull(argv[4], NULL, 10);
    limiter_count = IS_FEATURE(many) ? max_keys : 1;
    read_requests(argv[5]);
    call_count = IS_FEATURE(batch)    ? request_count / BATCH_SIZE
                 : IS_FEATURE(shared) ? 1000
                                      : request_count;
    create_handles(argv[3], max_keys, IS_FEATURE(shared));
    for (size_t i = 0; i < request_count; i++) {
        if (*get_request(i) == 'x' || IS_FEATURE(peek)) {
            charge_key(i, IS_FEATURE(peek) ? 1 : EXHAUSTING_COST);
        }
    }
    loop(0, 2 * call_count);
    puts("ready");
    size_t thread_count, first_call, count, measures_tail;
    while (fflush(stdout) == 0 &&
           scanf("%zu %zu %zu %zu", &thread_count, &first_call, &count, &measures_tail) == 4 &&
           thread_count - 1 < MAX_THREADS) {
        run_measurement(thread_count, first_call, count, measures_tail);
    }
    return 0;
}
