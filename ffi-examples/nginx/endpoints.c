/* The content handlers that serve the registry's metrics and its admin queries. */

#include "module.h"

/* The interval of the timer that keeps a worker from exiting during an admin query. */
constexpr ngx_msec_t EXIT_TIMER_MS = 60'000;

/* An admin query. The thread pool's thread has exclusive use of it until its task completes. */
typedef struct {
    const limitry_registry *registry;
    /* NUL-terminated. */
    u_char *query;
    limitry_status status;
    uint16_t http_status;
    char *json;
} admin_query;

typedef struct {
    ngx_http_request_t *request;
    /* A worker that is shutting down exits as soon as it has no timers. */
    ngx_event_t exit_timer;
    admin_query query;
} admin_task;

/* Sends `text`, which is the output of a call that returned `status`, and frees it. */
static ngx_int_t send_text(ngx_http_request_t *r, limitry_status status, ngx_uint_t http_status,
                           ngx_str_t content_type, char *text) {
    if (status != LIMITRY_STATUS_OK) {
        ngx_log_error(NGX_LOG_ERR, r->connection->log, 0, "limitry: %s",
                      limitry_status_text(status));
        return NGX_HTTP_INTERNAL_SERVER_ERROR;
    }
    ngx_http_complex_value_t body = {.value = {ngx_strlen(text), (u_char *)text}};
    body.value.data = ngx_pstrdup(r->pool, &body.value);
    limitry_text_free(text);
    if (body.value.data == nullptr ||
        ngx_http_limitry_add_header(r, (ngx_str_t)ngx_string("Cache-Control"),
                                    (ngx_str_t)ngx_string("no-store")) != NGX_OK ||
        ngx_http_limitry_add_header(r, (ngx_str_t)ngx_string("X-Content-Type-Options"),
                                    (ngx_str_t)ngx_string("nosniff")) != NGX_OK) {
        return NGX_HTTP_INTERNAL_SERVER_ERROR;
    }
    return ngx_http_send_response(r, http_status, &content_type, &body);
}

/* Returns NGX_OK if the method of `r` is GET or HEAD, and otherwise the status of its response. */
static ngx_int_t check_method(ngx_http_request_t *r) {
    if (r->method & (NGX_HTTP_GET | NGX_HTTP_HEAD)) {
        return NGX_OK;
    }
    if (ngx_http_limitry_add_header(r, (ngx_str_t)ngx_string("Allow"),
                                    (ngx_str_t)ngx_string("GET, HEAD")) != NGX_OK) {
        return NGX_HTTP_INTERNAL_SERVER_ERROR;
    }
    return NGX_HTTP_NOT_ALLOWED;
}

ngx_int_t ngx_http_limitry_serve_metrics(ngx_http_request_t *r) {
    const ngx_int_t result = check_method(r);
    if (result != NGX_OK) {
        return result;
    }
    const ngx_http_limitry_main_conf_t *conf =
        ngx_http_get_module_main_conf(r, ngx_http_limitry_module);
    char *text;
    const limitry_status status = limitry_registry_metrics(conf->registry, &text);
    return send_text(r, status, NGX_HTTP_OK,
                     (ngx_str_t)ngx_string("text/plain; version=0.0.4; charset=utf-8"), text);
}

/* Runs the query of the admin_task at `data`, on a thread of the pool. */
static void run_admin_query(void *data, ngx_log_t *) {
    admin_query *query = &((admin_task *)data)->query;
    query->status = limitry_registry_admin(query->registry, (const char *)query->query,
                                           &query->http_status, &query->json);
}

static void restart_exit_timer(ngx_event_t *timer) { ngx_add_timer(timer, EXIT_TIMER_MS); }

/* Sends the response of the completed admin_task of `event`, on the event loop's thread. */
static void finish_admin_task(ngx_event_t *event) {
    admin_task *task = event->data;
    ngx_http_request_t *r = task->request;
    ngx_connection_t *connection = r->connection;
    ngx_http_set_log_request(connection->log, r);
    ngx_del_timer(&task->exit_timer);
    r->main->blocked--;
    r->aio = 0;
    const admin_query *query = &task->query;
    ngx_http_finalize_request(r, send_text(r, query->status, query->http_status,
                                           (ngx_str_t)ngx_string("application/json"), query->json));
    ngx_http_run_posted_requests(connection);
}

/* A query on one key can block for a round trip to Redis, so every query runs in a thread pool. */
ngx_int_t ngx_http_limitry_serve_admin(ngx_http_request_t *r) {
    const ngx_int_t result = check_method(r);
    if (result != NGX_OK) {
        return result;
    }
    ngx_thread_task_t *thread_task = ngx_thread_task_alloc(r->pool, sizeof(admin_task));
    u_char *query = ngx_pnalloc(r->pool, r->args.len + 1);
    if (thread_task == nullptr || query == nullptr) {
        return NGX_HTTP_INTERNAL_SERVER_ERROR;
    }
    ngx_cpystrn(query, r->args.data, r->args.len + 1);

    const ngx_http_limitry_main_conf_t *conf =
        ngx_http_get_module_main_conf(r, ngx_http_limitry_module);
    admin_task *task = thread_task->ctx;
    *task = (admin_task){
        .request = r,
        .exit_timer = {.handler = restart_exit_timer,
                       .data = r->connection,
                       .log = r->connection->log},
        .query = {.registry = conf->registry, .query = query},
    };
    thread_task->handler = run_admin_query;
    thread_task->event.handler = finish_admin_task;
    thread_task->event.data = task;
    if (ngx_thread_task_post(conf->admin_thread_pool, thread_task) != NGX_OK) {
        return NGX_HTTP_INTERNAL_SERVER_ERROR;
    }
    restart_exit_timer(&task->exit_timer);
    /* nginx does not free a blocked request, even if its client has gone. */
    r->main->blocked++;
    r->aio = 1;
    r->main->count++;
    return NGX_DONE;
}
