/* The module's definition, and its hooks in the life cycle of the master and the workers. */

#include "module.h"

/* Adds the admission handler as the last of the preaccess phase. nginx runs a phase's handlers in
 * reverse order, so appending it would run it before realip has replaced the client's address. */
static ngx_int_t add_phase_handler(ngx_conf_t *cf) {
    ngx_http_core_main_conf_t *core = ngx_http_conf_get_module_main_conf(cf, ngx_http_core_module);
    ngx_array_t *array = &core->phases[NGX_HTTP_PREACCESS_PHASE].handlers;
    if (ngx_array_push(array) == nullptr) {
        return NGX_ERROR;
    }
    ngx_http_handler_pt *handlers = array->elts;
    ngx_memmove(&handlers[1], &handlers[0], (array->nelts - 1) * sizeof *handlers);
    handlers[0] = ngx_http_limitry_admit_request;
    return NGX_OK;
}

/* The registry is opened here because an error fails only this configuration. An error in
 * init_module or init_process would stop a running server at a reload. */
static ngx_int_t finish_configuration(ngx_conf_t *cf) {
    ngx_http_limitry_main_conf_t *conf =
        ngx_http_conf_get_module_main_conf(cf, ngx_http_limitry_module);
    if (ngx_http_limitry_open_registry(cf, conf) != NGX_OK) {
        return NGX_ERROR;
    }
    if (conf->directives.nelts == 0) {
        return NGX_OK;
    }
    ngx_http_limitry_install_header_filter();
    return add_phase_handler(cf);
}

/* Returns the module's configuration if `cycle` has an open registry, and otherwise NULL. */
static ngx_http_limitry_main_conf_t *get_active_conf(ngx_cycle_t *cycle) {
    ngx_http_limitry_main_conf_t *conf =
        ngx_http_cycle_get_module_main_conf(cycle, ngx_http_limitry_module);
    return conf != nullptr && conf->registry != nullptr ? conf : nullptr;
}

static ngx_int_t init_module(ngx_cycle_t *cycle) {
    const ngx_http_limitry_main_conf_t *conf = get_active_conf(cycle);
    if (conf != nullptr) {
        ngx_http_limitry_warn_of_process_limits(cycle, conf);
    }
    return NGX_OK;
}

static ngx_int_t init_process(ngx_cycle_t *cycle) {
    ngx_http_limitry_main_conf_t *conf = get_active_conf(cycle);
    /* The helpers are the cache manager and the cache loader, which serve no requests. */
    if (conf == nullptr || ngx_process == NGX_PROCESS_HELPER) {
        return NGX_OK;
    }
    if (ngx_http_limitry_start_logging(cycle) != NGX_OK ||
        ngx_http_limitry_start_notifier(cycle) != NGX_OK) {
        return NGX_ERROR;
    }
    /* A forked child's first calls load a changed rules file and connect to Redis. Both can block,
     * so they are made before the worker has any request. */
    if (conf->directives.nelts > 0) {
        ngx_http_limitry_get_client_header(conf);
    }
    limitry_store_health health;
    limitry_registry_get_store_health(conf->registry, &health);
    return NGX_OK;
}

static void exit_process(ngx_cycle_t *cycle) {
    const ngx_http_limitry_main_conf_t *conf = get_active_conf(cycle);
    if (conf == nullptr) {
        return;
    }
    ngx_http_limitry_free_all_queries();
    /* This sends Redis the releases that are still queued. */
    limitry_registry_close(conf->registry);
    ngx_http_limitry_stop_logging();
}

static ngx_http_module_t module_context = {
    .preconfiguration = ngx_http_limitry_add_variables,
    .postconfiguration = finish_configuration,
    .create_main_conf = ngx_http_limitry_create_main_conf,
    .create_loc_conf = ngx_http_limitry_create_loc_conf,
    .merge_loc_conf = ngx_http_limitry_merge_loc_conf,
};

ngx_module_t ngx_http_limitry_module = {
    NGX_MODULE_V1,
    .ctx = &module_context,
    .commands = ngx_http_limitry_commands,
    .type = NGX_HTTP_MODULE,
    .init_module = init_module,
    .init_process = init_process,
    .exit_process = exit_process,
};
