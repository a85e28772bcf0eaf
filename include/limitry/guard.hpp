// Guards, breakers and bulkheads. Include limitry.hpp instead of this file.

#ifndef LIMITRY_GUARD_HPP
#define LIMITRY_GUARD_HPP

#include <exception>
#include <functional>
#include <string_view>
#include <variant>

#include "query.hpp"

namespace limitry {

// How a guarded call ended. limitry_outcome documents each value.
enum class Outcome : std::uint32_t {
    none = LIMITRY_OUTCOME_NONE,
    success = LIMITRY_OUTCOME_SUCCESS,
    failure = LIMITRY_OUTCOME_FAILURE,
    timeout = LIMITRY_OUTCOME_TIMEOUT,
    rejected = LIMITRY_OUTCOME_REJECTED,
    short_circuited = LIMITRY_OUTCOME_SHORT_CIRCUITED,
    bad_request = LIMITRY_OUTCOME_BAD_REQUEST,
    cancelled = LIMITRY_OUTCOME_CANCELLED,
    fallback_success = LIMITRY_OUTCOME_FALLBACK_SUCCESS,
    fallback_failure = LIMITRY_OUTCOME_FALLBACK_FAILURE,
    fallback_rejected = LIMITRY_OUTCOME_FALLBACK_REJECTED,
    caller_deadline = LIMITRY_OUTCOME_CALLER_DEADLINE,
};

// The state of a circuit breaker. limitry_breaker_state documents each value.
enum class BreakerState : std::uint32_t {
    none = LIMITRY_BREAKER_STATE_NONE,
    closed = LIMITRY_BREAKER_STATE_CLOSED,
    open = LIMITRY_BREAKER_STATE_OPEN,
    half_open = LIMITRY_BREAKER_STATE_HALF_OPEN,
    forced_open = LIMITRY_BREAKER_STATE_FORCED_OPEN,
    forced_closed = LIMITRY_BREAKER_STATE_FORCED_CLOSED,
};

// Work throws BadRequest or Cancelled, or a derived class, for an error that the breaker should
// ignore. The exception propagates to the caller, and no fallback runs. Cancelled also suits a
// denial by one of the caller's own limits.
struct BadRequest : std::runtime_error {
    using runtime_error::runtime_error;
};
struct Cancelled : std::runtime_error {
    using runtime_error::runtime_error;
};

// Work throws CallerDeadline when its caller's own deadline has ended it. A call that ran much
// longer than a healthy one then counts as a timeout, and any other as cancelled.
struct CallerDeadline : Cancelled {
    using Cancelled::Cancelled;
};

// The exception for a guarded call that returned no result.
struct GuardError : std::runtime_error {
    GuardError(Outcome work_outcome, std::exception_ptr thrown)
        : runtime_error(describe_outcome(work_outcome)), outcome(work_outcome),
          cause(std::move(thrown)) {}

    // The work's outcome, and the exception that it threw, if any.
    Outcome outcome;
    std::exception_ptr cause;
    // The fallback's outcome, or Outcome::none if no fallback was tried, and its exception, if any.
    Outcome fallback = Outcome::none;
    std::exception_ptr fallback_cause;

  private:
    static const char *describe_outcome(Outcome outcome) {
        switch (outcome) {
        case Outcome::timeout:
            return "the call timed out";
        case Outcome::rejected:
            return "the call was refused because too many are running";
        case Outcome::short_circuited:
            return "the call was refused by an open breaker";
        case Outcome::cancelled:
            return "the call was cancelled";
        default:
            return "the call failed";
        }
    }
};

namespace detail {

inline limitry_guard_settings get_default_settings() noexcept {
    limitry_guard_settings raw;
    limitry_guard_default_settings(&raw);
    return raw;
}

} // namespace detail

// limitry_breaker_settings documents each field. The default constructor sets the defaults.
struct BreakerSettings {
    Duration window, slow_call, open_time;
    std::uint32_t min_calls, error_percent, slow_percent, probes;
    bool force_open, force_closed;

    explicit BreakerSettings(const limitry_breaker_settings &raw) noexcept
        : window(detail::from_ns(raw.window_ns)), slow_call(detail::from_ns(raw.slow_call_ns)),
          open_time(detail::from_ns(raw.open_time_ns)), min_calls(raw.min_calls),
          error_percent(raw.error_percent), slow_percent(raw.slow_percent), probes(raw.probes),
          force_open(raw.force_open), force_closed(raw.force_closed) {}
    BreakerSettings() noexcept : BreakerSettings(detail::get_default_settings().breaker) {}

