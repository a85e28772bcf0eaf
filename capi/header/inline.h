/**
 * Returns the key for `len` bytes at `data`, which may be NULL if `len` is 0.
 */
LIMITRY_INLINE limitry_key limitry_key_bytes(const void *data, size_t len) {
    limitry_key key = {data, len, LIMITRY_KEY_KIND_BYTES};
    return key;
}

/**
 * Returns the key for a NUL-terminated string. If `text` is NULL, calls with the key fail with
 * LIMITRY_STATUS_NULL.
 */
LIMITRY_INLINE limitry_key limitry_key_text(const char *text) {
    return limitry_key_bytes(text, text ? strlen(text) : 1);
}

/**
 * Returns the key for an integer.
 */
LIMITRY_INLINE limitry_key limitry_key_integer(uint64_t number) {
    limitry_key key = {NULL, number, LIMITRY_KEY_KIND_INTEGER};
    return key;
}

/**
 * Returns the key for a `struct in_addr` or `struct in6_addr`, whose size is `len`.
 */
LIMITRY_INLINE limitry_key limitry_key_address(const void *address, size_t len) {
    limitry_key key = {address, len, LIMITRY_KEY_KIND_ADDRESS};
    return key;
}

/**
 * Consumes `cost` of the key's tokens if all of them are available, and otherwise none.
 */
LIMITRY_INLINE limitry_status limitry_keyed_check(const limitry_keyed *keyed,
                                                  limitry_key key,
                                                  uint64_t cost,
                                                  limitry_decision *decision) {
    return limitry_keyed_check_parts(keyed, key.data, key.len, key.kind, cost, decision);
}

/**
 * Returns a claim of `tokens` against a limiter.
 */
LIMITRY_INLINE limitry_claim limitry_limiter_claim(const limitry_limiter *limiter,
                                                   uint64_t tokens) {
    limitry_claim claim = {
        limiter, LIMITRY_KIND_LIMITER, {NULL, 0, LIMITRY_KEY_KIND_BYTES}, tokens};
    return claim;
}

/**
 * Returns a claim of `tokens` against one key of a keyed limiter.
 */
LIMITRY_INLINE limitry_claim limitry_keyed_claim(const limitry_keyed *keyed,
                                                 limitry_key key,
                                                 uint64_t tokens) {
    limitry_claim claim = {keyed, LIMITRY_KIND_KEYED, key, tokens};
    return claim;
}

/**
 * Returns a claim of `tokens` against one key of a shared limiter.
 */
LIMITRY_INLINE limitry_claim limitry_shared_claim(const limitry_shared *shared,
                                                  limitry_key key,
                                                  uint64_t tokens) {
    limitry_claim claim = {shared, LIMITRY_KIND_SHARED, key, tokens};
    return claim;
}

/**
 * Returns a claim of `tokens` against one key of a named limit.
 */
LIMITRY_INLINE limitry_claim limitry_limit_claim(const limitry_limit *limit,
                                                 limitry_key key,
                                                 uint64_t tokens) {
    limitry_claim claim = {limit, LIMITRY_KIND_LIMIT, key, tokens};
    return claim;
}

/**
 * Consumes the claim's tokens if all of them are available, and otherwise none.
 */
LIMITRY_INLINE limitry_status limitry_check(limitry_claim claim, limitry_decision *decision) {
    return limitry_run(LIMITRY_OPERATION_CHECK, &claim, 0, decision);
}

/**
 * Like `limitry_check`, but faster, and returns only whether the claim was admitted. Returns false
 * on an error. Does not report a leaky bucket's delay.
 */
LIMITRY_INLINE bool limitry_allow(limitry_claim claim) {
    const limitry_key key = claim.key;
    limitry_decision decision;
    switch (claim.kind) {
    case LIMITRY_KIND_LIMITER:
        return limitry_allow_limiter((const limitry_limiter *)claim.handle, claim.tokens);
    case LIMITRY_KIND_KEYED:
        return limitry_allow_keyed((const limitry_keyed *)claim.handle, key.data, key.len, key.kind,
                                   claim.tokens);
    case LIMITRY_KIND_LIMIT:
        return limitry_allow_limit((const limitry_limit *)claim.handle, key.data, key.len, key.kind,
                                   claim.tokens);
    default:
        limitry_check(claim, &decision);
        return decision.allowed;
    }
}

