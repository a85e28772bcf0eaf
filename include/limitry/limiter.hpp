// Rate limiters. Include limitry.hpp instead of this file.

#ifndef LIMITRY_LIMITER_HPP
#define LIMITRY_LIMITER_HPP

#include <netinet/in.h>

#include "base.hpp"

namespace limitry {

// A rule's text, such as "token-bucket 50/s burst 100", or several rules separated by semicolons.
// Converts implicitly from any string type.
class Rule {
  public:
    Rule(const char *text)
        : Rule(std::string_view(text ? text : throw_bad_rule("rule is NULL, expected a string"))) {}
    Rule(const std::string &text) : Rule(std::string_view(text)) {}
    Rule(std::string_view text) : text_(text) {
        // A NUL byte would truncate the C string.
        if (text.find('\0') != text.npos) {
            throw_bad_rule("rule contains a NUL byte, expected none");
        }
    }

    const char *get() const noexcept { return text_.c_str(); }

  private:
    static const char *throw_bad_rule(const char *message) {
        throw Error(LIMITRY_STATUS_BAD_RULE, message);
    }

    std::string text_;
};

// A number of tokens. Converts implicitly from any integer, but not from a floating-point number,
// which would be truncated. Converting a negative number throws Error.
class Tokens {
  public:
    template <class Integer, std::enable_if_t<std::is_integral_v<Integer>, int> = 0>
    Tokens(Integer count) : count_(static_cast<std::uint64_t>(count)) {
        if constexpr (std::is_signed_v<Integer>) {
            if (count < 0) {
                throw_negative(static_cast<long long>(count));
            }
        }
    }
    std::uint64_t get() const noexcept { return count_; }

  private:
    [[noreturn]] static void throw_negative(long long count) {
        const std::string message =
            "token count is negative: " + std::to_string(count) + ", expected 0 or more";
        throw Error(LIMITRY_STATUS_BAD_ARGUMENT, message.c_str());
    }

    std::uint64_t count_;
};

// The result of a rate-limit check. limitry_verdict documents each value.
enum class Verdict : std::uint32_t {
    invalid = LIMITRY_VERDICT_INVALID,
    allow = LIMITRY_VERDICT_ALLOW,
    delay = LIMITRY_VERDICT_DELAY,
    deny = LIMITRY_VERDICT_DENY,
    never = LIMITRY_VERDICT_NEVER,
    full = LIMITRY_VERDICT_FULL,
};

// The component that made a decision. limitry_source documents each value.
enum class Source : std::uint8_t {
    local = LIMITRY_SOURCE_LOCAL,
    redis = LIMITRY_SOURCE_REDIS,
    fallback = LIMITRY_SOURCE_FALLBACK,
};

// The cause of a denial. limitry_reason documents each value.
enum class Reason : std::uint8_t {
    none = LIMITRY_REASON_NONE,
    over_limit = LIMITRY_REASON_OVER_LIMIT,
    in_flight = LIMITRY_REASON_IN_FLIGHT,
    locked_out = LIMITRY_REASON_LOCKED_OUT,
    blocked = LIMITRY_REASON_BLOCKED,
    unavailable = LIMITRY_REASON_UNAVAILABLE,
    full = LIMITRY_REASON_FULL,
};

// The rate-limit headers of an HTTP response. Send those that have a value. limitry_decision
// documents each field.
struct Headers {
    std::optional<std::uint64_t> limit, remaining, reset, retry_after;
};

// The result of an operation on a limit. A denial consumes no tokens.
class [[nodiscard]] Decision {
  public:
    Decision() noexcept = default;
    explicit Decision(const limitry_decision &raw,
                      limitry_status status = LIMITRY_STATUS_OK) noexcept
        : raw_(raw), status_(status) {}

    // Returns the decision that `call`, a C call, writes to its limitry_decision argument.
    template <class Call> static Decision from(Call call) noexcept {
        Decision decision;
        decision.status_ = call(&decision.raw_);
        return decision;
    }