    limitry_breaker_settings get() const {
        return {detail::setting_to_ns(window),
                detail::setting_to_ns(slow_call),
                detail::setting_to_ns(open_time),
                min_calls,
                error_percent,
                slow_percent,
                probes,
                force_open,
                force_closed,
                {}};
    }
};

// limitry_guard_settings documents each field. The default constructor sets the defaults.
struct GuardSettings {
    BreakerSettings breaker;
    Duration timeout;
    std::uint32_t max_concurrent, queue, max_fallbacks, max_retries;
    bool auto_concurrency;

    explicit GuardSettings(const limitry_guard_settings &raw) noexcept
        : breaker(raw.breaker), timeout(detail::from_ns(raw.timeout_ns)),
          max_concurrent(raw.max_concurrent), queue(raw.queue), max_fallbacks(raw.max_fallbacks),
          max_retries(raw.max_retries), auto_concurrency(raw.auto_concurrency) {}
    GuardSettings() noexcept : GuardSettings(detail::get_default_settings()) {}

    limitry_guard_settings get() const {
        return {breaker.get(),
                detail::setting_to_ns(timeout),
                max_concurrent,
                queue,
                max_fallbacks,
                0,
                max_retries,
                auto_concurrency,
                {}};
    }
};

// The end of a call or a fallback, or if outcome is Outcome::none, a change of state.
struct Event {
    Outcome outcome;
    Duration latency;
    BreakerState from, to;
};

// A callback for events. It runs on the thread where the event occurred, possibly concurrently.
// Exceptions that it throws are discarded.
using Listener = std::function<void(const Event &)>;

// A snapshot of a guard's state and statistics. limitry_snapshot documents each value.
struct Snapshot {
    limitry_snapshot raw;

    BreakerState state() const noexcept { return static_cast<BreakerState>(raw.state); }
    std::uint32_t in_flight() const noexcept { return raw.in_flight; }
    std::uint64_t count(Outcome outcome) const noexcept {
        return raw.counts[static_cast<std::size_t>(outcome)];
    }
    Duration p50() const noexcept { return detail::from_ns(raw.p50_ns); }
    Duration p90() const noexcept { return detail::from_ns(raw.p90_ns); }
    Duration p99() const noexcept { return detail::from_ns(raw.p99_ns); }
    Duration max() const noexcept { return detail::from_ns(raw.max_ns); }
};

// A permit for one call, or the denial of one. The object that issued the permit must outlive it.
// The destructor releases the permit, and records a failure during stack unwinding, or otherwise a
// cancellation.
class [[nodiscard]] Permit {
  public:
    // Calls `enter`, a C call that initialises a limitry_permit.
    template <class Enter, std::enable_if_t<std::is_invocable_v<Enter, limitry_permit *>, int> = 0>
    explicit Permit(Enter enter) {
        detail::throw_on_error(enter(&raw_));
    }
    Permit(Permit &&other) noexcept : raw_(std::exchange(other.raw_, {})) {}
    Permit &operator=(Permit &&) = delete;
    ~Permit() {
        if (raw_.admitted) {
            leave(std::uncaught_exceptions() > initial_exception_count_ ? Outcome::failure
                                                                        : Outcome::cancelled);
        }
    }

    explicit operator bool() const noexcept { return raw_.admitted; }
    Outcome refusal() const noexcept { return static_cast<Outcome>(raw_.refusal); }

    // Records `outcome`, releases the permit, and returns the outcome that was counted.
    Outcome leave(Outcome outcome) noexcept {
        limitry_outcome counted;
        limitry_leave(&raw_, static_cast<std::uint32_t>(outcome), &counted);
        raw_.admitted = false;
        return static_cast<Outcome>(counted);
    }

    // Records `outcome` for a caller that abandons a guarded call, whose work keeps the permit
    // until leave(). The two may run concurrently: exactly one returns an outcome other than
    // Outcome::none. Throws if the permit is not an admitted one from a Guard.
    Outcome give_up(Outcome outcome) {
        limitry_outcome counted;
        detail::throw_on_error(
            limitry_give_up(&raw_, static_cast<std::uint32_t>(outcome), &counted));
        return static_cast<Outcome>(counted);
    }

    // Returns the time until a guarded call's timeout. Throws as give_up() does.
    Duration time_left() const {
        return detail::from_ns(detail::get_value<std::uint64_t>(limitry_permit_time_left, get()));
    }

    const limitry_permit *get() const noexcept { return &raw_; }

  private:
    limitry_permit raw_;
    int initial_exception_count_ = std::uncaught_exceptions();
};

// The optional argument of a work function.
class Call {
  public:
    explicit Call(const limitry_permit *permit) noexcept : permit_(permit) {}
    explicit Call(const limitry_call *call) noexcept : call_(call) {}

