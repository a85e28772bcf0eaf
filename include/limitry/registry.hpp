// Named limits and guards, from a rules file. Include limitry.hpp instead of this file.

#ifndef LIMITRY_REGISTRY_HPP
#define LIMITRY_REGISTRY_HPP

#include "guard.hpp"
#include "shared.hpp"
#include "shedder.hpp"

namespace limitry {

// The mode of a named limit. limitry_mode documents each value.
enum class Mode : std::uint32_t {
    block = LIMITRY_MODE_BLOCK,
    enforce = LIMITRY_MODE_ENFORCE,
    shadow = LIMITRY_MODE_SHADOW,
    off = LIMITRY_MODE_OFF,
};

// Which response headers report a limit. limitry_header_format documents each value.
enum class HeaderFormat : std::uint32_t {
    x_ratelimit = LIMITRY_HEADER_FORMAT_X_RATELIMIT,
    ietf = LIMITRY_HEADER_FORMAT_IETF,
    none = LIMITRY_HEADER_FORMAT_NONE,
};

// An IP address, which converts to its key.
struct Address : limitry_address {
    operator Key() const noexcept { return Key(limitry_key_address(bytes, len)); }
};

// Returns how long an HTTP response asks its client to pause, or zero. `retry_after` and `date` are
// the values of its headers Retry-After and Date.
inline Duration parse_retry_after(std::uint16_t status, std::string_view retry_after,
                                  std::string_view date = {}) noexcept {
    std::uint64_t pause_ns = 0;
    limitry_parse_retry_after(status, retry_after.data(), retry_after.size(), date.data(),
                              date.size(), &pause_ns);
    return detail::from_ns(pause_ns);
}

// The settings of a limit that is in no registry. limitry_limit_settings documents each field.
struct LimitSettings {
    std::vector<std::pair<std::string, Rule>> plans;
    const Store *store = nullptr;
    std::optional<Fallback> fallback;
    const ManualClock *clock = nullptr;
    // A file in which this machine's processes share the limit. The file is created if it does not
    // exist.
    std::string host_path = {};
    // The maximum number of keys with nonzero usage. 0 selects 16 million, or one million for a
    // newly created host file.
    std::uint64_t max_keys = 0;
    HeaderFormat header_format = HeaderFormat::x_ratelimit;
    // The end of the names of the limit's response headers, or empty.
    std::string header_suffix = {};
};

namespace detail {

// The operations of a named limit, under any plan.
template <class Self> class NamedOperations : public QueryOperations<Self> {
  public:
    // Denies `key` for `duration` under every plan, as limitry_limit_pause documents.
    Decision pause(Key key, Duration duration) const noexcept {
        const Claim claim = this->self().claim(key, 0);
        return Decision::from([&](auto *out) {
            return limitry_run(LIMITRY_OPERATION_PAUSE, &claim, to_ns(duration), out);
        });
    }

    // Returns the response headers for a `decision` of admit() or enter() on `key`, as lines of the
    // form "Name: value\r\n". The limit's settings select the names. Retry-After is not among them.
    std::string format_headers(Key key, const Decision &decision) const {
        char *text = nullptr;
        throw_on_error(limitry_format_headers(this->self().claim(key), &decision.get(), &text));
        return Handle<char, limitry_text_free>(text).get();
    }

    // Runs enter() if this process can decide the request with no permit and no wait. The result
    // has the header values, and may be cancelled. Returns nullopt, with no effect, in any other
    // case.
    std::optional<Reservation> enter_at_once(Key key, Tokens cost = 1) const noexcept {
        const Claim claim = this->self().claim(key, cost);
        bool is_decided = false;
        Reservation reservation = Reservation::from([&](auto *out) {
            is_decided = limitry_enter_at_once(&claim, out);
            return LIMITRY_STATUS_OK;
        });
        return is_decided ? std::optional(std::move(reservation)) : std::nullopt;
    }

    // Returns whether `other`, a Limit or a Plan, is the same limit under any plan or rules.
    template <class Other> bool is_same_limit(const Other &other) const noexcept {
        return limitry_limit_is_same(this->self().get(), other.get());
    }
};

} // namespace detail

// A limit under one of its plans. A Plan borrows the limit, and is copyable.
class Plan : public detail::NamedOperations<Plan> {
  public:
    Claim claim(Key key, Tokens cost = 1) const noexcept {
        return limitry_limit_claim(raw_, key.get(), cost.get());
    }

    const limitry_limit *get() const noexcept { return raw_; }

