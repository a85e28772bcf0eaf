/* Decides whether a request may continue past the preaccess phase.
 *
 * nginx clears a module's request context at an internal redirect. So an admission is stored only
 * as a cleanup of the request's pool, which lasts until the request ends, however it ends. */

#include "module.h"

static void release_admission(void *admission) { ngx_http_limitry_free_query(admission); }

ngx_http_limitry_admission_t *ngx_http_limitry_get_next_admission(ngx_pool_cleanup_t **cursor) {
    while (*cursor != nullptr) {
        const ngx_pool_cleanup_t *cleanup = *cursor;
        *cursor = cleanup->next;
        if (cleanup->handler == release_admission) {
            return cleanup->data;
        }
    }
    return nullptr;
}

const ngx_http_limitry_charge_t *
ngx_http_limitry_get_denied_charge(const ngx_http_limitry_admission_t *admission) {
    /* With one claim, `refused_by` is the index of a rule. */
    return &admission->charges[admission->charge_count > 1 ? admission->decision.refused_by : 0];
}

/* Returns whether an earlier location has charged `r` for the directive of `charge`, or at least
 * its cost to the same limit and key. */
static bool is_already_charged(const ngx_http_request_t *r,
                               const ngx_http_limitry_charge_t *charge) {
    ngx_pool_cleanup_t *cursor = r->pool->cleanup;
    const ngx_http_limitry_admission_t *admission;
    while ((admission = ngx_http_limitry_get_next_admission(&cursor)) != nullptr) {
        for (size_t index = 0; index < admission->charge_count; index++) {
            const ngx_http_limitry_charge_t *earlier = &admission->charges[index];
            if (earlier->directive == charge->directive ||
                (earlier->claim.tokens >= charge->claim.tokens &&
                 limitry_claim_covers(&earlier->claim, &charge->claim))) {
                return true;
            }
        }
    }
    return false;
}

ngx_int_t ngx_http_limitry_complete_admission(ngx_http_limitry_admission_t *admission,
                                              limitry_status status) {
    ngx_log_t *log = admission->request->connection->log;
    if (status != LIMITRY_STATUS_OK) {
        ngx_log_error(NGX_LOG_ERR, log, 0, "%V: %s", &admission->charges[0].directive->position,
                      limitry_status_text(status));
        return NGX_HTTP_INTERNAL_SERVER_ERROR;
    }
    admission->is_decided = true;
    admission->decided_at_ms = ngx_current_msec;
    if (admission->decision.allowed) {
        return NGX_DECLINED;
    }
    ngx_log_error(admission->conf->denial_log_level, log, 0, "request denied by limit \"%V\"",
                  &ngx_http_limitry_get_denied_charge(admission)->directive->name);
    return admission->conf->denial_status;
}

/* Starts the library's operation on the charges of `admission`. If the decision is final and holds
 * no permit, `*handle` stays NULL. */
static limitry_status start_operation(ngx_http_limitry_admission_t *admission,
                                      limitry_query **handle) {
    if (admission->charge_count > 1) {
        limitry_claim claims[LIMITRY_MAX_CLAIMS];
        for (size_t index = 0; index < admission->charge_count; index++) {
            claims[index] = admission->charges[index].claim;
        }
        return limitry_start_entering(claims, admission->charge_count, handle,
                                      &admission->decision);
    }
    const limitry_claim *claim = &admission->charges[0].claim;
    limitry_reservation reservation;
    if (limitry_enter_at_once(claim, &reservation)) {
        admission->decision = reservation.decision;
        return LIMITRY_STATUS_OK;
    }
    return limitry_start(LIMITRY_OPERATION_ENTER, claim, 0, handle, &admission->decision);
}

ngx_int_t ngx_http_limitry_admit_request(ngx_http_request_t *r) {
    const ngx_http_limitry_loc_conf_t *conf =
        ngx_http_get_module_loc_conf(r, ngx_http_limitry_module);
    if (conf->directives == nullptr || conf->directives->nelts == 0 || r != r->main) {
        return NGX_DECLINED;
    }
    ngx_pool_cleanup_t *cursor = r->pool->cleanup;
    const ngx_http_limitry_admission_t *previous = ngx_http_limitry_get_next_admission(&cursor);
    if (previous != nullptr && !previous->decision.allowed) {
        /* This is the error page of a denial, which consumes nothing. */
        return NGX_DECLINED;
    }

    ngx_http_limitry_admission_t *admission;
    ngx_pool_cleanup_t *cleanup = ngx_pool_cleanup_add(
        r->pool, sizeof *admission + conf->directives->nelts * sizeof *admission->charges);
    if (cleanup == nullptr) {
        return NGX_HTTP_INTERNAL_SERVER_ERROR;
    }
    admission = cleanup->data;
    *admission = (ngx_http_limitry_admission_t){
        .request = r, .conf = conf, .started_at_ms = ngx_current_msec};
    ngx_http_limitry_directive_t **directives = conf->directives->elts;
    for (ngx_uint_t index = 0; index < conf->directives->nelts; index++) {
        ngx_http_limitry_charge_t *charge = &admission->charges[admission->charge_count];
        const ngx_int_t result = ngx_http_limitry_compute_charge(r, directives[index], charge);
        if (result == NGX_ERROR) {
            return NGX_HTTP_INTERNAL_SERVER_ERROR;
        }
        if (result == NGX_OK && (previous == nullptr || !is_already_charged(r, charge))) {
            admission->charge_count++;
        }
    }
    if (admission->charge_count == 0) {
        return NGX_DECLINED;
    }
    cleanup->handler = release_admission;

    limitry_query *handle = nullptr;
    const limitry_status status = start_operation(admission, &handle);
    if (handle != nullptr) {
        return ngx_http_limitry_run_query(admission, handle);
    }
    return ngx_http_limitry_complete_admission(admission, status);
}
