// Errors, handles, durations and the manual clock. Include limitry.hpp instead of this file.

#ifndef LIMITRY_BASE_HPP
#define LIMITRY_BASE_HPP

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "../limitry.h"

namespace limitry {

using Duration = std::chrono::nanoseconds;

// Returns the release of the linked library, such as "0.1.0".
inline std::string_view get_version() noexcept { return limitry_get_version(); }

// Returns whether the linked library was built with the headers that this program includes.
inline bool is_interface_current() noexcept {
    return limitry_interface_id() == LIMITRY_INTERFACE_ID;
}

// An invalid rule or argument. what() describes the cause.
class Error : public std::runtime_error {
  public:
    Error(limitry_status status, const char *message) : runtime_error(message), status_(status) {}
    limitry_status status() const noexcept { return status_; }

  private:
    limitry_status status_;
};

namespace detail {

template <auto Free> struct Deleter {
    template <class T> void operator()(T *handle) const noexcept { Free(handle); }
};

template <class T, auto Free> using Handle = std::unique_ptr<T, Deleter<Free>>;

inline void throw_on_error(limitry_status status, const char *message = nullptr) {
    if (status != LIMITRY_STATUS_OK) {
        throw Error(status, message ? message : limitry_status_text(status));
    }
}

// Converts `time` to nanoseconds, rounding up. A negative duration or NaN becomes 0, and a duration
// of 292 years or more becomes UINT64_MAX.
template <class Rep, class Period> std::uint64_t to_ns(std::chrono::duration<Rep, Period> time) {
    if (!(time > time.zero())) {
        return 0;
    }
    if constexpr (std::is_same_v<decltype(time), Duration>) {
        return time == Duration::max() ? UINT64_MAX : static_cast<std::uint64_t>(time.count());
    }
    if (std::chrono::duration<long double, std::nano>(time) >= Duration::max()) {
        return UINT64_MAX;
    }
    return static_cast<std::uint64_t>(std::chrono::ceil<Duration>(time).count());
}

inline Duration from_ns(std::uint64_t ns) {
    return ns > INT64_MAX ? Duration::max() : Duration(static_cast<Duration::rep>(ns));
}

} // namespace detail

// A manual clock for tests and replays. The time starts at the Unix epoch, changes only through
// set() and advance(), and never decreases. Limiters that use the clock may outlive it.
class ManualClock {
  public:
    ManualClock() : ManualClock(limitry_clock_new) {}
    // Returns a clock that follows the system clock until it is first set or advanced, and is
    // manual from then on.
    static ManualClock running() { return ManualClock(limitry_clock_new_running); }

    // The time since the Unix epoch.
    Duration now() const {
        std::uint64_t ns = 0;
        detail::throw_on_error(limitry_clock_now(get(), &ns));
        return detail::from_ns(ns);
    }

    // Sets the time to `since_epoch`, unless it is already later.
    template <class Rep, class Period>
    void set(std::chrono::duration<Rep, Period> since_epoch) const {
        detail::throw_on_error(limitry_clock_set(get(), detail::to_ns(since_epoch)));
    }

    template <class Rep, class Period>
    void advance(std::chrono::duration<Rep, Period> duration) const {
        detail::throw_on_error(limitry_clock_advance(get(), detail::to_ns(duration)));
    }

    const limitry_clock *get() const noexcept { return handle_.get(); }

  private:
    explicit ManualClock(limitry_status (*constructor)(limitry_clock **)) {
        limitry_clock *clock = nullptr;
        detail::throw_on_error(constructor(&clock));
        handle_.reset(clock);
    }

    detail::Handle<limitry_clock, limitry_clock_free> handle_;
};

namespace detail {

inline const limitry_clock *get_clock_handle(const ManualClock *clock) {
    throw_on_error(!clock || clock->get() ? LIMITRY_STATUS_OK : LIMITRY_STATUS_NULL,
                   "clock is a moved-from ManualClock, expected a valid one or nullptr");
    return clock ? clock->get() : nullptr;
}

// Returns `text` as a C string. Throws if it contains a NUL byte, which would truncate it.
inline const char *to_c_string(const std::string &text) {
    if (const auto index = text.find('\0'); index != text.npos) {
        const std::string message =
            "string argument has a NUL byte at index " + std::to_string(index) + ", expected none";
        throw Error(LIMITRY_STATUS_BAD_ARGUMENT, message.c_str());
    }
    return text.c_str();
}

// Converts a duration setting to nanoseconds. Throws if `time` is negative, because rounding it to
// 0 could disable the setting.
inline std::uint64_t setting_to_ns(Duration time) {
    if (time < time.zero()) {
        const std::string message =
            "duration setting is negative: " + std::to_string(time.count()) +
            " ns, expected 0 or more";
        throw Error(LIMITRY_STATUS_BAD_ARGUMENT, message.c_str());
    }
    return to_ns(time);
}

// Calls the C function `get` on `argument`, and returns its output parameter.
template <class T, class Get, class Argument> T get_value(Get get, Argument argument) {
    T result;
    throw_on_error(get(argument, &result));
    return result;
}

// Calls the C constructor `create`, and returns the handle or throws its error message.
template <class T, class New, class... Arguments>
T *create_handle(New create, Arguments... arguments) {
    T *handle = nullptr;
    limitry_error error;
    throw_on_error(create(arguments..., &handle, &error), error.message);
    return handle;
}

// Calls the C function `set` with `handle` and the address of `value`, and throws its error message
// on a failure.
template <class Set, class H, class T> void set_value(Set set, const H *handle, const T &value) {
    limitry_error error;
    throw_on_error(set(handle, &value, &error), error.message);
}

} // namespace detail

} // namespace limitry

#endif // LIMITRY_BASE_HPP
