// Asynchronous operations. Include limitry.hpp instead of this file.

#ifndef LIMITRY_QUERY_HPP
#define LIMITRY_QUERY_HPP

#include "limiter.hpp"

namespace limitry {

// The operation that a query runs. limitry_operation documents each value.
enum class Operation : std::uint32_t {
    check = LIMITRY_OPERATION_CHECK,
    admit = LIMITRY_OPERATION_ADMIT,
    enter = LIMITRY_OPERATION_ENTER,
    wait_to_enter = LIMITRY_OPERATION_WAIT_TO_ENTER,
    peek = LIMITRY_OPERATION_PEEK,
    wait = LIMITRY_OPERATION_WAIT,
    refund = LIMITRY_OPERATION_REFUND,
    reset = LIMITRY_OPERATION_RESET,
    charge = LIMITRY_OPERATION_CHARGE,
    take_up_to = LIMITRY_OPERATION_TAKE_UP_TO,
    usage = LIMITRY_OPERATION_USAGE,
    pause = LIMITRY_OPERATION_PAUSE,
};

// An event-loop notifier: a file descriptor that is readable while any query is ready to be polled.
class Bell {
  public:
    Bell() : handle_(detail::create_handle<limitry_bell>(limitry_bell_new)) {}

    // The file descriptor to watch for readability. Do not read or close it.
    int fd() const { return detail::get_value<int>(limitry_bell_fd, get()); }

    // Dequeues the tag of a query that is ready, if any, without blocking.
    std::optional<std::uint64_t> take() const {
        std::uint64_t tag = 0;
        std::size_t count = 0;
        detail::throw_on_error(limitry_bell_take(get(), &tag, 1, &count));
        return count ? std::optional(tag) : std::nullopt;
    }

    const limitry_bell *get() const noexcept { return handle_.get(); }

  private:
    detail::Handle<limitry_bell, limitry_bell_free> handle_;
};

// An asynchronous operation, for an event loop. Destroying a query that waits for reserved tokens
// cancels the reservation. Only one thread may use a query at a time.
class [[nodiscard]] Query {
  public:
    // Runs a C call that starts a query.
    template <class Start> static Query from(Start start) noexcept {
        Query query;
        limitry_query *raw = nullptr;
        query.decision_ = Decision::from([&](auto *out) { return start(&raw, out); });
        query.handle_.reset(raw);
        return query;
    }

    // Advances the query without blocking. Returns nullopt once the decision is final. Otherwise
    // poll again after the returned time, or earlier when `bell` yields `tag`.
    std::optional<Duration> poll(const Bell &bell, std::uint64_t tag) noexcept {
        return poll(bell.get(), tag);
    }

    // Advances the query without blocking and without a Bell. Returns the time until the next poll,
    // which is at most 10 ms while the query waits for a permit, or nullopt once the decision is
    // final.
    std::optional<Duration> poll() noexcept { return poll(nullptr, 0); }

    // Blocks until the decision is final, and returns it.
    Decision finish() noexcept {
        if (handle_) {
            decision_ =
                Decision::from([&](auto *out) { return limitry_query_finish(handle_.get(), out); });
        }
        return decision_;
    }

    // The query's decision, which is a denial until it is final.
    Decision decision() const noexcept { return decision_; }
    explicit operator bool() const noexcept { return decision_.allowed(); }

    // Refunds the tokens that an admitted Operation::enter or Operation::wait_to_enter has consumed
    // from a shared or a named limit. Use it for a request that will not be served.
    void cancel_admission() noexcept { limitry_query_give_back(handle_.get()); }

    // The result of an Operation::usage. Blocks unless the decision is final, and throws as a
    // limit's usage() does.
    std::vector<RuleUsage> usage() {
        detail::throw_on_error(decision_.status());
        return detail::get_usage(limitry_query_get_usage, handle_.get());
    }

  private:
    friend class EnterQuery;
    friend class OutgoingCall;
    friend class PermitQuery;
    friend class ReservationQuery;
    Query() = default;

    std::optional<Duration> poll(const limitry_bell *bell, std::uint64_t tag) noexcept {
        std::uint64_t sleep_ns = 0;
        if (handle_) {
            decision_ = Decision::from([&](auto *out) {
                return limitry_query_poll(handle_.get(), bell, tag, &sleep_ns, out);
            });
        }
        return sleep_ns ? std::optional(detail::from_ns(sleep_ns)) : std::nullopt;
    }