    // Returns the time until the call's timeout. A thread cannot be interrupted, so use this as the
    // timeout of blocking operations.
    Duration time_left() const noexcept {
        std::uint64_t ns;
        if (call_) {
            limitry_call_time_left(call_, &ns);
        } else {
            limitry_permit_time_left(permit_, &ns);
        }
        return detail::from_ns(ns);
    }

  private:
    const limitry_permit *permit_ = nullptr;
    const limitry_call *call_ = nullptr;
};

namespace detail {

template <class Work, class Argument> decltype(auto) invoke(Work &work, const Argument &argument) {
    if constexpr (std::is_invocable_v<Work &, const Argument &>) {
        return work(argument);
    } else {
        return work();
    }
}

template <class Work, class Argument = Call>
using ResultOf = std::decay_t<decltype(detail::invoke(std::declval<Work &>(),
                                                      std::declval<const Argument &>()))>;

// The value that a work function returned, or the exception that it threw.
template <class T> struct Attempt {
    std::optional<std::conditional_t<std::is_void_v<T>, std::monostate, T>> value;
    std::exception_ptr thrown;

    template <class Work, class Argument> Outcome run(Work &work, const Argument &argument) {
        try {
            if constexpr (std::is_void_v<T>) {
                detail::invoke(work, argument);
                value.emplace();
            } else {
                value.emplace(detail::invoke(work, argument));
            }
            return Outcome::success;
        } catch (const BadRequest &) {
            return store_exception(Outcome::bad_request);
        } catch (const CallerDeadline &) {
            return store_exception(Outcome::caller_deadline);
        } catch (const Cancelled &) {
            return store_exception(Outcome::cancelled);
        } catch (...) {
            // A null exception_ptr means thread cancellation, which must propagate.
            if (!std::current_exception()) {
                throw;
            }
            return store_exception(Outcome::failure);
        }
    }

    Outcome store_exception(Outcome outcome) {
        thrown = std::current_exception();
        return outcome;
    }

    T take_value() { return static_cast<T>(std::move(*value)); }

    // Returns the value or throws, according to the `counted` outcome. After a timeout the work may
    // still be running, so `value` and `thrown` are not read.
    T get_result(Outcome counted) {
        if (counted == Outcome::success) {
            return take_value();
        }
        if (counted == Outcome::bad_request || counted == Outcome::cancelled) {
            std::rethrow_exception(thrown);
        }
        throw GuardError(counted, counted == Outcome::failure ? thrown : nullptr);
    }
};

template <class T, class Settings, class New>
T *create_with_listener(New call, const Settings &settings, Listener listener,
                        const ManualClock *clock) {
    const auto raw = settings.get();
    const limitry_clock *c_clock = get_clock_handle(clock);
    limitry_listener c_listener{};
    if (listener) {
        c_listener.context = new Listener(std::move(listener));
        c_listener.release = [](void *context) { delete static_cast<Listener *>(context); };
        c_listener.on_event = [](void *context, const limitry_event *event) {
            try {
                (*static_cast<Listener *>(context))(
                    {static_cast<Outcome>(event->outcome), from_ns(event->latency_ns),
                     static_cast<BreakerState>(event->from), static_cast<BreakerState>(event->to)});
            } catch (...) {
            }
        };
    }
    return create_handle<T>(call, &raw, c_clock, &c_listener);
}

} // namespace detail

// The future result of submitted work. If this object is destroyed, the work still runs and is
// counted.
template <class T> class [[nodiscard]] Pending {
  public:
    Pending(limitry_pending *pending, detail::Attempt<T> *attempt) noexcept
        : handle_(pending), attempt_(attempt) {}

    // Waits for the result, until the timeout at most, and returns or throws as Guard::call does.
    // Call it once.
    T collect() {
        const auto handle = std::move(handle_);
        limitry_outcome counted;
        detail::throw_on_error(limitry_pending_collect(handle.get(), &counted));
        return attempt_->get_result(static_cast<Outcome>(counted));
    }

    // Cancels the call. The breaker ignores it, unless its timeout has already expired.
    void cancel() noexcept {
        limitry_pending_cancel(handle_.get());
        handle_.reset();
    }

  private:
    detail::Handle<limitry_pending, limitry_pending_free> handle_;
    // Valid while `handle_` is not null.
    detail::Attempt<T> *attempt_;
};

// Protects a service from one dependency. Work is any callable that takes a Call or no argument,
// and reports a failure by throwing.
class Guard {
  public:
    explicit Guard(const GuardSettings &settings = {}, Listener listener = {},
                   const ManualClock *clock = nullptr)
        : handle_(detail::create_with_listener<limitry_guard>(limitry_guard_new, settings,
                                                              std::move(listener), clock)) {}

