// Awaiting queries in C++20 coroutines. Include limitry.hpp instead of this file.

#ifndef LIMITRY_DISPATCHER_HPP
#define LIMITRY_DISPATCHER_HPP

#if defined(__cpp_impl_coroutine) && defined(__linux__)

#include <algorithm>
#include <cerrno>
#include <coroutine>
#include <map>
#include <system_error>
#include <unordered_map>

#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "query.hpp"

namespace limitry {

namespace detail {

// Throws Error if `result`, from the system call `name`, is negative.
inline int check_system_call(int result, const char *name) {
    if (result < 0) {
        const std::string cause = std::system_category().message(errno);
        const std::string message = std::string(name) + " failed for a Dispatcher: " + cause;
        throw Error(LIMITRY_STATUS_SYSTEM, message.c_str());
    }
    return result;
}

class FileDescriptor {
  public:
    explicit FileDescriptor(int fd) noexcept : fd_(fd) {}
    FileDescriptor(const FileDescriptor &) = delete;
    FileDescriptor &operator=(const FileDescriptor &) = delete;
    ~FileDescriptor() { ::close(fd_); }

    int get() const noexcept { return fd_; }

  private:
    int fd_;
};

} // namespace detail

// Resumes coroutines that await queries. It works with any event loop and any coroutine type that
// accepts standard awaitables: watch fd(), and call dispatch() whenever it is readable.
//
//     const limitry::Query query = co_await dispatcher.wait_for(users.start(Operation::check,
//     key));
//
// Use a dispatcher and its awaitables from one thread. A forked child must create its own.
//
// Each suspended coroutine has one entry in `schedule_`, with the time of its next poll, and one in
// `entries_by_tag_`. A signal from the bell moves that time to the past. Outside dispatch(), the
// timer expires no later than the first time in `schedule_`.
class Dispatcher {
    using Clock = std::chrono::steady_clock;

    // The part of an Awaitable that does not depend on the type of its query.
    struct Waiter {
        // Null once the dispatcher has been destroyed.
        Dispatcher *dispatcher;
        std::uint64_t tag;
        std::coroutine_handle<> coroutine;

        explicit Waiter(Dispatcher &owner) noexcept : dispatcher(&owner), tag(owner.next_tag_++) {}
        Waiter(const Waiter &) = delete;
        Waiter &operator=(const Waiter &) = delete;
        virtual ~Waiter() {
            if (coroutine && dispatcher) {
                dispatcher->remove_waiter(tag);
            }
        }
        virtual std::optional<Duration> poll() noexcept = 0;
    };

  public:
    // The result of wait_for(). Destroying a suspended coroutine destroys its query, which cancels
    // it.
    template <class AnyQuery> class [[nodiscard]] Awaitable final : Waiter {
      public:
        Awaitable(Dispatcher &owner, AnyQuery query) : Waiter(owner), query_(std::move(query)) {}

        bool await_ready() noexcept {
            sleep_duration_ = poll();
            return !sleep_duration_;
        }
        void await_suspend(std::coroutine_handle<> suspended) {
            this->coroutine = suspended;
            this->dispatcher->add_waiter(*this, *sleep_duration_);
        }
        AnyQuery await_resume() { return std::move(query_); }

      private:
        std::optional<Duration> poll() noexcept override {
            if constexpr (std::is_same_v<AnyQuery, Reservation>) {
                return query_.poll();
            } else {
                return query_.poll(this->dispatcher->bell_, this->tag);
            }
        }

        AnyQuery query_;
        std::optional<Duration> sleep_duration_;
    };

    // Throws Error if the operating system cannot provide the file descriptors.
    Dispatcher()
        : timer_(detail::check_system_call(
              ::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "timerfd_create")),
          epoll_(detail::check_system_call(::epoll_create1(EPOLL_CLOEXEC), "epoll_create1")) {
        for (const int source : {bell_.fd(), timer_.get()}) {
            epoll_event event{};
            event.events = EPOLLIN;
            detail::check_system_call(::epoll_ctl(fd(), EPOLL_CTL_ADD, source, &event),
                                      "epoll_ctl");
        }
    }
    Dispatcher(const Dispatcher &) = delete;
    Dispatcher &operator=(const Dispatcher &) = delete;

