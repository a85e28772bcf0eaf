/* Runs a trace through a keyed limiter on a manual clock: replay [--each] RULE TRACE
 *
 * docs/command.md describes the trace and the output. */

#define _XOPEN_SOURCE 700

#include <errno.h>
#include <inttypes.h>
#include <search.h>
#include <stdckdint.h>
#include <stdio.h>
#include <stdlib.h>

#include <limitry.h>

constexpr size_t MAX_LINE_BYTES = 65536;
constexpr size_t MAX_FIELDS = 3;
constexpr size_t TOP_KEY_COUNT = 5;
constexpr uint64_t MAX_SECONDS = 9'000'000'000;

typedef struct {
    const char *data;
    size_t len;
} span;

typedef struct {
    uint64_t unix_ns;
    span key;
    uint64_t cost;
} request;

/* The number of denials of one key. The key's bytes follow the struct in memory. */
typedef struct {
    span key;
    uint64_t count;
} denial_counter;

typedef struct {
    uint64_t request_count, allowed_count, delayed_count;
    void *denial_counters; /* A tsearch tree of denial_counter. */
} replay_summary;

static bool parse_integer(span digits, uint64_t *number) {
    *number = 0;
    for (size_t i = 0; i < digits.len; i++) {
        unsigned digit = (unsigned)(digits.data[i] - '0');
        if (digit > 9 || ckd_mul(number, *number, 10) || ckd_add(number, *number, digit)) {
            return false;
        }
    }
    return digits.len > 0;
}

/* Parses `text` as decimal seconds, truncated to nanoseconds. Returns false if it is invalid. */
static bool parse_time(span text, uint64_t *unix_ns) {
    const char *point = memchr(text.data, '.', text.len);
    span seconds_text = {text.data, point ? (size_t)(point - text.data) : text.len};
    if (!parse_integer(seconds_text, unix_ns) || *unix_ns > MAX_SECONDS) {
        return false;
    }
    uint64_t digit_weight_ns = 1000000000;
    *unix_ns *= digit_weight_ns;
    for (size_t i = seconds_text.len + 1; i < text.len; i++) {
        unsigned digit = (unsigned)(text.data[i] - '0');
        if (digit > 9) {
            return false;
        }
        digit_weight_ns /= 10;
        *unix_ns += digit * digit_weight_ns;
    }
    return true;
}

/* Parses `line` into `out`, and returns an error message or nullptr. A blank line or a comment
 * leaves the key empty. */
static const char *parse_line(span line, request *out) {
    if (line.len > MAX_LINE_BYTES) {
        return "the line is longer than 65536 bytes";
    }
    while (line.len > 0 && memchr(" \t\r", line.data[line.len - 1], 3)) {
        line.len--;
    }
    if (memchr(line.data, '\r', line.len)) {
        return "a carriage return is in mid-line: save the file with LF or CRLF line ends";
    }
    span fields[MAX_FIELDS + 1];
    size_t count = 0;
    const bool has_bom = line.len >= 3 && memcmp(line.data, "\xef\xbb\xbf", 3) == 0;
    size_t start = has_bom ? 3 : 0;
    for (size_t i = start; i <= line.len && count <= MAX_FIELDS; i++) {
        if (i == line.len || memchr(" \t\r", line.data[i], 3)) {
            if (i > start) {
                fields[count++] = (span){line.data + start, i - start};
            }
            start = i + 1;
        }
    }
    *out = (request){.cost = 1};
    if (count == 0 || fields[0].data[0] == '#') {
        return nullptr;
    }
    if (count < 2 || count > MAX_FIELDS) {
        return "expected UNIX_SECONDS KEY [COST]";
    }
    if (!parse_time(fields[0], &out->unix_ns)) {
        return "the time is not in Unix seconds, such as 1700000000.25";
    }
    out->key = fields[1];
    return count == 2 || parse_integer(fields[2], &out->cost) ? nullptr
                                                              : "the cost is not a whole number";
}

/* Reads up to a newline, or at most MAX_LINE_BYTES + 1 bytes. Returns false at the end of the
 * file. */
static bool read_line(FILE *file, span *line) {
    static char buffer[MAX_LINE_BYTES + 1];
    int byte = 0;
    *line = (span){buffer, 0};
    while (line->len <= MAX_LINE_BYTES && (byte = getc(file)) != EOF && byte != '\n') {
        buffer[line->len++] = (char)byte;
    }
    return byte != EOF || line->len > 0;
}

static int compare_keys(const void *left, const void *right) {
    span a = ((const denial_counter *)left)->key, b = ((const denial_counter *)right)->key;
    int order = memcmp(a.data, b.data, a.len < b.len ? a.len : b.len);
    return order ? order : (a.len > b.len) - (a.len < b.len);
}