/**
 * Checks an HTTP request, blocks for a leaky bucket's delay, and sets the header values in
 * `decision`.
 */
LIMITRY_INLINE limitry_status limitry_admit(limitry_claim claim, limitry_decision *decision) {
    return limitry_run(LIMITRY_OPERATION_ADMIT, &claim, 0, decision);
}

/**
 * Stores the decision that `limitry_check` would make, and consumes nothing.
 */
LIMITRY_INLINE limitry_status limitry_peek(limitry_claim claim, limitry_decision *decision) {
    return limitry_run(LIMITRY_OPERATION_PEEK, &claim, 0, decision);
}

/**
 * Consumes the claim's tokens even if they are not available. Any excess becomes debt.
 */
LIMITRY_INLINE limitry_status limitry_charge(limitry_claim claim, limitry_decision *decision) {
    return limitry_run(LIMITRY_OPERATION_CHARGE, &claim, 0, decision);
}

/**
 * Refunds the claim's tokens, up to the current usage.
 */
LIMITRY_INLINE limitry_status limitry_refund(limitry_claim claim) {
    limitry_decision decision;
    return limitry_run(LIMITRY_OPERATION_REFUND, &claim, 0, &decision);
}

/**
 * Resets the balance of the claim's key to full.
 */
LIMITRY_INLINE limitry_status limitry_reset(limitry_claim claim) {
    limitry_decision decision;
    return limitry_run(LIMITRY_OPERATION_RESET, &claim, 0, &decision);
}

/**
 * Blocks until the claim's tokens are available, and consumes them. Denies immediately if the wait
 * would exceed `max_wait_ns`.
 */
LIMITRY_INLINE limitry_status limitry_wait(limitry_claim claim,
                                           uint64_t max_wait_ns,
                                           limitry_decision *decision) {
    return limitry_run(LIMITRY_OPERATION_WAIT, &claim, max_wait_ns, decision);
}

/**
 * Consumes as many of the claim's tokens as are available, and stores their number in `granted`.
 */
LIMITRY_INLINE limitry_status limitry_take_up_to(limitry_claim claim,
                                                 uint64_t *granted,
                                                 limitry_decision *decision) {
    limitry_status status =
        limitry_run(LIMITRY_OPERATION_TAKE_UP_TO, granted ? &claim : NULL, 0, decision);
    if (granted) {
        *granted = decision ? decision->granted : 0;
    }
    return status;
}

/**
 * Advances `reservation` without blocking. Stores in `sleep_ns` the time until the next poll, or 0
 * if the reservation's decision is final.
 */
LIMITRY_INLINE limitry_status limitry_poll(limitry_reservation *reservation, uint64_t *sleep_ns) {
    return limitry_query_poll(reservation ? (limitry_query *)(void *)reservation->opaque : NULL,
                              NULL, 0, sleep_ns, reservation ? &reservation->decision : NULL);
}

/**
 * Cancels `reservation` and refunds its tokens, unless its window has passed. If later reservations
 * are queued behind it, its tokens are freed only when those have been cancelled too.
 */
LIMITRY_INLINE limitry_status limitry_cancel(limitry_reservation *reservation) {
    return limitry_settle(reservation, 0);
}

/**
 * Calls `limitry_check_batch` on a keyed limiter.
 */
LIMITRY_INLINE limitry_status limitry_keyed_check_batch(const limitry_keyed *keyed,
                                                        const limitry_key *keys,
                                                        const uint64_t *costs,
                                                        size_t count,
                                                        limitry_decision *decisions) {
    limitry_claim claim = limitry_keyed_claim(keyed, limitry_key_integer(0), 0);
    return limitry_check_batch(claim, keys, costs, count, decisions);
}

/**
 * An operation on a key, for the `_run` and `_start` functions of shared and named limits.
 */