    // Coroutines that are still suspended are never resumed, and their owners may destroy them
    // later. Remove fd() from the event loop first, and do not destroy a dispatcher during
    // dispatch().
    ~Dispatcher() {
        for (const auto &entry : schedule_) {
            entry.second->dispatcher = nullptr;
        }
    }

    // Returns an awaitable that yields `query` back once its result is final. The coroutine is not
    // suspended if the result is already available. `query` is a Query, an EnterQuery, a
    // ReservationQuery, a PermitQuery, an OutgoingCall, or a Reservation whose delay is to pass.
    // Keep the result for as long as you need the permits that it holds.
    template <class AnyQuery> Awaitable<AnyQuery> wait_for(AnyQuery query) {
        return {*this, std::move(query)};
    }

    // The file descriptor to watch for readability. Do not read or close it.
    int fd() const noexcept { return epoll_.get(); }

    // The number of suspended coroutines.
    std::size_t waiter_count() const noexcept { return schedule_.size(); }

    // Polls the queries that are due, and resumes the coroutines of those that have finished. It
    // does not block. If a coroutine throws, the exception propagates, and fd() stays readable for
    // the rest.
    void dispatch() {
        while (const auto tag = bell_.take()) {
            if (entries_by_tag_.contains(*tag)) {
                reschedule_waiter(*tag, Clock::time_point());
            }
        }
        try {
            resume_due_waiters();
        } catch (...) {
            arm_timer();
            throw;
        }
        arm_timer();
    }

  private:
    using Schedule = std::multimap<Clock::time_point, Waiter *>;

    // An early poll is harmless, so the cap only prevents an overflow.
    static Clock::time_point get_poll_time(Duration sleep_duration) noexcept {
        return Clock::now() + std::min<Duration>(sleep_duration, std::chrono::hours(24));
    }

    void resume_due_waiters() {
        const Clock::time_point start_time = Clock::now();
        // A resumed coroutine can add and remove entries, so no iterator is kept across it.
        while (!schedule_.empty() && schedule_.begin()->first <= start_time) {
            Waiter &waiter = *schedule_.begin()->second;
            if (const auto sleep_duration = waiter.poll()) {
                reschedule_waiter(waiter.tag, get_poll_time(*sleep_duration));
            } else {
                remove_waiter(waiter.tag);
                std::exchange(waiter.coroutine, nullptr).resume();
            }
        }
    }

    void add_waiter(Waiter &waiter, Duration sleep_duration) {
        const auto entry = schedule_.emplace(get_poll_time(sleep_duration), &waiter);
        try {
            entries_by_tag_.emplace(waiter.tag, entry);
        } catch (...) {
            schedule_.erase(entry);
            throw;
        }
        if (entry == schedule_.begin()) {
            arm_timer();
        }
    }

    void reschedule_waiter(std::uint64_t tag, Clock::time_point poll_time) {
        Schedule::iterator &entry = entries_by_tag_.at(tag);
        auto node = schedule_.extract(entry);
        node.key() = poll_time;
        entry = schedule_.insert(std::move(node));
    }

    void remove_waiter(std::uint64_t tag) noexcept {
        if (const auto node = entries_by_tag_.extract(tag)) {
            schedule_.erase(node.mapped());
        }
    }

    // Sets the timer to the first time in `schedule_`. That also clears an earlier expiry.
    void arm_timer() {
        itimerspec setting{};
        if (!schedule_.empty()) {
            // A delay of 0 would disarm the timer.
            const auto delay =
                std::max<Duration>(schedule_.begin()->first - Clock::now(), Duration(1));
            setting.it_value.tv_sec = delay / std::chrono::seconds(1);
            setting.it_value.tv_nsec = (delay % std::chrono::seconds(1)).count();
        }
        detail::check_system_call(::timerfd_settime(timer_.get(), 0, &setting, nullptr),
                                  "timerfd_settime");
    }

    Bell bell_;
    detail::FileDescriptor timer_;
    // Readable while `bell_` or `timer_` is.
    detail::FileDescriptor epoll_;
    Schedule schedule_;
    std::unordered_map<std::uint64_t, Schedule::iterator> entries_by_tag_;
    std::uint64_t next_tag_ = 0;
};

} // namespace limitry

#endif // defined(__cpp_impl_coroutine) && defined(__linux__)

#endif // LIMITRY_DISPATCHER_HPP
