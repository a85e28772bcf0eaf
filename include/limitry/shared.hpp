// Limits that nodes share through Redis. Include limitry.hpp instead of this file.

#ifndef LIMITRY_SHARED_HPP
#define LIMITRY_SHARED_HPP

#include <vector>

#include "query.hpp"

namespace limitry {

// The admission policy while Redis is unavailable. limitry_fallback documents each value.
enum class Fallback : std::uint32_t {
    local = LIMITRY_FALLBACK_LOCAL,
    allow = LIMITRY_FALLBACK_ALLOW,
    refuse = LIMITRY_FALLBACK_REFUSE,
};

// A store's settings. limitry_store_settings documents each field. Zero or empty selects the
// default.
struct StoreSettings {
    std::string prefix;
    Duration deadline{};
    Fallback fallback = Fallback::local;
    std::uint32_t nodes = 0;
};

// A snapshot of a store's health.
struct StoreHealth {
    // The error that makes, or recently made, the fallback decide some or all calls. Empty while
    // Redis decides every call.
    std::string problem;
    // The node count that the fallback would divide a limit by.
    std::uint32_t nodes;
    std::uint64_t fallback_decisions;
    // The changes that Redis has yet to confirm, and those that were dropped because the queue was
    // full.
    std::uint64_t unsynced_changes, dropped_changes;
};

namespace detail {

template <class Get, class H> StoreHealth get_store_health(Get get, const H *handle) {
    const auto raw = get_value<limitry_store_health>(get, handle);
    return {raw.problem.message, raw.nodes, raw.fallback_decisions, raw.unsynced_changes,
            raw.dropped_changes};
}

} // namespace detail

// A Redis or Valkey deployment. Limiters that use it may outlive it.
class Store {
  public:
    // Throws if the URL or a setting is invalid, or authentication is rejected, but not if Redis is
    // down.
    explicit Store(const std::string &url, const StoreSettings &settings = {}) {
        limitry_store_settings raw{};
        raw.prefix = settings.prefix.empty() ? nullptr : detail::to_c_string(settings.prefix);
        raw.deadline_ns = detail::setting_to_ns(settings.deadline);
        raw.fallback = static_cast<std::uint32_t>(settings.fallback);
        raw.nodes = settings.nodes;
        handle_.reset(detail::create_handle<limitry_store>(limitry_store_new,
                                                           detail::to_c_string(url), &raw));
    }

    StoreHealth health() const { return detail::get_store_health(limitry_store_get_health, get()); }

    // Blocks until Redis has every settlement and other change that this process has made so far.
    // Returns false if `timeout` expires first.
    [[nodiscard]] bool flush(Duration timeout) const {
        bool is_flushed = false;
        detail::throw_on_error(limitry_store_flush(get(), detail::to_ns(timeout), &is_flushed));
        return is_flushed;
    }

    // Flushes and disconnects now. From then on, the fallback decides for its limiters.
    void close() const { detail::throw_on_error(limitry_store_close(get())); }

    const limitry_store *get() const noexcept { return handle_.get(); }

  private:
    detail::Handle<limitry_store, limitry_store_free> handle_;
};

// Rules that apply to each key separately, atomically, and that every process with the same name on
// the same store shares.
class SharedLimiter : public detail::QueryOperations<SharedLimiter> {
  public:
    SharedLimiter(const Store &store, const std::string &name, const std::vector<Rule> &rules)
        : handle_(detail::create_handle<limitry_shared>(limitry_shared_new, store.get(),
                                                        detail::to_c_string(name),
                                                        to_c_strings(rules).data(), rules.size())) {
    }

    // Replaces this node's rules. Usage carries over to a rule of the same algorithm.
    void set_rules(const std::vector<Rule> &rules) const {
        limitry_error error;
        detail::throw_on_error(
            limitry_shared_set_rules(get(), to_c_strings(rules).data(), rules.size(), &error),
            error.message);
    }

    Claim claim(Key key, Tokens cost = 1) const noexcept {
        return limitry_shared_claim(get(), key.get(), cost.get());
    }

    const limitry_shared *get() const noexcept { return handle_.get(); }

  private:
    static std::vector<const char *> to_c_strings(const std::vector<Rule> &rules) {
        std::vector<const char *> c_strings;
        for (const Rule &rule : rules) {
            c_strings.push_back(rule.get());
        }
        return c_strings;
    }

    detail::Handle<limitry_shared, limitry_shared_free> handle_;
};

} // namespace limitry

#endif // LIMITRY_SHARED_HPP
