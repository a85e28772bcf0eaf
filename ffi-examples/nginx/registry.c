/* Validates, opens and frees the registry of one nginx configuration. */

#include "module.h"

/* One byte more than the library's maximum, so that the library reports a longer file. */
constexpr size_t MAX_READ_BYTES = 8 * 1024 * 1024 + 1;

/* Reads the file at `path` into the temporary pool of `cf`. */
static ngx_int_t read_rules_file(ngx_conf_t *cf, const ngx_str_t *path, ngx_str_t *text) {
    text->data = ngx_pnalloc(cf->temp_pool, MAX_READ_BYTES);
    if (text->data == nullptr) {
        return NGX_ERROR;
    }
    FILE *file = fopen((const char *)path->data, "re");
    if (file != nullptr) {
        text->len = fread(text->data, 1, MAX_READ_BYTES, file);
    }
    const bool has_failed = file == nullptr || ferror(file);
    if (has_failed) {
        ngx_log_error(NGX_LOG_EMERG, cf->log, ngx_errno, "limitry_rules \"%V\" cannot be read",
                      path);
    }
    if (file != nullptr) {
        fclose(file);
    }
    return has_failed ? NGX_ERROR : NGX_OK;
}

/* Frees the registry and the limits of the ngx_http_limitry_main_conf_t at `data`, if it has any.
 */
static void free_handles(void *data) {
    ngx_http_limitry_main_conf_t *conf = data;
    ngx_http_limitry_directive_t **directives = conf->directives.elts;
    for (ngx_uint_t index = 0; index < conf->directives.nelts; index++) {
        limitry_limit_free(directives[index]->limit);
        directives[index]->limit = nullptr;
    }
    limitry_registry_free(conf->registry);
    conf->registry = nullptr;
}

/* Creates the registry of `conf` from the rules in `text`, and each directive's limit. With a
 * `clock`, the library opens no host file, connects to no Redis and starts no thread. */
static ngx_int_t create_handles(ngx_log_t *log, ngx_http_limitry_main_conf_t *conf, ngx_str_t text,
                                const limitry_clock *clock) {
    limitry_error error;
    if (conf->should_watch && clock == nullptr) {
        if (limitry_registry_watch((const char *)conf->rules_path.data, &conf->registry, &error) !=
            LIMITRY_STATUS_OK) {
            /* This message begins with the path. */
            ngx_log_error(NGX_LOG_EMERG, log, 0, "limitry_rules %s", error.message);
            return NGX_ERROR;
        }
    } else if (limitry_registry_new((const char *)text.data, text.len, clock, &conf->registry,
                                    &error) != LIMITRY_STATUS_OK) {
        ngx_log_error(NGX_LOG_EMERG, log, 0, "limitry_rules \"%V\": %s", &conf->rules_path,
                      error.message);
        return NGX_ERROR;
    }
    ngx_http_limitry_directive_t **directives = conf->directives.elts;
    for (ngx_uint_t index = 0; index < conf->directives.nelts; index++) {
        ngx_http_limitry_directive_t *directive = directives[index];
        if (limitry_registry_limit(conf->registry, (const char *)directive->name.data,
                                   &directive->limit, &error) != LIMITRY_STATUS_OK) {
            ngx_log_error(NGX_LOG_EMERG, log, 0, "%V: %s", &directive->position, error.message);
            return NGX_ERROR;
        }
    }
    return NGX_OK;
}

/* Validates the rules in `text` and the directives' limit names, with no side effect. */
static ngx_int_t validate_rules(ngx_log_t *log, ngx_http_limitry_main_conf_t *conf,
                                ngx_str_t text) {
    limitry_clock *clock;
    const limitry_status status = limitry_clock_new(&clock);
    if (status != LIMITRY_STATUS_OK) {
        ngx_log_error(NGX_LOG_EMERG, log, 0, "limitry_clock_new() failed: %s",
                      limitry_status_text(status));
        return NGX_ERROR;
    }
    const ngx_int_t result = create_handles(log, conf, text, clock);
    free_handles(conf);
    limitry_clock_free(clock);
    return result;
}

