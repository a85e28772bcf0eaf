/* An nginx module that applies the limits of a limitry rules file. docs/nginx.md is its manual.
 *
 * The master opens the registry while it loads the configuration, and each worker inherits it
 * through fork. A request passes through these files in order:
 *
 *   charges.c    computes the key, plan and cost of each limitry_limit directive
 *   admission.c  makes one decision on all of them, in the preaccess phase
 *   query.c      waits for Redis or a delay in the event loop, and holds any permits
 *   headers.c    reports the decision in the response
 *
 * Everything runs on the event loop's thread, except the log callback and an admin query. */

#ifndef NGX_HTTP_LIMITRY_MODULE_H
#define NGX_HTTP_LIMITRY_MODULE_H

#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_http.h>
#include <ngx_thread_pool.h>

#include <limitry.h>

extern ngx_module_t ngx_http_limitry_module;

/* nginx loads modules into the global symbol table, so calls to a visible function are indirect. */
#pragma GCC visibility push(hidden)

/* The value of a directive's parameter, which may contain variables. */
typedef struct {
    /* NULL if the directive does not have the parameter. */
    ngx_http_complex_value_t *complex_value;
    /* The variable's index if the value is exactly one variable, and otherwise NGX_ERROR. */
    ngx_int_t variable_index;
} ngx_http_limitry_parameter_t;

/* One limitry_limit directive. */
typedef struct {
    /* NUL-terminated. */
    ngx_str_t name;
    /* NULL until the registry is open. */
    limitry_limit *limit;
    ngx_http_limitry_parameter_t key;
    ngx_http_limitry_parameter_t plan;
    ngx_http_limitry_parameter_t cost;
    ngx_http_limitry_parameter_t skip;
    /* The directive's file and line, for error messages. */
    ngx_str_t position;
} ngx_http_limitry_directive_t;

typedef struct {
    /* Absolute and NUL-terminated. `data` is NULL without a limitry_rules directive. */
    ngx_str_t rules_path;
    bool should_watch;
    /* The name, file and line of the first directive that needs limitry_rules, if there is one. */
    ngx_str_t first_dependent_directive;
    /* A pointer to every ngx_http_limitry_directive_t of the configuration. */
    ngx_array_t directives;
    /* NULL without a limitry_rules directive. */
    limitry_registry *registry;
    /* A cache, which ngx_http_limitry_get_client_header fills. */
    limitry_client_header client_header;
    /* NULL without a limitry_admin directive. */
    ngx_thread_pool_t *admin_thread_pool;
} ngx_http_limitry_main_conf_t;

typedef struct {
    /* Pointers to ngx_http_limitry_directive_t. Empty for "limitry_limit off", and NULL if neither
     * this level nor an outer one has a directive. */
    ngx_array_t *directives;
    ngx_uint_t denial_status;
    ngx_uint_t denial_log_level;
    ngx_flag_t sends_headers;
} ngx_http_limitry_loc_conf_t;

/* One directive's claim on one request. */
typedef struct {
    const ngx_http_limitry_directive_t *directive;
    limitry_claim claim;
    /* The bytes of the claim's key, if that is the client's address. */
    limitry_address address;
} ngx_http_limitry_charge_t;

typedef struct ngx_http_limitry_query_s ngx_http_limitry_query_t;

/* The decision on a request in one location. A request has one more for each internal redirect that
 * brings it under a new limit. */
typedef struct {
    ngx_http_request_t *request;
    /* The configuration of the location that made the decision. */
    const ngx_http_limitry_loc_conf_t *conf;
    /* A denial unless `is_decided` is set. */
    limitry_decision decision;
    bool is_decided;
    /* NULL unless the admission is pending, or may hold permits. */
    ngx_http_limitry_query_t *query;
    /* Values of ngx_current_msec. */
    ngx_msec_t started_at_ms;
    ngx_msec_t decided_at_ms;
    size_t charge_count;
    ngx_http_limitry_charge_t charges[];
} ngx_http_limitry_admission_t;

/* admission.c */

/* The handler for the preaccess phase. */
ngx_int_t ngx_http_limitry_admit_request(ngx_http_request_t *r);

/* Completes `admission`, whose last call to the library has returned `status`. Returns NGX_DECLINED
 * if the request may continue, and otherwise the status of its response. */