  private:
    friend class Limit;
    const limitry_limit *raw_ = nullptr;
};

// A named limit. A limit from a registry applies every reload, so look it up once and reuse it.
class Limit : public detail::NamedOperations<Limit> {
  public:
    // Creates a limit that is in no registry. `rule` applies to calls with no plan.
    Limit(const std::string &name, const Rule &rule, const LimitSettings &settings = {}) {
        std::vector<limitry_plan> plans;
        for (const auto &[plan, rules] : settings.plans) {
            plans.push_back({detail::to_c_string(plan), rules.get()});
        }
        limitry_limit_settings raw{};
        raw.plans = plans.data();
        raw.plan_count = plans.size();
        raw.store = settings.store ? settings.store->get() : nullptr;
        detail::throw_on_error(
            !settings.store || raw.store ? LIMITRY_STATUS_OK : LIMITRY_STATUS_NULL,
            "settings.store is a moved-from Store, expected a valid one or nullptr");
        raw.clock = detail::get_clock_handle(settings.clock);
        raw.host_path =
            settings.host_path.empty() ? nullptr : detail::to_c_string(settings.host_path);
        raw.max_keys = settings.max_keys;
        raw.header_format = static_cast<std::uint32_t>(settings.header_format);
        raw.header_suffix =
            settings.header_suffix.empty() ? nullptr : detail::to_c_string(settings.header_suffix);
        raw.has_fallback = settings.fallback.has_value();
        raw.fallback = static_cast<std::uint32_t>(settings.fallback.value_or(Fallback::local));
        handle_.reset(detail::create_handle<limitry_limit>(
            limitry_limit_new, detail::to_c_string(name), rule.get(), &raw));
    }

    // Returns this limit under the rules of the plan `name`, or under its own rules if it has no
    // such plan.
    Plan plan(std::string_view name) const noexcept {
        Plan plan;
        limitry_limit_plan(get(), name.data(), name.size(), &plan.raw_);
        return plan;
    }

    // Returns this limit under custom rules, as limitry_limit_with_rules documents. The result may
    // outlive this handle.
    Limit with_rules(const Rule &rule) const {
        const std::string_view text = rule.get();
        return Limit(detail::create_handle<limitry_limit>(limitry_limit_with_rules, get(),
                                                          text.data(), text.size()));
    }

    // Replaces the default rules of a limit that is in no registry. Usage is kept as in a reload.
    void set_rules(const Rule &rule) const { replace_plan(nullptr, rule); }

    // Adds or replaces the plan `name`, as set_rules() does the default rules.
    void set_plan(const std::string &name, const Rule &rule) const {
        replace_plan(detail::to_c_string(name), rule);
    }

    // Sets the mode of a limit that is in no registry.
    void set_mode(Mode mode) const {
        limitry_error error;
        detail::throw_on_error(
            limitry_limit_set_mode(get(), static_cast<std::uint32_t>(mode), &error), error.message);
    }

    Mode mode() const {
        return static_cast<Mode>(detail::get_value<limitry_mode>(limitry_limit_get_mode, get()));
    }

    // Returns the client's address for a connection from `peer`, as returned by accept().
    // `forwarded_for` is all the values of the client_header(), joined by commas, and is used only
    // if `peer` is a trusted proxy.
    std::optional<Address> client_address(const sockaddr *peer,
                                          std::string_view forwarded_for = {}) const {
        const void *bytes = nullptr;
        std::size_t size = 0;
        if (peer && peer->sa_family == AF_INET) {
            bytes = &reinterpret_cast<const sockaddr_in *>(peer)->sin_addr;
            size = sizeof(in_addr);
        } else if (peer && peer->sa_family == AF_INET6) {
            bytes = &reinterpret_cast<const sockaddr_in6 *>(peer)->sin6_addr;
            size = sizeof(in6_addr);
        }
        Address client;
        detail::throw_on_error(limitry_limit_client_address(
            get(), bytes, size, forwarded_for.data(), forwarded_for.size(), &client));
        return client.len ? std::optional(client) : std::nullopt;
    }

    // The rules file's client_header, in lower case. Empty if the file trusts no proxy.
    std::string client_header() const {
        return detail::get_value<limitry_client_header>(limitry_limit_get_client_header, get())
            .name;
    }

    // Whether every limit of the rules file has the three X-RateLimit headers with no suffix, so
    // that Decision::headers() is enough. If not, use format_headers().
    bool has_plain_headers() const {
        return detail::get_value<limitry_client_header>(limitry_limit_get_client_header, get())
            .has_plain_headers;
    }

    Claim claim(Key key, Tokens cost = 1) const noexcept {
        return limitry_limit_claim(get(), key.get(), cost.get());
    }

    const limitry_limit *get() const noexcept { return handle_.get(); }

  private:
    friend class Registry;
    explicit Limit(limitry_limit *limit) noexcept : handle_(limit) {}

    void replace_plan(const char *name, const Rule &rule) const {
        limitry_error error;
        detail::throw_on_error(limitry_limit_set_rules(get(), name, rule.get(), &error),
                               error.message);
    }