    Verdict verdict() const noexcept { return static_cast<Verdict>(raw_.verdict); }
    // Whether the request was admitted, immediately or after delay().
    bool allowed() const noexcept { return raw_.allowed; }
    explicit operator bool() const noexcept { return allowed(); }
    // The number of tokens left, rounded down.
    std::uint64_t remaining() const noexcept { return raw_.remaining; }
    // How long an admitted caller must wait before it proceeds.
    Duration delay() const noexcept { return detail::from_ns(allowed() ? raw_.wait_ns : 0); }
    // The time until a retry can be admitted, or nullopt for an admission or a permanent denial.
    std::optional<Duration> retry_after() const noexcept {
        return !raw_.allowed && raw_.wait_ns > 0 ? std::optional(detail::from_ns(raw_.wait_ns))
                                                 : std::nullopt;
    }
    // For Operation::take_up_to, the number of tokens consumed.
    std::uint64_t granted() const noexcept { return raw_.granted; }
    // For a refusal by several claims or rules, the index of the one that this decision describes.
    std::size_t refused_by() const noexcept { return raw_.refused_by; }
    // The cause of the denial, or of the denial that shadow mode suppressed.
    Reason reason() const noexcept { return static_cast<Reason>(raw_.reason); }
    // For a refusal by a rule, that rule's index in its limit.
    std::size_t refusing_rule() const noexcept { return raw_.refusing_rule; }
    // Whether the request was admitted only because its limit is in shadow mode.
    bool would_refuse() const noexcept { return raw_.would_refuse; }
    Source source() const noexcept { return static_cast<Source>(raw_.source); }
    // The HTTP header values. Only admit() and enter() set them.
    Headers headers() const noexcept {
        const auto to_optional = [](bool is_sent, std::uint64_t value) {
            return is_sent ? std::optional(value) : std::nullopt;
        };
        return {to_optional(raw_.has_limit, raw_.limit),
                to_optional(raw_.has_limit, raw_.remaining),
                to_optional(raw_.reset_s > 0, raw_.reset_s),
                to_optional(raw_.retry_after_s > 0, raw_.retry_after_s)};
    }
    // The error that made the verdict Verdict::invalid, or LIMITRY_STATUS_OK.
    limitry_status status() const noexcept { return status_; }

    const limitry_decision &get() const noexcept { return raw_; }

  private:
    limitry_decision raw_{};
    limitry_status status_ = LIMITRY_STATUS_OK;
};

// Borrows text or bytes, an integer or an IP address for one call. Keys of different types never
// share a counter.
class Key {
  public:
    explicit Key(limitry_key raw) noexcept : raw_(raw) {}
    Key(std::string_view bytes) noexcept : raw_(limitry_key_bytes(bytes.data(), bytes.size())) {}
    Key(const std::string &bytes) noexcept : Key(std::string_view(bytes)) {}
    Key(const char *text) noexcept : raw_(limitry_key_text(text)) {}
    template <class Integer, std::enable_if_t<std::is_integral_v<Integer>, int> = 0>
    Key(Integer number) noexcept : raw_(limitry_key_integer(static_cast<std::uint64_t>(number))) {}
    Key(const in_addr &address) noexcept : raw_(limitry_key_address(&address, sizeof address)) {}
    Key(const in6_addr &address) noexcept : raw_(limitry_key_address(&address, sizeof address)) {}

    limitry_key get() const noexcept { return raw_; }

