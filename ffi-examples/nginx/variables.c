/* The variables that describe a request's decision, for access logs and error pages. */

#include "module.h"

static void set_value(ngx_http_variable_value_t *value, ngx_str_t text) {
    *value = (ngx_http_variable_value_t){.len = text.len, .valid = 1, .data = text.data};
}

static void set_literal(ngx_http_variable_value_t *value, const char *literal) {
    set_value(value, (ngx_str_t){ngx_strlen(literal), (u_char *)literal});
}

/* Returns the admission that has denied `r`, or would have without shadow mode. If there is none,
 * returns the latest, or NULL if no limit applies to `r`. */
static const ngx_http_limitry_admission_t *find_reported_admission(const ngx_http_request_t *r) {
    ngx_pool_cleanup_t *cursor = r->pool->cleanup;
    const ngx_http_limitry_admission_t *latest = ngx_http_limitry_get_next_admission(&cursor);
    for (const ngx_http_limitry_admission_t *admission = latest; admission != nullptr;
         admission = ngx_http_limitry_get_next_admission(&cursor)) {
        if (!admission->decision.allowed || admission->decision.would_refuse) {
            return admission;
        }
    }
    return latest;
}

/* The result of find_reported_admission if it has a reason for a denial, and otherwise NULL. */
static const ngx_http_limitry_admission_t *find_denial(const ngx_http_request_t *r) {
    const ngx_http_limitry_admission_t *admission = find_reported_admission(r);
    return admission != nullptr && admission->decision.reason != LIMITRY_REASON_NONE ? admission
                                                                                     : nullptr;
}

static ngx_int_t get_outcome(ngx_http_request_t *r, ngx_http_variable_value_t *value, uintptr_t) {
    const ngx_http_limitry_admission_t *admission = find_reported_admission(r);
    if (admission == nullptr) {
        value->not_found = 1;
    } else if (!admission->is_decided) {
        set_literal(value, "cancelled");
    } else if (!admission->decision.allowed) {
        set_literal(value, "refused");
    } else {
        set_literal(value, admission->decision.would_refuse ? "would_refuse" : "allowed");
    }
    return NGX_OK;
}

static ngx_int_t get_denied_by(ngx_http_request_t *r, ngx_http_variable_value_t *value, uintptr_t) {
    const ngx_http_limitry_admission_t *denial = find_denial(r);
    if (denial == nullptr) {
        value->not_found = 1;
    } else {
        set_value(value, ngx_http_limitry_get_denied_charge(denial)->directive->name);
    }
    return NGX_OK;
}

static const char *get_reason_name(limitry_reason reason) {
    switch (reason) {
    case LIMITRY_REASON_OVER_LIMIT:
        return "over_limit";
    case LIMITRY_REASON_IN_FLIGHT:
        return "in_flight";
    case LIMITRY_REASON_LOCKED_OUT:
        return "locked_out";
    case LIMITRY_REASON_BLOCKED:
        return "blocked";
    case LIMITRY_REASON_UNAVAILABLE:
        return "unavailable";
    case LIMITRY_REASON_FULL:
        return "full";
    case LIMITRY_REASON_NONE:
        break;
    }
    return "";
}

static ngx_int_t get_reason(ngx_http_request_t *r, ngx_http_variable_value_t *value, uintptr_t) {
    const ngx_http_limitry_admission_t *denial = find_denial(r);
    if (denial == nullptr) {
        value->not_found = 1;
    } else {
        set_literal(value, get_reason_name(denial->decision.reason));
    }
    return NGX_OK;
}

static ngx_int_t get_wait_time(ngx_http_request_t *r, ngx_http_variable_value_t *value, uintptr_t) {
    if (find_reported_admission(r) == nullptr) {
        value->not_found = 1;
        return NGX_OK;
    }
    ngx_msec_t wait_ms = 0;
    ngx_pool_cleanup_t *cursor = r->pool->cleanup;
    const ngx_http_limitry_admission_t *admission;
    while ((admission = ngx_http_limitry_get_next_admission(&cursor)) != nullptr) {
        wait_ms += (admission->is_decided ? admission->decided_at_ms : ngx_current_msec) -
                   admission->started_at_ms;
    }
    u_char *text = ngx_pnalloc(r->pool, NGX_INT64_LEN + sizeof ".000");
    if (text == nullptr) {
        return NGX_ERROR;
    }
    const u_char *end = ngx_sprintf(text, "%M.%03M", wait_ms / 1000, wait_ms % 1000);
    set_value(value, (ngx_str_t){end - text, text});
    return NGX_OK;
}

ngx_int_t ngx_http_limitry_add_variables(ngx_conf_t *cf) {
    struct {
        ngx_str_t name;
        ngx_http_get_variable_pt getter;
    } definitions[] = {
        {ngx_string("limitry_outcome"), get_outcome},
        {ngx_string("limitry_denied_by"), get_denied_by},
        {ngx_string("limitry_reason"), get_reason},
        {ngx_string("limitry_wait_time"), get_wait_time},
    };
    for (size_t index = 0; index < sizeof definitions / sizeof *definitions; index++) {
        ngx_http_variable_t *variable =
            ngx_http_add_variable(cf, &definitions[index].name, NGX_HTTP_VAR_NOCACHEABLE);
        if (variable == nullptr) {
            return NGX_ERROR;
        }
        variable->get_handler = definitions[index].getter;
    }
    return NGX_OK;
}