    detail::Handle<limitry_query, limitry_query_free> handle_;
    Decision decision_;
};

inline Query Reservation::start_settlement(Tokens actual) noexcept {
    const limitry_decision decision = raw_.decision;
    Query query = Query::from(
        [&](auto **raw, auto *) { return limitry_start_settlement(&raw_, actual.get(), raw); });
    raw_.decision = decision;
    return query;
}

inline std::vector<RuleUsage> Reservation::settle_with_usage(Tokens actual) {
    return start_settlement(actual).usage();
}

// A request for a reservation, for an event loop. The limit must outlive it.
class [[nodiscard]] ReservationQuery {
  public:
    // Starts to reserve the tokens of `claim` at the earliest available time, if that is within
    // `max_wait`.
    ReservationQuery(const Claim &claim, Duration max_wait) noexcept
        : claim_(claim), reservation_(Reservation::from([&](auto *out) {
              limitry_query *raw = nullptr;
              const auto status = limitry_start_reserve(claim, detail::to_ns(max_wait), &raw, out);
              query_.handle_.reset(raw);
              return status;
          })) {}

    // Advances the query as Query::poll does. Returns nullopt once the tokens are reserved or
    // denied, which can be before the reservation's delay has passed.
    std::optional<Duration> poll(const Bell &bell, std::uint64_t tag) noexcept {
        return query_.poll(bell, tag);
    }
    std::optional<Duration> poll() noexcept { return query_.poll(); }

    // Returns the result, and blocks if Redis has not replied yet. Call it once.
    Reservation take_reservation() noexcept {
        (void)query_.finish();
        if (const auto handle = std::move(query_.handle_)) {
            return Reservation::from([&](auto *out) {
                return limitry_query_take_reservation(handle.get(), claim_, out);
            });
        }
        return std::move(reservation_);
    }

  private:
    // Only the handle is used after the constructor, so the key may dangle.
    Claim claim_;
    // Declared before `reservation_`, whose initialiser sets it.
    Query query_;
    Reservation reservation_;
};

// Starts an operation on any kind of limit, without blocking. A Limiter or a KeyedLimiter must
// outlive its query.
inline Query start(Operation operation, const Claim &claim, Duration max_wait = {}) noexcept {
    return Query::from([&](auto **query, auto *out) {
        return limitry_start(std::uint32_t(operation), &claim, detail::to_ns(max_wait), query, out);
    });
}

// Starts check_all without blocking. The limits must outlive the query.
inline Query start_all(const Claim *claims, std::size_t count) noexcept {
    return Query::from(
        [&](auto **query, auto *out) { return limitry_start_all(claims, count, query, out); });
}
inline Query start_all(std::initializer_list<Claim> claims) noexcept {
    return start_all(claims.begin(), claims.size());
}

namespace detail {

// The operations of a limit that may be stored in Redis. All except start() and start_reserve()
// block until the decision is final.
template <class Self> class QueryOperations : public KeyedOperations<Self, 256> {
  public:
    // Consumes `cost` of the key's tokens under every rule, or none.
    Decision check(Key key, Tokens cost = 1) const noexcept {
        return this->run(LIMITRY_OPERATION_CHECK, this->self().claim(key, cost));
    }
    // Refunds `amount` tokens, up to the current usage. The decision's source() is the component
    // that applied the refund.
    Decision refund(Key key, Tokens amount) const noexcept {
        return this->run(LIMITRY_OPERATION_REFUND, this->self().claim(key, amount));
    }
    // Resets the balance of `key` to full.
    Decision reset(Key key) const noexcept {
        return this->run(LIMITRY_OPERATION_RESET, this->self().claim(key, 0));
    }

    // Starts an operation without blocking.
    Query start(Operation operation, Key key, Tokens tokens = 1,
                Duration max_wait = {}) const noexcept {
        return limitry::start(operation, this->self().claim(key, tokens), max_wait);
    }

    // Starts reserve() without blocking.
    ReservationQuery start_reserve(Key key, Tokens cost, Duration max_wait) const noexcept {
        return {this->self().claim(key, cost), max_wait};
    }
};

} // namespace detail

} // namespace limitry

#endif // LIMITRY_QUERY_HPP