typedef struct limitry_request {
    /** A `limitry_operation`. */
    uint32_t operation;
    limitry_key key;
    uint64_t tokens;
    uint64_t max_wait_ns;
} limitry_request;

/**
 * Passes `request` on `handle`, whose `limitry_kind` is `kind`, to `limitry_run` if `is_blocking`
 * is set, and otherwise to `limitry_start`.
 */
LIMITRY_INLINE limitry_status limitry_request_on(const void *handle,
                                                 uint32_t kind,
                                                 const limitry_request *request,
                                                 limitry_query **query,
                                                 bool is_blocking,
                                                 limitry_decision *decision) {
    const limitry_request empty_request = {0, {NULL, 0, 0}, 0, 0};
    const limitry_request *fields = request ? request : &empty_request;
    limitry_claim claim = {request ? handle : NULL, kind, fields->key, fields->tokens};
    return is_blocking
               ? limitry_run(fields->operation, &claim, fields->max_wait_ns, decision)
               : limitry_start(fields->operation, &claim, fields->max_wait_ns, query, decision);
}

/**
 * Calls `limitry_check` for `cost` tokens of `key` on a shared limiter.
 */
LIMITRY_INLINE limitry_status limitry_shared_check(const limitry_shared *shared,
                                                   limitry_key key,
                                                   uint64_t cost,
                                                   limitry_decision *decision) {
    limitry_claim claim = {shared, LIMITRY_KIND_SHARED, key, cost};
    return limitry_run(LIMITRY_OPERATION_CHECK, &claim, 0, decision);
}

/**
 * Calls `limitry_run` for `request` on a shared limiter.
 */
LIMITRY_INLINE limitry_status limitry_shared_run(const limitry_shared *shared,
                                                 const limitry_request *request,
                                                 limitry_decision *decision) {
    return limitry_request_on(shared, LIMITRY_KIND_SHARED, request, NULL, true, decision);
}

/**
 * Calls `limitry_start` for `request` on a shared limiter.
 */
LIMITRY_INLINE limitry_status limitry_shared_start(const limitry_shared *shared,
                                                   const limitry_request *request,
                                                   limitry_query **query,
                                                   limitry_decision *decision) {
    return limitry_request_on(shared, LIMITRY_KIND_SHARED, request, query, false, decision);
}

/**
 * Calls `limitry_check` for `cost` tokens of `key` on a named limit.
 */
LIMITRY_INLINE limitry_status limitry_limit_check(const limitry_limit *limit,
                                                  limitry_key key,
                                                  uint64_t cost,
                                                  limitry_decision *decision) {
    limitry_claim claim = {limit, LIMITRY_KIND_LIMIT, key, cost};
    return limitry_run(LIMITRY_OPERATION_CHECK, &claim, 0, decision);
}

/**
 * Calls `limitry_run` for `request` on a named limit.
 */
LIMITRY_INLINE limitry_status limitry_limit_run(const limitry_limit *limit,
                                                const limitry_request *request,
                                                limitry_decision *decision) {
    return limitry_request_on(limit, LIMITRY_KIND_LIMIT, request, NULL, true, decision);
}

/**
 * Calls `limitry_start` for `request` on a named limit.
 */
LIMITRY_INLINE limitry_status limitry_limit_start(const limitry_limit *limit,
                                                  const limitry_request *request,
                                                  limitry_query **query,
                                                  limitry_decision *decision) {
    return limitry_request_on(limit, LIMITRY_KIND_LIMIT, request, query, false, decision);
}

/**
 * Denies `key` for `duration_ns`, up to a year, under every plan that has rules, and in every
 * process that shares the limit. Pauses overlap and do not add up, and a reset ends one. A paused
 * key is denied with LIMITRY_REASON_LOCKED_OUT. `decision` is an admission unless the pause could
 * not be stored.
 */
LIMITRY_INLINE limitry_status limitry_limit_pause(const limitry_limit *limit,
                                                  limitry_key key,
                                                  uint64_t duration_ns,
                                                  limitry_decision *decision) {
    limitry_claim claim = limitry_limit_claim(limit, key, 0);
    return limitry_run(LIMITRY_OPERATION_PAUSE, &claim, duration_ns, decision);
}
