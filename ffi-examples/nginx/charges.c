/* Computes the key, plan and cost that a limitry_limit directive gives a request. */

#include "module.h"

/* Stores the value of `parameter` in `value`, which is empty if the directive does not have it. */
static ngx_int_t evaluate_parameter(ngx_http_request_t *r,
                                    const ngx_http_limitry_parameter_t *parameter,
                                    ngx_str_t *value) {
    *value = (ngx_str_t)ngx_null_string;
    if (parameter->complex_value == nullptr) {
        return NGX_OK;
    }
    if (parameter->variable_index == NGX_ERROR) {
        return ngx_http_complex_value(r, parameter->complex_value, value);
    }
    /* Unlike a complex value, a variable can be read with no allocation and no copy. */
    const ngx_http_variable_value_t *variable =
        ngx_http_get_flushed_variable(r, parameter->variable_index);
    if (variable != nullptr && !variable->not_found) {
        *value = (ngx_str_t){variable->len, variable->data};
    }
    return NGX_OK;
}

/* Stores in `joined` the values of all request headers with the lower-case `name`, joined by
 * commas. If `joined->data` is NULL, it only computes the length. */
static void join_header_values(const ngx_http_request_t *r, const char *name, ngx_str_t *joined) {
    const size_t name_length = ngx_strlen(name);
    joined->len = 0;
    for (const ngx_list_part_t *part = &r->headers_in.headers.part; part; part = part->next) {
        const ngx_table_elt_t *headers = part->elts;
        for (ngx_uint_t index = 0; index < part->nelts; index++) {
            const ngx_table_elt_t *header = &headers[index];
            if (header->hash == 0 || header->key.len != name_length ||
                ngx_strncasecmp(header->key.data, (u_char *)name, name_length) != 0) {
                continue;
            }
            const size_t separator_length = joined->len > 0;
            if (joined->data != nullptr) {
                ngx_memcpy(joined->data + joined->len, ",", separator_length);
                ngx_memcpy(joined->data + joined->len + separator_length, header->value.data,
                           header->value.len);
            }
            joined->len += separator_length + header->value.len;
        }
    }
}

/* Returns the address of the peer of `connection`, whose length is 0 for a Unix socket. */
static limitry_address get_peer_address(const ngx_connection_t *connection) {
    limitry_address peer = {};
    const ngx_sockaddr_t *socket_address = (const ngx_sockaddr_t *)connection->sockaddr;
    if (connection->sockaddr->sa_family == AF_INET) {
        peer.len = sizeof(struct in_addr);
        ngx_memcpy(peer.bytes, &socket_address->sockaddr_in.sin_addr, sizeof(struct in_addr));
    } else if (connection->sockaddr->sa_family == AF_INET6) {
        peer.len = sizeof(struct in6_addr);
        ngx_memcpy(peer.bytes, &socket_address->sockaddr_in6.sin6_addr, sizeof(struct in6_addr));
    }
    return peer;
}

/* Stores in `client` the peer's address, or if the rules file trusts the peer as a proxy, the
 * address that it has forwarded. */
static ngx_int_t find_client_address(ngx_http_request_t *r,
                                     const ngx_http_limitry_directive_t *directive,
                                     limitry_address *client) {
    const limitry_address peer = get_peer_address(r->connection);
    const limitry_client_header *header = ngx_http_limitry_get_client_header(
        ngx_http_get_module_main_conf(r, ngx_http_limitry_module));
    *client = peer;
    if (header->name[0] != '\0') {
        ngx_str_t forwarded_for = ngx_null_string;
        join_header_values(r, header->name, &forwarded_for);
        forwarded_for.data = ngx_pnalloc(r->pool, forwarded_for.len);
        if (forwarded_for.data == nullptr) {
            return NGX_ERROR;
        }
        join_header_values(r, header->name, &forwarded_for);
        limitry_limit_client_address(directive->limit, peer.bytes, peer.len,
                                     (const char *)forwarded_for.data, forwarded_for.len, client);
    }
    if (client->len == 0) {
        ngx_log_error(NGX_LOG_ERR, r->connection->log, 0,
                      "%V: the request has neither a key nor an IP address", &directive->position);
        return NGX_ERROR;
    }
    return NGX_OK;
}

/* Stores in `tokens` the cost of `r` under `directive`, which is 1 if its value is empty. */
static ngx_int_t compute_cost(ngx_http_request_t *r, const ngx_http_limitry_directive_t *directive,
                              uint64_t *tokens) {
    ngx_str_t text;
    if (evaluate_parameter(r, &directive->cost, &text) != NGX_OK) {
        return NGX_ERROR;
    }
    const off_t cost = text.len == 0 ? 1 : ngx_atoof(text.data, text.len);
    if (cost == NGX_ERROR) {
        /* The value may come from the client, so the message has only its source. */
        ngx_log_error(NGX_LOG_ERR, r->connection->log, 0,
                      "%V: the value of cost=%V is not a whole number from 0 to %O",
                      &directive->position, &directive->cost.complex_value->value,
                      (off_t)NGX_MAX_OFF_T_VALUE);
        return NGX_ERROR;
    }
    *tokens = cost;
    return NGX_OK;
}

ngx_int_t ngx_http_limitry_compute_charge(ngx_http_request_t *r,
                                          const ngx_http_limitry_directive_t *directive,
                                          ngx_http_limitry_charge_t *charge) {
    ngx_str_t skip;
    if (evaluate_parameter(r, &directive->skip, &skip) != NGX_OK) {
        return NGX_ERROR;
    }
    if (skip.len > 1 || (skip.len == 1 && skip.data[0] != '0')) {
        return NGX_DECLINED;
    }

    ngx_str_t key_text;
    ngx_str_t plan_name;
    uint64_t tokens;
    if (evaluate_parameter(r, &directive->key, &key_text) != NGX_OK ||
        evaluate_parameter(r, &directive->plan, &plan_name) != NGX_OK ||
        compute_cost(r, directive, &tokens) != NGX_OK) {
        return NGX_ERROR;
    }

    limitry_key key = limitry_key_bytes(key_text.data, key_text.len);
    if (key_text.len == 0) {
        if (find_client_address(r, directive, &charge->address) != NGX_OK) {
            return NGX_ERROR;
        }
        key = limitry_key_address(charge->address.bytes, charge->address.len);
    }

    const limitry_limit *limit = directive->limit;
    if (plan_name.len > 0) {
        const limitry_status status = limitry_limit_plan(
            directive->limit, (const char *)plan_name.data, plan_name.len, &limit);
        if (status != LIMITRY_STATUS_OK) {
            ngx_log_error(NGX_LOG_ERR, r->connection->log, 0, "%V: limitry_limit_plan() failed: %s",
                          &directive->position, limitry_status_text(status));
            return NGX_ERROR;
        }
    }
    charge->directive = directive;
    charge->claim = limitry_limit_claim(limit, key, tokens);
    return NGX_OK;
}