    detail::Handle<limitry_limit, limitry_limit_free> handle_;
};

// The limits and guards of one rules file. They may outlive the registry, and still apply changes
// to the file.
class Registry {
  public:
    // Parses `rules`, the text of a rules file. Throws if it is invalid, but not if its Redis is
    // unreachable. With a `clock`, every limit is local and no connection is made.
    explicit Registry(std::string_view rules, const ManualClock *clock = nullptr)
        : handle_(detail::create_handle<limitry_registry>(
              limitry_registry_new, rules.data(), rules.size(), detail::get_clock_handle(clock))) {}

    // Creates a registry with no rules, for register_limit().
    Registry() : Registry("[limit]") {}

    // Loads a file, and applies each change to it within 2 s.
    static Registry watch(const std::string &path) {
        return Registry(detail::create_handle<limitry_registry>(limitry_registry_watch,
                                                                detail::to_c_string(path)));
    }

    // Replaces the rules, and preserves usage. On an exception, nothing has changed. Throws if
    // `rules` removes a limit that has a handle: set its mode to "off" instead.
    void reload(std::string_view rules) const {
        limitry_error error;
        detail::throw_on_error(limitry_registry_reload(get(), rules.data(), rules.size(), &error),
                               error.message);
    }

    // Returns the limit `name`. While the rules file does not define it, its calls are denied with
    // LIMITRY_STATUS_UNKNOWN_LIMIT.
    Limit limit(const std::string &name) const {
        return Limit(detail::create_handle<limitry_limit>(limitry_registry_limit_lazy, get(),
                                                          detail::to_c_string(name)));
    }

    // Returns the limit `name`. If the rules file does not define it, throws an Error that suggests
    // the most similar name.
    Limit require_limit(const std::string &name) const {
        return Limit(detail::create_handle<limitry_limit>(limitry_registry_limit, get(),
                                                          detail::to_c_string(name)));
    }

    // Adds a limit that is in no registry to the metrics and the admin handler, for the lifetime of
    // this registry. Throws if the registry has another limit of that name.
    void register_limit(const Limit &limit) const {
        limitry_error error;
        detail::throw_on_error(limitry_registry_register(get(), limit.get(), &error),
                               error.message);
    }

    // Returns the guard `name`. While the rules file does not define it, the guard has the default
    // settings.
    Guard guard(const std::string &name) const {
        return Guard(detail::create_handle<limitry_guard>(limitry_registry_guard, get(),
                                                          detail::to_c_string(name)));
    }

    // Returns the load shedder `name`, whether or not the rules file defines it.
    LoadShedder load_shedder(const std::string &name) const {
        return LoadShedder(detail::create_handle<limitry_shedder>(limitry_registry_shedder, get(),
                                                                  detail::to_c_string(name)));
    }

    // Returns whether the rules file now has the section [shedder.NAME] for `name`.
    bool has_load_shedder(const std::string &name) const {
        bool is_defined = false;
        detail::throw_on_error(
            limitry_registry_has_shedder(get(), detail::to_c_string(name), &is_defined));
        return is_defined;
    }

    // Returns the metrics in Prometheus's text format.
    std::string metrics() const {
        const detail::Handle<char, limitry_text_free> text(
            detail::get_value<char *>(limitry_registry_metrics, get()));
        return text.get();
    }

    // Handles the admin request in `query`, as limitry_registry_admin documents, and returns the
    // HTTP status and the JSON body.
    std::pair<int, std::string> admin(const std::string &query = {}) const {
        std::uint16_t status = 0;
        char *json = nullptr;
        detail::throw_on_error(
            limitry_registry_admin(get(), detail::to_c_string(query), &status, &json));
        return {status, detail::Handle<char, limitry_text_free>(json).get()};
    }

    // Returns a snapshot of the metrics as structs, for export through a metrics library.
    detail::Handle<limitry_metrics, limitry_metrics_free> snapshot() const {
        return detail::Handle<limitry_metrics, limitry_metrics_free>(
            detail::get_value<limitry_metrics *>(limitry_registry_snapshot, get()));
    }

    // Returns the health of the Redis store, or nullopt if the rules file has no [redis] section.
    std::optional<StoreHealth> store_health() const {
        const auto health = detail::get_store_health(limitry_registry_get_store_health, get());
        return health.nodes ? std::optional(health) : std::nullopt;
    }

    // Blocks until the registry's Redis has every change that this process has made so far. Returns
    // false if `timeout` expires first.
    [[nodiscard]] bool flush(Duration timeout) const {
        bool is_flushed = false;
        detail::throw_on_error(limitry_registry_flush(get(), detail::to_ns(timeout), &is_flushed));
        return is_flushed;
    }

    // Stops watching, flushes and disconnects now. Limits continue under the last rules.
    void close() const { detail::throw_on_error(limitry_registry_close(get())); }

    const limitry_registry *get() const noexcept { return handle_.get(); }

  private:
    explicit Registry(limitry_registry *registry) noexcept : handle_(registry) {}

    detail::Handle<limitry_registry, limitry_registry_free> handle_;
};

} // namespace limitry

#endif // LIMITRY_REGISTRY_HPP
