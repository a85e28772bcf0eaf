// The library's log messages. Include limitry.hpp instead of this file.

#ifndef LIMITRY_LOGGER_HPP
#define LIMITRY_LOGGER_HPP

#include <functional>
#include <mutex>

#include "base.hpp"

namespace limitry {

// The severity of a log message. limitry_level documents each value.
enum class Level : std::uint32_t {
    info = LIMITRY_LEVEL_INFO,
    warning = LIMITRY_LEVEL_WARNING,
    error = LIMITRY_LEVEL_ERROR,
};

// A callback for log messages. It runs on any thread, possibly concurrently, and must return
// quickly and call no limitry function. Exceptions that it throws are discarded.
using Logger = std::function<void(Level level, std::string_view message)>;

// Sets the callback for the process's log messages, such as a lost connection to Redis. By default,
// or if `logger` is empty, messages are discarded. When this function returns, the previous
// callback is no longer running, and has been destroyed.
inline void set_logger(Logger logger) {
    static std::mutex mutex;
    // Not destroyed at exit, when the library's threads may still log.
    static Logger *installed = nullptr;

    void (*forward_message)(void *, limitry_level, const char *) =
        [](void *context, limitry_level level, const char *message) {
            try {
                (*static_cast<Logger *>(context))(static_cast<Level>(level), message);
            } catch (...) {
            }
        };
    auto owned = logger ? std::make_unique<Logger>(std::move(logger)) : nullptr;
    const std::lock_guard lock(mutex);
    detail::throw_on_error(limitry_set_logger(owned ? forward_message : nullptr, owned.get()));
    owned.reset(std::exchange(installed, owned.release()));
}

} // namespace limitry

#endif // LIMITRY_LOGGER_HPP
