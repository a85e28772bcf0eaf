/* The header filter, which reports a request's admissions in its response. */

#include "module.h"

/* The X-RateLimit headers of one set share a suffix, which may be empty. */
enum { LIMIT_FIELD, REMAINING_FIELD, RESET_FIELD, MAX_FIELD_COUNT };

static const ngx_str_t PLAIN_NAMES[MAX_FIELD_COUNT] = {
    ngx_string("X-RateLimit-Limit"),
    ngx_string("X-RateLimit-Remaining"),
    ngx_string("X-RateLimit-Reset"),
};

/* The headers that report one limit. */
typedef struct {
    size_t count;
    ngx_keyval_t fields[MAX_FIELD_COUNT];
} field_set;

/* A limit's claim, and a decision with its header values. */
typedef struct {
    const limitry_claim *claim;
    limitry_decision decision;
} limit_report;

static ngx_http_output_header_filter_pt next_header_filter;

ngx_int_t ngx_http_limitry_add_header(ngx_http_request_t *r, ngx_str_t name, ngx_str_t value) {
    ngx_table_elt_t *header = ngx_list_push(&r->headers_out.headers);
    if (header == nullptr) {
        return NGX_ERROR;
    }
    *header = (ngx_table_elt_t){.hash = 1, .key = name, .value = value};
    return NGX_OK;
}

/* Returns the first response header whose name is `prefix` followed by `suffix`, or NULL. */
static ngx_table_elt_t *find_header(const ngx_http_request_t *r, ngx_str_t prefix,
                                    ngx_str_t suffix) {
    for (const ngx_list_part_t *part = &r->headers_out.headers.part; part; part = part->next) {
        ngx_table_elt_t *headers = part->elts;
        for (ngx_uint_t index = 0; index < part->nelts; index++) {
            const ngx_str_t name = headers[index].key;
            if (headers[index].hash != 0 && name.len == prefix.len + suffix.len &&
                ngx_strncasecmp(name.data, prefix.data, prefix.len) == 0 &&
                ngx_strncasecmp(name.data + prefix.len, suffix.data, suffix.len) == 0) {
                return &headers[index];
            }
        }
    }
    return nullptr;
}

static ngx_int_t format_number(ngx_pool_t *pool, uint64_t number, ngx_str_t *text) {
    u_char *buffer = ngx_pnalloc(pool, NGX_INT64_LEN);
    if (buffer == nullptr) {
        return NGX_ERROR;
    }
    *text = (ngx_str_t){ngx_sprintf(buffer, "%uL", number) - buffer, buffer};
    return NGX_OK;
}

/* Stores in `set` the X-RateLimit headers with no suffix for `decision`. */
static ngx_int_t format_plain_fields(ngx_pool_t *pool, const limitry_decision *decision,
                                     field_set *set) {
    const uint64_t values[] = {decision->limit, decision->remaining, decision->reset_s};
    set->count = decision->reset_s > 0 ? MAX_FIELD_COUNT : RESET_FIELD;
    for (size_t index = 0; index < set->count; index++) {
        set->fields[index].key = PLAIN_NAMES[index];
        if (format_number(pool, values[index], &set->fields[index].value) != NGX_OK) {
            return NGX_ERROR;
        }
    }
    return NGX_OK;
}

/* Stores in `set` the headers that the rules file selects for `report`. */
static ngx_int_t format_named_fields(ngx_pool_t *pool, const limit_report *report, field_set *set) {
    char *text;
    if (limitry_format_headers(*report->claim, &report->decision, &text) != LIMITRY_STATUS_OK) {
        return NGX_ERROR;
    }
    u_char *line = ngx_pstrdup(pool, &(ngx_str_t){ngx_strlen(text) + 1, (u_char *)text});
    limitry_text_free(text);
    if (line == nullptr) {
        return NGX_ERROR;
    }
    /* Each line has the form "Name: value\r\n". */
    for (set->count = 0; *line != '\0' && set->count < MAX_FIELD_COUNT; set->count++) {
        const size_t name_length = strcspn((const char *)line, ":");
        u_char *value = line + name_length + ngx_strlen(": ");
        const size_t value_length = strcspn((const char *)value, "\r");
        set->fields[set->count] = (ngx_keyval_t){{name_length, line}, {value_length, value}};
        line = value + value_length + ngx_strlen(CRLF);
    }
    return NGX_OK;
}

