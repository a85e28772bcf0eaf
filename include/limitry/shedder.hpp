// The load shedder. Include limitry.hpp instead of this file.

#ifndef LIMITRY_SHEDDER_HPP
#define LIMITRY_SHEDDER_HPP

#include <exception>

#include "query.hpp"

namespace limitry {

// Under an overload, a call is served before those of a lower priority.
enum class Priority : std::uint32_t {
    normal = LIMITRY_PRIORITY_NORMAL,
    high = LIMITRY_PRIORITY_HIGH,
    low = LIMITRY_PRIORITY_LOW,
};

// A request for a load shedder's permit. limitry_permit_request documents each field.
struct PermitRequest {
    Key tenant = "";
    Priority priority = Priority::normal;
    std::optional<Duration> timeout = std::nullopt;

    limitry_permit_request get() const noexcept {
        // In C, a timeout of 0 is none.
        const std::uint64_t timeout_ns =
            timeout ? detail::to_ns(*timeout > Duration(0) ? *timeout : Duration(1)) : 0;
        return {tenant.get(), static_cast<std::uint32_t>(priority), timeout_ns, {}};
    }
};

// The result of a request for a load shedder's permit. Destroying it ends the call as a success, or
// during an exception as a failure. The shedder must outlive it.
class [[nodiscard]] ShedderPermit {
  public:
    ShedderPermit(ShedderPermit &&other) noexcept : raw_(std::exchange(other.raw_, {})) {}
    ShedderPermit &operator=(ShedderPermit &&) = delete;
    ~ShedderPermit() {
        leave(std::uncaught_exceptions() > initial_exception_count_ ? LIMITRY_OUTCOME_FAILURE
                                                                    : LIMITRY_OUTCOME_SUCCESS);
    }

    // Returns false if the call was shed, or has ended.
    explicit operator bool() const noexcept { return raw_.admitted; }

    // Ends a call that has used the server with no useful result.
    void fail() noexcept { leave(LIMITRY_OUTCOME_FAILURE); }
    // Ends a call whose duration says nothing about the server, such as an invalid request.
    void discard() noexcept { leave(LIMITRY_OUTCOME_BAD_REQUEST); }

  private:
    friend class LoadShedder;
    friend class PermitQuery;
    ShedderPermit() = default;

    void leave(limitry_outcome outcome) noexcept {
        if (std::exchange(raw_.admitted, false)) {
            limitry_leave(&raw_, outcome, nullptr);
        }
    }

    limitry_permit raw_{};
    int initial_exception_count_ = std::uncaught_exceptions();
};

// A request for a permit, for an event loop. Destroying it leaves the queue. The shedder must
// outlive it.
class [[nodiscard]] PermitQuery {
  public:
    PermitQuery(PermitQuery &&) noexcept = default;
    ~PermitQuery() { permit_.discard(); }

    // Advances the query without blocking. Returns nullopt once the call is admitted or shed.
    // Otherwise poll again after the returned time, or earlier when `bell` yields `tag`.
    std::optional<Duration> poll(const Bell &bell, std::uint64_t tag) noexcept {
        return query_.poll(bell, tag);
    }
    // Advances the query without a Bell, as Query::poll does.
    std::optional<Duration> poll() noexcept { return query_.poll(); }

    // Returns the result, and blocks if the call is still in the queue. Call it once.
    ShedderPermit take_permit() {
        if (const auto handle = std::move(query_.handle_)) {
            detail::throw_on_error(limitry_query_take_permit(handle.get(), &permit_.raw_));
        }
        return std::move(permit_);
    }

  private:
    friend class LoadShedder;
    PermitQuery(const limitry_shedder *shedder, const limitry_permit_request &request) {
        limitry_query *raw = nullptr;
        detail::throw_on_error(limitry_shedder_start(shedder, &request, &raw, &permit_.raw_));
        query_.handle_.reset(raw);
    }

    Query query_;
    ShedderPermit permit_;
};

// Limits how many calls run at once, to the number that gives the most successes. It has no
// settings, starts no thread, and follows the server as that changes.
class LoadShedder {
  public:
    LoadShedder() : LoadShedder(static_cast<const ManualClock *>(nullptr)) {}
    explicit LoadShedder(const ManualClock *clock) {
        limitry_shedder *raw = nullptr;
        detail::throw_on_error(limitry_shedder_new(detail::get_clock_handle(clock), &raw));
        handle_.reset(raw);
    }

    // Returns the permit for one call, and blocks while the call is in the queue.
    ShedderPermit acquire(const PermitRequest &request = {}) const {
        const limitry_permit_request raw = request.get();
        ShedderPermit permit;
        detail::throw_on_error(limitry_shedder_acquire(get(), &raw, &permit.raw_));
        return permit;
    }

    // Starts acquire() without blocking.
    PermitQuery start(const PermitRequest &request = {}) const { return {get(), request.get()}; }

    // See limitry_shedder_should_yield.
    bool should_yield() const {
        return detail::get_value<bool>(limitry_shedder_should_yield, get());
    }

    // Returns the current limit, the load, the counts, and the time for Retry-After.
    limitry_shedder_snapshot snapshot() const {
        return detail::get_value<limitry_shedder_snapshot>(limitry_shedder_get_snapshot, get());
    }

    const limitry_shedder *get() const noexcept { return handle_.get(); }

  private:
    friend class Registry;
    explicit LoadShedder(limitry_shedder *shedder) noexcept : handle_(shedder) {}

    detail::Handle<limitry_shedder, limitry_shedder_free> handle_;
};

} // namespace limitry

#endif // LIMITRY_SHEDDER_HPP