    // Checks the breaker and acquires a permit, for work that runs on the caller's thread.
    Permit enter() const {
        return Permit([&](limitry_permit *out) { return limitry_guard_enter(get(), out); });
    }

    // Acquires a permit for the fallback of a call that ended with `outcome`. The permit is not
    // admitted if that outcome has no fallback. Leave it with Outcome::success or Outcome::failure.
    Permit enter_fallback(Outcome outcome) const {
        return Permit([&](limitry_permit *out) {
            return limitry_guard_enter_fallback(get(), static_cast<std::uint32_t>(outcome), out);
        });
    }

    // Runs work on this thread, and returns its result or throws GuardError. The work cannot be
    // interrupted, but a result that it returns after the timeout is discarded.
    template <class Work> detail::ResultOf<Work> call(Work &&work) const {
        detail::Attempt<detail::ResultOf<Work>> attempt;
        Permit permit = enter();
        return attempt.get_result(permit ? permit.leave(attempt.run(work, Call(permit.get())))
                                         : permit.refusal());
    }

    // Runs call(work), and then fall_back() with `fallback` if that throws GuardError.
    template <class Work, class Fallback>
    detail::ResultOf<Work> call_or(Work &&work, Fallback &&fallback) const {
        try {
            return call(work);
        } catch (const GuardError &error) {
            return fall_back(error, fallback);
        }
    }

    // Runs `fallback`, which may take `error` as its argument, on this thread. If it is denied a
    // permit or throws, rethrows `error` with its `fallback` and `fallback_cause` fields set.
    template <class Fallback>
    detail::ResultOf<Fallback, GuardError> fall_back(GuardError error, Fallback &&fallback) const {
        detail::Attempt<detail::ResultOf<Fallback, GuardError>> attempt;
        Permit permit = enter_fallback(error.outcome);
        const Outcome counted =
            permit ? permit.leave(attempt.run(fallback, error)) : permit.refusal();
        if (counted == Outcome::fallback_success) {
            return attempt.take_value();
        }
        error.fallback = counted;
        error.fallback_cause = attempt.thrown;
        throw error;
    }

    // Submits `work` to the guard's thread pool, and returns immediately. The work can outlive a
    // timeout, so it must not refer to the caller's stack.
    template <class Work> Pending<detail::ResultOf<Work>> submit(Work work) const {
        struct Job {
            Work work;
            detail::Attempt<detail::ResultOf<Work>> attempt;
        };
        auto *job = new Job{std::move(work), {}};
        const auto run = [](void *context, const limitry_call *call) {
            auto *self = static_cast<Job *>(context);
            return static_cast<std::uint32_t>(self->attempt.run(self->work, Call(call)));
        };
        limitry_pending *pending = nullptr;
        detail::throw_on_error(limitry_guard_submit(
            get(), run, [](void *context) { delete static_cast<Job *>(context); }, job, &pending));
        return {pending, &job->attempt};
    }

    GuardSettings settings() const {
        return GuardSettings(
            detail::get_value<limitry_guard_settings>(limitry_guard_get_settings, get()));
    }
    // Replaces the settings, concurrently with other calls.
    void set_settings(const GuardSettings &settings) const {
        detail::set_value(limitry_guard_set_settings, get(), settings.get());
    }
    Snapshot snapshot() const {
        return {detail::get_value<limitry_snapshot>(limitry_guard_snapshot, get())};
    }
    // The max_wait for an OutgoingCall whose wait and work together must end within time_left.
    Duration get_max_wait(std::string_view host, Duration time_left) const {
        std::uint64_t max_wait_ns;
        detail::throw_on_error(limitry_guard_get_max_wait(get(), host.data(), host.size(),
                                                          detail::to_ns(time_left), &max_wait_ns));
        return detail::from_ns(max_wait_ns);
    }

    // Returns the delay before the next attempt of a failed call to `host`, or nullopt if there is
    // to be none. limitry_guard_reserve_retry documents the arguments.
    std::optional<Duration> reserve_retry(std::string_view host, std::uint32_t attempt_count,
                                          Duration retry_after = {},
                                          Duration time_left = Duration::max()) const {
        std::uint64_t delay_ns;
        detail::throw_on_error(limitry_guard_reserve_retry(
            get(), host.data(), host.size(), attempt_count, detail::to_ns(retry_after),
            detail::to_ns(time_left), &delay_ns));
        return delay_ns ? std::optional(detail::from_ns(delay_ns)) : std::nullopt;
    }