/* Resolves a conflict between the X-RateLimit headers with `suffix` for `decision`, and any that
 * the response has from an upstream or another limit. Returns false if those have no more tokens
 * remaining than an admission. Otherwise removes them, and returns true. */
static bool remove_looser_headers(ngx_http_request_t *r, const limitry_decision *decision,
                                  ngx_str_t suffix) {
    ngx_table_elt_t *header = find_header(r, PLAIN_NAMES[REMAINING_FIELD], suffix);
    if (header != nullptr && decision->allowed) {
        const off_t remaining = ngx_atoof(header->value.data, header->value.len);
        if (remaining != NGX_ERROR && (uint64_t)remaining <= decision->remaining) {
            return false;
        }
    }
    for (size_t index = 0; index < MAX_FIELD_COUNT; index++) {
        while ((header = find_header(r, PLAIN_NAMES[index], suffix)) != nullptr) {
            header->hash = 0;
        }
    }
    return true;
}

static ngx_int_t add_report(ngx_http_request_t *r, const limit_report *report, bool is_plain) {
    if (!report->decision.has_limit) {
        return NGX_OK;
    }
    field_set set;
    if ((is_plain ? format_plain_fields(r->pool, &report->decision, &set)
                  : format_named_fields(r->pool, report, &set)) != NGX_OK) {
        return NGX_ERROR;
    }
    /* The IETF's fields are lists, so only X-RateLimit headers can conflict. */
    if (set.count > 0 && set.fields[LIMIT_FIELD].key.data[0] == 'X') {
        const ngx_str_t name = set.fields[LIMIT_FIELD].key;
        const size_t prefix_length = PLAIN_NAMES[LIMIT_FIELD].len;
        const ngx_str_t suffix = {name.len - prefix_length, name.data + prefix_length};
        if (!remove_looser_headers(r, &report->decision, suffix)) {
            return NGX_OK;
        }
    }
    for (size_t index = 0; index < set.count; index++) {
        if (ngx_http_limitry_add_header(r, set.fields[index].key, set.fields[index].value) !=
            NGX_OK) {
            return NGX_ERROR;
        }
    }
    return NGX_OK;
}

/* Adds `report` to `reports`. Of two reports on one limit, the one with fewer tokens is kept. */
static ngx_int_t collect_report(ngx_array_t *reports, const limit_report *report) {
    if (!report->decision.has_limit) {
        return NGX_OK;
    }
    limit_report *others = reports->elts;
    for (ngx_uint_t index = 0; index < reports->nelts; index++) {
        if (limitry_limit_is_same(others[index].claim->handle, report->claim->handle)) {
            if (report->decision.remaining < others[index].decision.remaining) {
                others[index] = *report;
            }
            return NGX_OK;
        }
    }
    limit_report *element = ngx_array_push(reports);
    if (element == nullptr) {
        return NGX_ERROR;
    }
    *element = *report;
    return NGX_OK;
}