/* Adds `decision` to `summary`. Returns false if an allocation fails. */
static bool record_decision(replay_summary *summary, span key, limitry_decision decision) {
    summary->request_count++;
    summary->allowed_count += decision.verdict == LIMITRY_VERDICT_ALLOW;
    summary->delayed_count += decision.verdict == LIMITRY_VERDICT_DELAY;
    if (decision.allowed) {
        return true;
    }
    denial_counter **found =
        tfind(&(denial_counter){key, 0}, &summary->denial_counters, compare_keys);
    if (!found) {
        denial_counter *new_counter = malloc(sizeof *new_counter + key.len);
        if (new_counter) {
            *new_counter =
                (denial_counter){{memcpy(new_counter + 1, key.data, key.len), key.len}, 0};
            found = tsearch(new_counter, &summary->denial_counters, compare_keys);
        }
        if (!found) {
            free(new_counter);
            return false;
        }
    }
    (*found)->count++;
    return true;
}

static bool has_higher_rank(const denial_counter *a, const denial_counter *b) {
    return !b || a->count > b->count || (a->count == b->count && compare_keys(a, b) < 0);
}

/* Frees the tree of denial counters, and prints the most often denied keys if `should_print` is
 * set. */
static void drain_counters(replay_summary *summary, bool should_print) {
    denial_counter *top[TOP_KEY_COUNT] = {};
    while (summary->denial_counters) {
        denial_counter *next = *(denial_counter **)summary->denial_counters;
        tdelete(next, &summary->denial_counters, compare_keys);
        for (size_t i = 0; i < TOP_KEY_COUNT && next; i++) {
            if (has_higher_rank(next, top[i])) {
                denial_counter *displaced = top[i];
                top[i] = next;
                next = displaced;
            }
        }
        free(next);
    }
    for (size_t i = 0; i < TOP_KEY_COUNT && top[i]; i++) {
        if (should_print) {
            printf("%8" PRIu64 " refused  ", top[i]->count);
            fwrite(top[i]->key.data, 1, top[i]->key.len, stdout);
            putchar('\n');
        }
        free(top[i]);
    }
}

static bool replay_trace(bool prints_each_decision, const limitry_keyed *limiter,
                         const limitry_clock *clock, const char *path) {
    static const char *const verdicts[] = {"error", "allow", "delay", "deny", "never", "full"};
    FILE *trace = fopen(path, "rb");
    replay_summary summary = {};
    const char *error_message = nullptr;
    uint64_t line_number = 0;
    span line;
    while (trace && !error_message && read_line(trace, &line)) {
        request next;
        line_number++;
        error_message = parse_line(line, &next);
        if (error_message || next.key.len == 0) {
            continue;
        }
        limitry_decision decision;
        limitry_clock_set(clock, next.unix_ns);
        limitry_key key = limitry_key_bytes(next.key.data, next.key.len);
        limitry_status status = limitry_keyed_check(limiter, key, next.cost, &decision);
        if (status != LIMITRY_STATUS_OK) {
            error_message = limitry_status_text(status);
        } else if (prints_each_decision) {
            printf("%s %" PRIu64 " %" PRIu64 "\n", verdicts[decision.verdict], decision.remaining,
                   decision.wait_ns);
        } else if (!record_decision(&summary, next.key, decision)) {
            error_message = "out of memory";
        }
    }
    bool succeeded = trace && !ferror(trace) && !error_message;
    if (error_message) {
        fprintf(stderr, "replay: %s:%" PRIu64 ": %s\n", path, line_number, error_message);
    } else if (!succeeded) {
        fprintf(stderr, "replay: %s: %s\n", path, strerror(errno));
    } else if (!prints_each_decision) {
        printf("%" PRIu64 " requests: %" PRIu64 " allowed, %" PRIu64 " delayed, %" PRIu64
               " refused\n",
               summary.request_count, summary.allowed_count, summary.delayed_count,
               summary.request_count - summary.allowed_count - summary.delayed_count);
    }
    drain_counters(&summary, succeeded);
    if (trace) {
        fclose(trace);
    }
    return succeeded;
}

int main(int argc, char **argv) {
    bool prints_each_decision = argc > 1 && strcmp(argv[1], "--each") == 0;
    if (argc != 3 + prints_each_decision) {
        fputs("usage: replay [--each] RULE TRACE\n", stderr);
        return 2;
    }
    limitry_clock *clock = nullptr;
    limitry_keyed *limiter = nullptr;
    limitry_error error = {"cannot create a manual clock"};
    bool succeeded =
        limitry_clock_new(&clock) == LIMITRY_STATUS_OK &&
        limitry_keyed_new(argv[1 + prints_each_decision], &(limitry_options){.clock = clock},
                          &limiter, &error) == LIMITRY_STATUS_OK;
    if (succeeded) {
        succeeded =
            replay_trace(prints_each_decision, limiter, clock, argv[2 + prints_each_decision]);
    } else {
        fprintf(stderr, "replay: %s\n", error.message);
    }
    limitry_keyed_free(limiter);
    limitry_clock_free(clock);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        perror("replay");
        return 1;
    }
    return succeeded ? 0 : 1;
}