  private:
    limitry_key raw_;
};

// Settings for a new limiter.
struct Options {
    // The limiter's time source, or nullptr for the system clock.
    const ManualClock *clock = nullptr;
    // For a keyed limiter, the maximum number of keys with nonzero usage. 0 selects 16 million.
    std::uint64_t max_keys = 0;
};

namespace detail {

template <class T, class New>
T *create_limiter(New call, const Rule &rule, const Options &options) {
    limitry_options raw{};
    raw.clock = get_clock_handle(options.clock);
    raw.max_keys = options.max_keys;
    return create_handle<T>(call, rule.get(), &raw);
}

} // namespace detail

// What a key has used under one rule. limitry_rule_usage documents each field.
struct RuleUsage {
    std::string rule;
    std::uint64_t limit, used, remaining;
    // nullopt for an in-flight rule, and for a rule that never refills.
    std::optional<Duration> reset_after;
};

namespace detail {

// Calls the C function `get` on `argument`, and returns the usage under each rule.
template <class Get, class Argument> std::vector<RuleUsage> get_usage(Get get, Argument argument) {
    const auto raw = get_value<limitry_usage>(get, argument);
    std::vector<RuleUsage> usage;
    for (std::size_t index = 0; index < raw.count; index++) {
        const limitry_rule_usage &rule = raw.rules[index];
        const bool has_reset = rule.reset_after_ns != UINT64_MAX;
        usage.push_back({rule.rule, rule.limit, rule.used, rule.remaining,
                         has_reset ? std::optional(from_ns(rule.reset_after_ns)) : std::nullopt});
    }
    return usage;
}

} // namespace detail

// A cost against one limit, for check_all. A claim borrows its limiter and its key's bytes.
using Claim = limitry_claim;

// Consumes the tokens of every claim, or of none. A denial is the decision of the claim with the
// maximum wait.
inline Decision check_all(const Claim *claims, std::size_t count) noexcept {
    return Decision::from([&](auto *out) { return limitry_check_all(claims, count, out); });
}

inline Decision check_all(std::initializer_list<Claim> claims) noexcept {
    return check_all(claims.begin(), claims.size());
}

class Query;

// A reservation of tokens, or the denial of one. Destroying it leaves the tokens consumed. Its
// limiter must be alive for poll, settle and cancel, and only one thread may use it at a time.
class [[nodiscard]] Reservation {
  public:
    Reservation(const Claim &claim, std::uint64_t max_wait_ns) noexcept {
        status_ = limitry_reserve(claim, max_wait_ns, &raw_);
    }
    // Returns the reservation that `call`, a C call, writes to its limitry_reservation argument.
    template <class Call> static Reservation from(Call call) noexcept {
        Reservation reservation;
        reservation.status_ = call(&reservation.raw_);
        return reservation;
    }
    Reservation(Reservation &&other) noexcept
        : raw_(std::exchange(other.raw_, {})), status_(other.status_) {}
    Reservation &operator=(Reservation &&other) noexcept {
        limitry_reservation previous = std::exchange(raw_, std::exchange(other.raw_, {}));
        limitry_keep(&previous);
        status_ = other.status_;
        return *this;
    }
    ~Reservation() { limitry_keep(&raw_); }

    // Whether the tokens were reserved, and the delay from that moment until they may be used.
    Decision decision() const noexcept { return Decision(raw_.decision, status_); }

    // Advances the reservation without blocking. Returns the time until the next poll, or nullopt
    // once the decision is final.
    std::optional<Duration> poll() noexcept {
        std::uint64_t sleep_ns = 0;
        status_ = limitry_poll(&raw_, &sleep_ns);
        return sleep_ns ? std::optional(detail::from_ns(sleep_ns)) : std::nullopt;
    }

    // Refunds the reserved tokens, unless their window has passed. If later reservations are queued
    // behind this one, its tokens are freed only when those have been cancelled too.
    void cancel() noexcept { limitry_cancel(&raw_); }

    // Ends the reservation at its `actual` cost. Unused tokens are refunded, and any excess cost
    // becomes debt.
    void settle(Tokens actual) noexcept {
        const limitry_decision decision = raw_.decision;
        limitry_settle(&raw_, actual.get());
        raw_.decision = decision;
    }

    // Runs settle() on a reservation from a shared or a named limit, and returns its key's usage
    // afterwards. If Redis does not reply, throws Error, and the settlement still applies.
    inline std::vector<RuleUsage> settle_with_usage(Tokens actual);

    // Starts settle_with_usage() without blocking. The query's usage() is the result.
    inline Query start_settlement(Tokens actual) noexcept;

  private:
    Reservation() noexcept : raw_(), status_(LIMITRY_STATUS_OK) {}

    limitry_reservation raw_;
    limitry_status status_;
};

// The result of enter(). An admission counts against an in-flight rule until this is destroyed or
// released. Its limit must outlive it.
class [[nodiscard]] LimitPermit {
  public:
    explicit LimitPermit(const Claim &claim) noexcept
        : decision_(Decision::from([&](auto *out) { return limitry_enter(claim, &raw_, out); })) {}
    LimitPermit(LimitPermit &&other) noexcept
        : raw_(std::exchange(other.raw_, {})), decision_(other.decision_) {}
    LimitPermit &operator=(LimitPermit &&other) noexcept {
        limitry_permit previous = std::exchange(raw_, std::exchange(other.raw_, {}));
        limitry_leave(&previous, LIMITRY_OUTCOME_SUCCESS, nullptr);
        decision_ = other.decision_;
        return *this;
    }
    ~LimitPermit() { release(); }