/* Adds each limit's own headers to the response of the admitted request `r`. */
static ngx_int_t add_named_reports(ngx_http_request_t *r) {
    ngx_array_t reports;
    if (ngx_array_init(&reports, r->pool, 2, sizeof(limit_report)) != NGX_OK) {
        return NGX_ERROR;
    }
    ngx_pool_cleanup_t *cursor = r->pool->cleanup;
    const ngx_http_limitry_admission_t *admission;
    while ((admission = ngx_http_limitry_get_next_admission(&cursor)) != nullptr) {
        if (!admission->conf->sends_headers) {
            continue;
        }
        for (size_t index = 0; index < admission->charge_count; index++) {
            limit_report report = {&admission->charges[index].claim, admission->decision};
            if (admission->charge_count > 1) {
                limitry_query_get_claim_headers(ngx_http_limitry_get_query_handle(admission), index,
                                                &report.decision);
            }
            if (collect_report(&reports, &report) != NGX_OK) {
                return NGX_ERROR;
            }
        }
    }
    const limit_report *elements = reports.elts;
    for (ngx_uint_t index = 0; index < reports.nelts; index++) {
        if (add_report(r, &elements[index], false) != NGX_OK) {
            return NGX_ERROR;
        }
    }
    return NGX_OK;
}

static bool has_plain_headers(ngx_http_request_t *r) {
    return ngx_http_limitry_get_client_header(
               ngx_http_get_module_main_conf(r, ngx_http_limitry_module))
        ->has_plain_headers;
}

/* Adds the headers of every admission to the response of the admitted request `r`. */
static ngx_int_t add_admission_headers(ngx_http_request_t *r) {
    ngx_pool_cleanup_t *cursor = r->pool->cleanup;
    const ngx_http_limitry_admission_t *admission;
    while ((admission = ngx_http_limitry_get_next_admission(&cursor)) != nullptr) {
        if (!admission->conf->sends_headers) {
            continue;
        }
        if (!has_plain_headers(r)) {
            return add_named_reports(r);
        }
        /* The decision describes the charge with the fewest tokens remaining. */
        if (add_report(r, &(limit_report){.decision = admission->decision}, true) != NGX_OK) {
            return NGX_ERROR;
        }
    }
    return NGX_OK;
}

/* Adds a header, unless an error page has already set one with that `name`. */
static ngx_int_t add_missing_header(ngx_http_request_t *r, ngx_str_t name, ngx_str_t value) {
    if (find_header(r, name, (ngx_str_t)ngx_string("")) != nullptr) {
        return NGX_OK;
    }
    return ngx_http_limitry_add_header(r, name, value);
}

static ngx_int_t add_denial_headers(ngx_http_request_t *r,
                                    const ngx_http_limitry_admission_t *denial) {
    const limit_report report = {&ngx_http_limitry_get_denied_charge(denial)->claim,
                                 denial->decision};
    if (denial->conf->sends_headers && add_report(r, &report, has_plain_headers(r)) != NGX_OK) {
        return NGX_ERROR;
    }
    ngx_str_t seconds;
    if (denial->decision.retry_after_s > 0 &&
        (format_number(r->pool, denial->decision.retry_after_s, &seconds) != NGX_OK ||
         add_missing_header(r, (ngx_str_t)ngx_string("Retry-After"), seconds) != NGX_OK)) {
        return NGX_ERROR;
    }
    /* A denial applies to one client, so no cache may serve it to another. Cache-Control is a list,
     * in which no-store overrides any directive from an error page. */
    return ngx_http_limitry_add_header(r, (ngx_str_t)ngx_string("Cache-Control"),
                                       (ngx_str_t)ngx_string("no-store"));
}

static ngx_int_t filter_headers(ngx_http_request_t *r) {
    ngx_pool_cleanup_t *cursor = r == r->main ? r->pool->cleanup : nullptr;
    const ngx_http_limitry_admission_t *latest = ngx_http_limitry_get_next_admission(&cursor);
    if (latest != nullptr && latest->is_decided &&
        (latest->decision.allowed ? add_admission_headers(r) : add_denial_headers(r, latest)) !=
            NGX_OK) {
        return NGX_ERROR;
    }
    return next_header_filter(r);
}

void ngx_http_limitry_install_header_filter(void) {
    next_header_filter = ngx_http_top_header_filter;
    ngx_http_top_header_filter = filter_headers;
}
