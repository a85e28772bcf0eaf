/* Forwards the library's messages to nginx's error log.
 *
 * The library logs from its own threads too, but nginx's syslog and memory writers are not thread
 * safe. So only the event loop's thread writes to the log, and a worker's other threads send it
 * their messages through a datagram socket. */

#include "module.h"

#include <ngx_channel.h>

/* The text of a message has at most this size, including its NUL. nginx's own maximum is 2048. */
constexpr size_t MAX_MESSAGE_BYTES = 1024;

typedef struct {
    ngx_uint_t level;
    u_char text[MAX_MESSAGE_BYTES];
} log_record;

static thread_local ngx_log_t *thread_log;

/* -1 in the master. A worker sets them once, before it has another thread. With
 * "master_process off", the library's threads may already be running, so the writer is atomic. */
static int reader_fd = -1;
static _Atomic int writer_fd = -1;

static void write_record(const log_record *record) {
    ngx_log_error(record->level, thread_log, 0, "limitry: %s", record->text);
}

static void handle_message(void *, limitry_level level, const char *message) {
    /* The library's warnings, such as for a lost Redis, must pass the default error_log level. */
    log_record record = {.level = level == LIMITRY_LEVEL_INFO ? NGX_LOG_NOTICE : NGX_LOG_ERR};
    ngx_cpystrn(record.text, (u_char *)message, sizeof record.text);
    if (thread_log != nullptr) {
        write_record(&record);
    } else if (writer_fd != -1) {
        /* The callback must not block, so a full socket drops the message. */
        send(writer_fd, &record, sizeof record, 0);
    }
}

static void write_queued_records(ngx_event_t *) {
    log_record record;
    while (recv(reader_fd, &record, sizeof record, 0) == sizeof record) {
        write_record(&record);
    }
}

ngx_log_t *ngx_http_limitry_set_thread_log(ngx_log_t *log) {
    /* limitry_set_logger waits for running callbacks. In a forked process, it would wait forever
     * for one that a thread of the parent was running, so only the first process calls it. */
    static bool is_logger_set;
    if (!is_logger_set) {
        limitry_set_logger(handle_message, nullptr);
        is_logger_set = true;
    }
    ngx_log_t *previous_log = thread_log;
    thread_log = log;
    return previous_log;
}

ngx_int_t ngx_http_limitry_start_logging(ngx_cycle_t *cycle) {
    int fds[2];
    if (socketpair(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, fds) == -1) {
        ngx_log_error(NGX_LOG_EMERG, cycle->log, ngx_errno,
                      "socketpair() failed for limitry's log");
        return NGX_ERROR;
    }
    reader_fd = fds[0];
    writer_fd = fds[1];
    thread_log = cycle->log;
    return ngx_add_channel_event(cycle, reader_fd, NGX_READ_EVENT, write_queued_records);
}

void ngx_http_limitry_stop_logging(void) {
    if (thread_log != nullptr) {
        write_queued_records(nullptr);
        thread_log = nullptr;
    }
}