    Decision decision() const noexcept { return decision_; }
    explicit operator bool() const noexcept { return decision_.allowed(); }
    // Releases the permit. Later calls have no effect.
    void release() noexcept { limitry_leave(&raw_, LIMITRY_OUTCOME_SUCCESS, nullptr); }

  private:
    limitry_permit raw_;
    Decision decision_;
};

namespace detail {

// The operations of every kind of limit. `Keys` is empty for a Limiter, and Key for the others.
// limitry.h documents each operation in full.
template <class Self, class... Keys> class Operations {
  public:
    // Like check(), but faster, and returns only whether the call was admitted. Does not report a
    // leaky bucket's delay.
    [[nodiscard]] bool allow(Keys... key, Tokens cost = 1) const noexcept {
        return limitry_allow(self().claim(key..., cost));
    }

    // Checks an HTTP request, blocks for a leaky bucket's delay, and sets the decision's headers().
    Decision admit(Keys... key, Tokens cost = 1) const noexcept {
        return run(LIMITRY_OPERATION_ADMIT, self().claim(key..., cost));
    }

    // Like admit(), but the call counts against an in-flight rule until the permit is released.
    LimitPermit enter(Keys... key, Tokens cost = 1) const noexcept {
        return LimitPermit(self().claim(key..., cost));
    }

    // Returns the decision that check() would return, and consumes nothing.
    Decision peek(Keys... key, Tokens cost = 1) const noexcept {
        return run(LIMITRY_OPERATION_PEEK, self().claim(key..., cost));
    }

    // Returns what is in use under each rule, in the order of the rules. Throws Error with
    // LIMITRY_STATUS_UNAVAILABLE if Redis does not reply.
    std::vector<RuleUsage> usage(Keys... key) const {
        return get_usage(limitry_get_usage, self().claim(key..., 0));
    }

    // Consumes the available tokens, up to `max_tokens`, and returns their number.
    std::pair<std::uint64_t, Decision> take_up_to(Keys... key, Tokens max_tokens) const noexcept {
        std::uint64_t granted = 0;
        const auto decision = Decision::from([&](auto *out) {
            return limitry_take_up_to(self().claim(key..., max_tokens), &granted, out);
        });
        return {granted, decision};
    }

    // Consumes `amount` tokens even if they are not available. Later calls are denied until any
    // debt is repaid.
    Decision charge(Keys... key, Tokens amount) const noexcept {
        return run(LIMITRY_OPERATION_CHARGE, self().claim(key..., amount));
    }

    // Refunds `amount` tokens, up to the current usage.
    void refund(Keys... key, Tokens amount) const {
        throw_on_error(limitry_refund(self().claim(key..., amount)));
    }

    // Resets the balance to full, and clears any debt.
    void reset(Keys... key) const { throw_on_error(limitry_reset(self().claim(key..., 0))); }

    // Reserves `cost` tokens at the earliest available time, if that is within `max_wait`.
    template <class Rep, class Period>
    Reservation reserve(Keys... key, Tokens cost,
                        std::chrono::duration<Rep, Period> max_wait) const noexcept {
        return Reservation(self().claim(key..., cost), to_ns(max_wait));
    }

    // Reserves `cost` tokens, and blocks until they are available. Denies immediately if the wait
    // would exceed `max_wait`.
    template <class Rep, class Period>
    Decision wait(Keys... key, Tokens cost,
                  std::chrono::duration<Rep, Period> max_wait) const noexcept {
        return run(LIMITRY_OPERATION_WAIT, self().claim(key..., cost), to_ns(max_wait));
    }

  protected:
    static Decision run(std::uint32_t operation, const Claim &claim,
                        std::uint64_t max_wait_ns = 0) noexcept {
        return Decision::from(
            [&](auto *out) { return limitry_run(operation, &claim, max_wait_ns, out); });
    }

    template <class Set> void replace_rule(Set set_rule, const Rule &rule) const {
        set_value(set_rule, self().get(), *rule.get());
    }

    const Self &self() const noexcept { return static_cast<const Self &>(*this); }
};

// The additional operations of a limit with keys. `ChunkSize` is the number of keys of a batch that
// are passed to the C library in one call.
template <class Self, std::size_t ChunkSize> class KeyedOperations : public Operations<Self, Key> {
  public:
    // Checks each of a container's keys in order, and writes a Decision for each to out. An element
    // is any value that converts to a Key, or a std::pair of that and a cost.
    template <class Container, class Out>
    Out check_batch(const Container &requests, Out out) const {
        limitry_key keys[ChunkSize];
        std::uint64_t costs[ChunkSize];
        limitry_decision decisions[ChunkSize];
        for (auto next = std::begin(requests); next != std::end(requests);) {
            static_assert(std::is_lvalue_reference_v<decltype(*next)>,
                          "the keys must outlive the call");
            std::size_t count = 0;
            for (; count < ChunkSize && next != std::end(requests); ++next, ++count) {
                const Claim request = to_claim(*next);
                keys[count] = request.key;
                costs[count] = request.tokens;
            }
            const auto status =
                limitry_check_batch(to_claim(Key(0)), keys, costs, count, decisions);
            for (std::size_t i = 0; i < count; i++) {
                *out++ = Decision(decisions[i], status);
            }
        }
        return out;
    }

  private:
    Claim to_claim(Key key) const noexcept { return this->self().claim(key); }
    template <class K, class Cost> Claim to_claim(const std::pair<K, Cost> &request) const {
        return this->self().claim(request.first, request.second);
    }
};

} // namespace detail

// One limit, shared by every caller.
class Limiter : public detail::Operations<Limiter> {
  public:
    explicit Limiter(const Rule &rule, const Options &options = {})
        : handle_(detail::create_limiter<limitry_limiter>(limitry_limiter_new, rule, options)) {}