ngx_int_t ngx_http_limitry_complete_admission(ngx_http_limitry_admission_t *admission,
                                              limitry_status status);

/* Iterates over a request's admissions from the latest to the earliest, and then returns NULL.
 * `*cursor` must start as the `cleanup` field of the request's pool. */
ngx_http_limitry_admission_t *ngx_http_limitry_get_next_admission(ngx_pool_cleanup_t **cursor);

/* Returns the charge that the decision of `admission` describes, if that is a denial. */
const ngx_http_limitry_charge_t *
ngx_http_limitry_get_denied_charge(const ngx_http_limitry_admission_t *admission);

/* charges.c */

/* Computes the `charge` of `directive` on `r`. Returns NGX_OK, NGX_DECLINED if the directive skips
 * the request, or NGX_ERROR after logging the cause. */
ngx_int_t ngx_http_limitry_compute_charge(ngx_http_request_t *r,
                                          const ngx_http_limitry_directive_t *directive,
                                          ngx_http_limitry_charge_t *charge);

/* directives.c */

extern ngx_command_t ngx_http_limitry_commands[];
void *ngx_http_limitry_create_main_conf(ngx_conf_t *cf);
void *ngx_http_limitry_create_loc_conf(ngx_conf_t *cf);
char *ngx_http_limitry_merge_loc_conf(ngx_conf_t *cf, void *parent, void *child);

/* endpoints.c: the content handlers of limitry_metrics and limitry_admin. */

ngx_int_t ngx_http_limitry_serve_metrics(ngx_http_request_t *r);
ngx_int_t ngx_http_limitry_serve_admin(ngx_http_request_t *r);

/* headers.c */

void ngx_http_limitry_install_header_filter(void);

/* Adds a header to the response. The bytes of `name` and `value` must outlive the request. */
ngx_int_t ngx_http_limitry_add_header(ngx_http_request_t *r, ngx_str_t name, ngx_str_t value);

/* log.c */

/* Sends the library's messages on the calling thread to `log`, or if that is NULL, discards them.
 * Returns the previous log. */
ngx_log_t *ngx_http_limitry_set_thread_log(ngx_log_t *log);

/* In a worker, starts sending the messages of every thread to the log of `cycle`. */
ngx_int_t ngx_http_limitry_start_logging(ngx_cycle_t *cycle);

/* Logs the messages that are still queued, and discards later ones. */
void ngx_http_limitry_stop_logging(void);

/* query.c */

/* In a worker, adds the library's notifier to the event loop. */
ngx_int_t ngx_http_limitry_start_notifier(ngx_cycle_t *cycle);

/* Gives `handle` to `admission`, and polls it. Returns the result of
 * ngx_http_limitry_complete_admission, or NGX_AGAIN if the event loop will resume the request. */
ngx_int_t ngx_http_limitry_run_query(ngx_http_limitry_admission_t *admission,
                                     limitry_query *handle);

/* Returns the library's query for `admission`, or NULL if it has none. */
limitry_query *ngx_http_limitry_get_query_handle(const ngx_http_limitry_admission_t *admission);

/* Frees any query of `admission`, which releases its permits or cancels its reservation. */
void ngx_http_limitry_free_query(ngx_http_limitry_admission_t *admission);

/* Frees the queries of every open request. nginx does not end those in a fast shutdown. */
void ngx_http_limitry_free_all_queries(void);

/* registry.c */

/* Validates the rules file and the directives' limit names. Then, unless nginx is only testing its
 * configuration or sending a signal, opens the registry until the pool of `cf` is destroyed. */
ngx_int_t ngx_http_limitry_open_registry(ngx_conf_t *cf, ngx_http_limitry_main_conf_t *conf);

/* Logs a warning for each limit that several workers would count separately. */
void ngx_http_limitry_warn_of_process_limits(ngx_cycle_t *cycle,
                                             const ngx_http_limitry_main_conf_t *conf);

/* Returns the rules file's current client header. The configuration must have a limit. */
const limitry_client_header *ngx_http_limitry_get_client_header(ngx_http_limitry_main_conf_t *conf);

/* variables.c */

ngx_int_t ngx_http_limitry_add_variables(ngx_conf_t *cf);

#pragma GCC visibility pop

#endif
