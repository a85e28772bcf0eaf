/* Drives the library's queries from nginx's event loop.
 *
 * A query is pending while it waits for Redis or for a delay. It is polled when its timer expires,
 * and when the notifier returns its tag. An admitted query holds the request's permits until it is
 * freed. The notifier may return the tag of a query that has been freed, so a tag is a serial
 * number in a tree, and not a pointer. */

#include "module.h"

#include <ngx_channel.h>

constexpr uint64_t NANOS_PER_MILLI = 1'000'000;
/* A longer delay takes several timers, since epoll_wait's timeout is an int. */
constexpr uint64_t MAX_TIMER_MS = 3'600'000;
constexpr size_t TAG_BATCH_SIZE = 64;

struct ngx_http_limitry_query_s {
    /* The first field, so that a node's address is its query's. The node's key is the tag. */
    ngx_rbtree_node_t node;
    limitry_query *handle;
    ngx_http_limitry_admission_t *admission;
    /* Set exactly while the query is pending. It also delays a worker's graceful exit. */
    ngx_event_t timer;
};

static limitry_bell *notifier;
static ngx_rbtree_node_t sentinel;
/* Every query of this worker that has not been freed. */
static ngx_rbtree_t queries = {&sentinel, &sentinel, ngx_rbtree_insert_value};
static ngx_rbtree_key_t last_tag;

limitry_query *ngx_http_limitry_get_query_handle(const ngx_http_limitry_admission_t *admission) {
    return admission->query != nullptr ? admission->query->handle : nullptr;
}

static void cancel_timer(ngx_http_limitry_query_t *query) {
    if (query->timer.timer_set) {
        ngx_del_timer(&query->timer);
    }
}

void ngx_http_limitry_free_query(ngx_http_limitry_admission_t *admission) {
    ngx_http_limitry_query_t *query = admission->query;
    if (query != nullptr) {
        admission->query = nullptr;
        cancel_timer(query);
        ngx_rbtree_delete(&queries, &query->node);
        limitry_query_free(query->handle);
    }
}

void ngx_http_limitry_free_all_queries(void) {
    while (queries.root != &sentinel) {
        ngx_http_limitry_free_query(((ngx_http_limitry_query_t *)queries.root)->admission);
    }
}

/* Polls `query`. Returns NGX_AGAIN if it is still pending, and otherwise the result of
 * ngx_http_limitry_complete_admission. */
static ngx_int_t poll_query(ngx_http_limitry_query_t *query) {
    ngx_http_limitry_admission_t *admission = query->admission;
    /* ngx_add_timer would ignore a change of under 300 ms to a timer that is set. */
    cancel_timer(query);
    uint64_t sleep_ns;
    const limitry_status status = limitry_query_poll(query->handle, notifier, query->node.key,
                                                     &sleep_ns, &admission->decision);
    if (sleep_ns == 0) {
        return ngx_http_limitry_complete_admission(admission, status);
    }
    const uint64_t sleep_ms = (sleep_ns - 1) / NANOS_PER_MILLI + 1;
    ngx_add_timer(&query->timer, ngx_min(sleep_ms, MAX_TIMER_MS));
    return NGX_AGAIN;
}

/* The write handler of a request whose query is pending. */
static void ignore_write_event(ngx_http_request_t *r) {
    /* This removes a level-triggered event, which would otherwise be reported continuously. */
    if (ngx_handle_write_event(r->connection->write, 0) != NGX_OK) {
        ngx_http_finalize_request(r, NGX_ERROR);
    }
}

/* Polls the pending `query`, and continues its request if the decision is final. That may free the
 * request and the query. */
static void resume_query(ngx_http_limitry_query_t *query) {
    ngx_http_request_t *r = query->admission->request;
    ngx_connection_t *connection = r->connection;
    if (r->write_event_handler != ignore_write_event) {
        /* The client has gone, and something such as post_action has kept the request open. */
        ngx_http_limitry_free_query(query->admission);
        return;
    }
    ngx_http_set_log_request(connection->log, r);
    ngx_int_t result = poll_query(query);
    if (result == NGX_AGAIN) {
        return;
    }
    r->read_event_handler = ngx_http_block_reading;
    r->write_event_handler = ngx_http_core_run_phases;
    if (ngx_handle_read_event(connection->read, 0) != NGX_OK) {
        result = NGX_HTTP_INTERNAL_SERVER_ERROR;
    }
    if (result == NGX_DECLINED) {
        r->phase_handler++;
        ngx_http_core_run_phases(r);
    } else {
        ngx_http_finalize_request(r, result);
    }
    ngx_http_run_posted_requests(connection);
}

static void handle_timer(ngx_event_t *timer) {
    /* The timer's `data` is not the query, because nginx's debug log reads it as a connection. */
    resume_query(
        (ngx_http_limitry_query_t *)((char *)timer - offsetof(ngx_http_limitry_query_t, timer)));
}

/* Returns the query with `tag`, or NULL if it has been freed. */
static ngx_http_limitry_query_t *find_query(uint64_t tag) {
    ngx_rbtree_node_t *node = queries.root;
    while (node != &sentinel && node->key != tag) {
        node = tag < node->key ? node->left : node->right;
    }
    return node != &sentinel ? (ngx_http_limitry_query_t *)node : nullptr;
}

/* Resumes one batch of queries. The event is level-triggered, so it recurs if more are ready. */
static void handle_notification(ngx_event_t *) {
    uint64_t tags[TAG_BATCH_SIZE];
    size_t tag_count;
    limitry_bell_take(notifier, tags, TAG_BATCH_SIZE, &tag_count);
    for (size_t index = 0; index < tag_count; index++) {
        ngx_http_limitry_query_t *query = find_query(tags[index]);
        if (query != nullptr && query->timer.timer_set) {
            resume_query(query);
        }
    }
}

ngx_int_t ngx_http_limitry_start_notifier(ngx_cycle_t *cycle) {
    limitry_error error;
    if (limitry_bell_new(&notifier, &error) != LIMITRY_STATUS_OK) {
        ngx_log_error(NGX_LOG_EMERG, cycle->log, 0, "limitry_bell_new() failed: %s", error.message);
        return NGX_ERROR;
    }
    int fd;
    limitry_bell_fd(notifier, &fd);
    /* nginx does not report a channel as a leaked connection when the worker exits. */
    return ngx_add_channel_event(cycle, fd, NGX_READ_EVENT, handle_notification);
}

ngx_int_t ngx_http_limitry_run_query(ngx_http_limitry_admission_t *admission,
                                     limitry_query *handle) {
    ngx_http_request_t *r = admission->request;
    ngx_http_limitry_query_t *query = ngx_palloc(r->pool, sizeof *query);
    if (query == nullptr) {
        limitry_query_free(handle);
        return NGX_HTTP_INTERNAL_SERVER_ERROR;
    }
    *query = (ngx_http_limitry_query_t){
        .node.key = ++last_tag,
        .handle = handle,
        .admission = admission,
        .timer = {.handler = handle_timer, .data = r->connection, .log = r->connection->log},
    };
    ngx_rbtree_insert(&queries, &query->node);
    admission->query = query;

    const ngx_int_t result = poll_query(query);
    if (result != NGX_AGAIN) {
        return result;
    }
    if (ngx_handle_read_event(r->connection->read, 0) != NGX_OK) {
        ngx_http_limitry_free_query(admission);
        return NGX_HTTP_INTERNAL_SERVER_ERROR;
    }
    /* This ends the request if the client closes its connection. */
    r->read_event_handler = ngx_http_test_reading;
    r->write_event_handler = ignore_write_event;
    return NGX_AGAIN;
}