    // Consumes `cost` tokens if all of them are available, and otherwise none.
    Decision check(Tokens cost = 1) const noexcept {
        return Decision::from(
            [&](auto *out) { return limitry_limiter_check(get(), cost.get(), out); });
    }

    Claim claim(Tokens cost = 1) const noexcept { return limitry_limiter_claim(get(), cost.get()); }

    // Replaces the rule with another of the same algorithm. Usage carries over.
    void set_rule(const Rule &rule) const { replace_rule(limitry_limiter_set_rule, rule); }
    // Replaces a token bucket's rule. The available tokens carry over, instead of the usage.
    void set_rule_keeping_available(const Rule &rule) const {
        replace_rule(limitry_limiter_set_rule_keeping_available, rule);
    }

    const limitry_limiter *get() const noexcept { return handle_.get(); }

  private:
    detail::Handle<limitry_limiter, limitry_limiter_free> handle_;
};

// One rule, applied to each key separately.
class KeyedLimiter : public detail::KeyedOperations<KeyedLimiter, 32> {
  public:
    explicit KeyedLimiter(const Rule &rule, const Options &options = {})
        : handle_(detail::create_limiter<limitry_keyed>(limitry_keyed_new, rule, options)) {}

    // Consumes `cost` of the key's tokens if all of them are available, and otherwise none.
    Decision check(Key key, Tokens cost = 1) const noexcept {
        return Decision::from(
            [&](auto *out) { return limitry_keyed_check(get(), key.get(), cost.get(), out); });
    }

    Claim claim(Key key, Tokens cost = 1) const noexcept {
        return limitry_keyed_claim(get(), key.get(), cost.get());
    }

    // Replaces the rule with another of the same algorithm. Usage carries over.
    void set_rule(const Rule &rule) const { replace_rule(limitry_keyed_set_rule, rule); }
    // Resets every key to a full balance, and frees the keys' memory.
    void reset_all() const { detail::throw_on_error(limitry_keyed_reset_all(get())); }

    // The number of tracked keys, including idle keys that have not been evicted yet.
    std::size_t key_count() const {
        return detail::get_value<std::size_t>(limitry_keyed_key_count, get());
    }
    // The memory that the limiter uses, in bytes.
    std::size_t memory_bytes() const {
        return detail::get_value<std::size_t>(limitry_keyed_memory_bytes, get());
    }

    const limitry_keyed *get() const noexcept { return handle_.get(); }

  private:
    detail::Handle<limitry_keyed, limitry_keyed_free> handle_;
};

} // namespace limitry

#endif // LIMITRY_LIMITER_HPP