ngx_int_t ngx_http_limitry_open_registry(ngx_conf_t *cf, ngx_http_limitry_main_conf_t *conf) {
    if (conf->rules_path.data == nullptr) {
        if (conf->first_dependent_directive.data == nullptr) {
            return NGX_OK;
        }
        ngx_log_error(NGX_LOG_EMERG, cf->log, 0,
                      "%V needs a \"limitry_rules\" directive in the http block",
                      &conf->first_dependent_directive);
        return NGX_ERROR;
    }
    ngx_str_t text = ngx_null_string;
    if (read_rules_file(cf, &conf->rules_path, &text) != NGX_OK ||
        validate_rules(cf->log, conf, text) != NGX_OK) {
        return NGX_ERROR;
    }
    if (ngx_test_config || ngx_process == NGX_PROCESS_SIGNALLER) {
        return NGX_OK;
    }

    ngx_pool_cleanup_t *cleanup = ngx_pool_cleanup_add(cf->pool, 0);
    if (cleanup == nullptr) {
        return NGX_ERROR;
    }
    cleanup->handler = free_handles;
    cleanup->data = conf;
    /* The master logs only during this call. Afterwards the workers report the same events. */
    ngx_log_t *previous_log = ngx_http_limitry_set_thread_log(cf->log);
    const ngx_int_t result = create_handles(cf->log, conf, text, nullptr);
    ngx_http_limitry_set_thread_log(previous_log);
    return result;
}

/* Returns whether the limit `name` of `registry` is in neither a host file nor Redis. */
static bool is_process_limit(const limitry_registry *registry, ngx_str_t name, ngx_pool_t *pool) {
    u_char *query = ngx_pcalloc(pool, sizeof "limit=" + 3 * name.len);
    if (query == nullptr) {
        return false;
    }
    ngx_escape_uri(ngx_sprintf(query, "limit="), name.data, name.len, NGX_ESCAPE_URI_COMPONENT);
    uint16_t http_status;
    char *json;
    limitry_registry_admin(registry, (const char *)query, &http_status, &json);
    const bool is_in_process = json != nullptr && strstr(json, "\"place\":\"process\"") != nullptr;
    limitry_text_free(json);
    return is_in_process;
}

void ngx_http_limitry_warn_of_process_limits(ngx_cycle_t *cycle,
                                             const ngx_http_limitry_main_conf_t *conf) {
    const ngx_core_conf_t *core = (ngx_core_conf_t *)ngx_get_conf(cycle->conf_ctx, ngx_core_module);
    if (!core->master || core->worker_processes < 2) {
        return;
    }
    ngx_http_limitry_directive_t **directives = conf->directives.elts;
    for (ngx_uint_t index = 0; index < conf->directives.nelts; index++) {
        const ngx_http_limitry_directive_t *directive = directives[index];
        if (is_process_limit(conf->registry, directive->name, cycle->pool)) {
            /* The default error_log level hides NGX_LOG_WARN. */
            ngx_log_error(NGX_LOG_ERR, cycle->log, 0,
                          "%V: each of the %i workers counts the limit \"%V\" separately; "
                          "add a [host] section to \"%V\" to share it",
                          &directive->position, core->worker_processes, &directive->name,
                          &conf->rules_path);
        }
    }
}

const limitry_client_header *
ngx_http_limitry_get_client_header(ngx_http_limitry_main_conf_t *conf) {
    limitry_client_header *header = &conf->client_header;
    if (header->version == nullptr ||
        __atomic_load_n(header->version, __ATOMIC_ACQUIRE) != header->as_of) {
        /* Every limit of a registry has the same client header. */
        ngx_http_limitry_directive_t **directives = conf->directives.elts;
        limitry_limit_get_client_header(directives[0]->limit, header);
    }
    return header;
}
