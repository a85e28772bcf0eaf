// Awaits a limit in Redis from a coroutine in a libuv event loop. Reads the server's address from
// REDIS_URL. Link it with -luv.

#include <cstdlib>
#include <exception>
#include <iostream>
#include <limitry.hpp>
#include <uv.h>

using namespace std::chrono_literals;

namespace {

// A coroutine that starts immediately and frees itself. A server would use its framework's type.
struct Task {
    struct promise_type {
        Task get_return_object() { return {}; }
        std::suspend_never initial_suspend() { return {}; }
        std::suspend_never final_suspend() noexcept { return {}; }
        void return_void() {}
        void unhandled_exception() { std::terminate(); }
    };
};

Task handle_requests(limitry::Dispatcher &dispatcher, const limitry::SharedLimiter &users) {
    for (int i = 0; i < 3; i++) {
        auto query = co_await dispatcher.wait_for(users.start(limitry::Operation::check, "alice"));
        std::cout << (query.decision() ? "served" : "refused") << '\n';
    }
}

void dispatch_queries(uv_poll_t *watcher, int, int) {
    static_cast<limitry::Dispatcher *>(watcher->data)->dispatch();
}

} // namespace

int main() try {
    const char *url = std::getenv("REDIS_URL");
    if (!url) {
        std::cerr << "REDIS_URL is unset, expected a URL such as redis://127.0.0.1:6379\n";
        return 1;
    }
    limitry::StoreSettings settings;
    settings.deadline = 5s;
    const limitry::Store store(url, settings);
    const limitry::SharedLimiter users(store, "users", {"sliding-window 2/min"});

    uv_loop_t *loop = uv_default_loop();
    limitry::Dispatcher dispatcher;
    uv_poll_t watcher;
    uv_poll_init(loop, &watcher, dispatcher.fd());
    watcher.data = &dispatcher;
    uv_poll_start(&watcher, UV_READABLE, dispatch_queries);

    handle_requests(dispatcher, users);
    while (dispatcher.waiter_count() > 0) {
        uv_run(loop, UV_RUN_ONCE);
    }

    uv_close(reinterpret_cast<uv_handle_t *>(&watcher), nullptr);
    uv_run(loop, UV_RUN_DEFAULT);
    return uv_loop_close(loop) != 0;
} catch (const limitry::Error &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