    const limitry_guard *get() const noexcept { return handle_.get(); }

  private:
    friend class Registry;
    explicit Guard(limitry_guard *guard) noexcept : handle_(guard) {}

    detail::Handle<limitry_guard, limitry_guard_free> handle_;
};

// A call to a dependency that waits, in FIFO order, for a guard's bulkhead and then for an optional
// named limit. limitry_start_outgoing documents the details. Only one thread may use the object at
// a time.
class [[nodiscard]] OutgoingCall {
  public:
    OutgoingCall(const Guard &guard, std::string_view host, Duration max_wait)
        : OutgoingCall(guard, host, nullptr, max_wait) {}
    OutgoingCall(const Guard &guard, std::string_view host, const Claim &claim, Duration max_wait)
        : OutgoingCall(guard, host, &claim, max_wait) {}

    // Advances the wait without blocking. Returns the time until the next poll, or nullopt once the
    // decision is final. `bell` yields `tag` if the call can advance earlier.
    std::optional<Duration> poll(const Bell &bell, std::uint64_t tag) noexcept {
        return query_.poll(bell, tag);
    }
    // Advances the wait without a Bell, as Query::poll does.
    std::optional<Duration> poll() noexcept { return query_.poll(); }

    // The limit's decision, or a denial if the guard has refused. The decision is a denial until
    // poll or enter has found it final.
    Decision decision() const noexcept { return query_.decision(); }

    // Blocks until the wait has ended, checks the breaker and starts the timeout. The refusal is
    // Outcome::cancelled if the limit has denied the call. This object must outlive the permit.
    Permit enter() & {
        limitry_query *raw = query_.handle_.get();
        (void)query_.finish();
        return Permit([&](limitry_permit *out) { return limitry_outgoing_enter(raw, out); });
    }

    // Refunds the limit's tokens, for a call that has entered but will not be sent.
    void cancel_admission() noexcept { query_.cancel_admission(); }

  private:
    OutgoingCall(const Guard &guard, std::string_view host, const Claim *claim, Duration max_wait) {
        limitry_query *raw = nullptr;
        detail::throw_on_error(limitry_start_outgoing(guard.get(), host.data(), host.size(), claim,
                                                      detail::to_ns(max_wait), &raw));
        query_.handle_.reset(raw);
    }

    Query query_;
};

// A circuit breaker with no bulkhead and no timeout.
class Breaker {
  public:
    explicit Breaker(const BreakerSettings &settings = {}, Listener listener = {},
                     const ManualClock *clock = nullptr)
        : handle_(detail::create_with_listener<limitry_breaker>(limitry_breaker_new, settings,
                                                                std::move(listener), clock)) {}

    // Acquires a permit for one call. The permit is not admitted if the breaker is open.
    Permit enter() const {
        return Permit([&](limitry_permit *out) { return limitry_breaker_enter(get(), out); });
    }

    BreakerState state() const {
        return static_cast<BreakerState>(
            detail::get_value<limitry_breaker_state>(limitry_breaker_get_state, get()));
    }
    BreakerSettings settings() const {
        return BreakerSettings(
            detail::get_value<limitry_breaker_settings>(limitry_breaker_get_settings, get()));
    }
    // Replaces the settings, concurrently with other calls.
    void set_settings(const BreakerSettings &settings) const {
        detail::set_value(limitry_breaker_set_settings, get(), settings.get());
    }

    const limitry_breaker *get() const noexcept { return handle_.get(); }

  private:
    detail::Handle<limitry_breaker, limitry_breaker_free> handle_;
};

// A semaphore that refuses instead of waiting, and can be resized while in use.
class Bulkhead {
  public:
    explicit Bulkhead(std::uint32_t size)
        : handle_(detail::get_value<limitry_bulkhead *>(limitry_bulkhead_new, size)) {}

    // Acquires a permit without blocking. The permit is not admitted if the bulkhead is at
    // capacity.
    Permit enter() const {
        return Permit([&](limitry_permit *out) { return limitry_bulkhead_enter(get(), out); });
    }

    void resize(std::uint32_t size) const {
        detail::throw_on_error(limitry_bulkhead_resize(get(), size));
    }
    std::uint32_t in_flight() const {
        return detail::get_value<std::uint32_t>(limitry_bulkhead_in_flight, get());
    }

    const limitry_bulkhead *get() const noexcept { return handle_.get(); }

  private:
    detail::Handle<limitry_bulkhead, limitry_bulkhead_free> handle_;
};

} // namespace limitry

#endif // LIMITRY_GUARD_HPP
