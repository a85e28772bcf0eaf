// Runs a trace through a keyed limiter on a manual clock: replay [--each] RULE TRACE
//
// docs/command.md describes the trace and the output.

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <fstream>
#include <map>
#include <print>
#include <ranges>
#include <system_error>
#include <utility>
#include <vector>

#include <limitry.hpp>

namespace {

constexpr std::size_t max_line_bytes = 65536;
constexpr std::uint64_t max_seconds = 9'000'000'000;
constexpr std::size_t top_key_count = 5;

struct Request {
    limitry::Duration time;
    std::string_view key;
    std::uint64_t cost;
};

std::optional<std::uint64_t> parse_integer(std::string_view digits) {
    std::uint64_t number = 0;
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
    return error == std::errc() && end == digits.data() + digits.size() ? std::optional(number)
                                                                        : std::nullopt;
}

// Parses `text` as decimal seconds, truncated to nanoseconds.
limitry::Duration parse_time(std::string_view text) {
    const auto point = std::min(text.find('.'), text.size());
    const auto seconds = parse_integer(text.substr(0, point));
    std::string fraction(text.substr(std::min(point + 1, text.size())));
    if (!seconds || *seconds > max_seconds ||
        fraction.find_first_not_of("0123456789") != std::string::npos) {
        throw std::invalid_argument("the time is not in Unix seconds, such as 1700000000.25");
    }
    fraction.resize(9, '0');
    return std::chrono::seconds(*seconds) + limitry::Duration(*parse_integer(fraction));
}

// Parses one line of the trace. Returns nullopt for a blank line or a comment.
std::optional<Request> parse_line(std::string_view line) {
    if (line.size() > max_line_bytes) {
        throw std::invalid_argument("the line is longer than 65536 bytes");
    }
    if (line.substr(0, line.find_last_not_of(" \t\r") + 1).contains('\r')) {
        throw std::invalid_argument(
            "a carriage return is in mid-line: save the file with LF or CRLF line ends");
    }
    std::vector<std::string_view> fields;
    std::size_t end = line.starts_with("\xef\xbb\xbf") ? 3 : 0;
    for (std::size_t start; (start = line.find_first_not_of(" \t\r", end)) != line.npos;) {
        end = line.find_first_of(" \t\r", start);
        fields.push_back(line.substr(start, end - start));
    }
    if (fields.empty() || fields[0][0] == '#') {
        return std::nullopt;
    }
    if (fields.size() < 2 || fields.size() > 3) {
        throw std::invalid_argument("expected UNIX_SECONDS KEY [COST]");
    }
    const auto time = parse_time(fields[0]);
    const auto cost = parse_integer(fields.size() == 3 ? fields[2] : "1");
    if (!cost) {
        throw std::invalid_argument("the cost is not a whole number");
    }
    return Request{time, fields[1], *cost};
}

class ReplaySummary {
  public:
    void record_decision(std::string_view key, const limitry::Decision &decision) {
        request_count_++;
        allowed_count_ += decision.verdict() == limitry::Verdict::allow;
        delayed_count_ += decision.verdict() == limitry::Verdict::delay;
        if (!decision) {
            denial_counts_[std::string(key)]++;
        }
    }

    void print_summary() const {
        std::println("{} requests: {} allowed, {} delayed, {} refused", request_count_,
                     allowed_count_, delayed_count_,
                     request_count_ - allowed_count_ - delayed_count_);
        std::vector<std::pair<std::string_view, std::uint64_t>> keys(std::from_range,
                                                                     denial_counts_);
        std::ranges::stable_sort(keys, std::greater(), [](auto &key) { return key.second; });
        for (const auto &[key, count] : keys | std::views::take(top_key_count)) {
            std::println("{:8} refused  {}", count, key);
        }
    }

  private:
    std::uint64_t request_count_ = 0, allowed_count_ = 0, delayed_count_ = 0;
    std::map<std::string, std::uint64_t> denial_counts_;
};

void print_decision(const limitry::Decision &decision) {
    constexpr std::array verdicts{"error", "allow", "delay", "deny", "never", "full"};
    std::println("{} {} {}", verdicts.at(std::to_underlying(decision.verdict())),
                 decision.remaining(), decision.retry_after().value_or(decision.delay()).count());
}

void replay_trace(bool prints_each_decision, std::string_view rule, const std::string &path) {
    const limitry::ManualClock clock;
    const limitry::KeyedLimiter limiter(rule, {&clock});
    std::ifstream trace(path, std::ios::binary);
    ReplaySummary summary;
    // The buffer holds one byte past the limit, and the NUL that getline adds.
    std::vector<char> buffer(max_line_bytes + 2);
    for (std::uint64_t line_number = 1;; line_number++) {
        trace.getline(buffer.data(), max_line_bytes + 2);
        if (trace.gcount() == 0) {
            break;
        }
        try {
            // The count includes the newline, if the line had one.
            const auto request = parse_line(
                {buffer.data(), static_cast<std::size_t>(trace.gcount() - trace.good())});
            if (request) {
                clock.set(request->time);
                const auto decision = limiter.check(request->key, request->cost);
                if (prints_each_decision) {
                    print_decision(decision);
                } else {
                    summary.record_decision(request->key, decision);
                }
            }
        } catch (const std::invalid_argument &error) {
            throw std::runtime_error(std::format("{}:{}: {}", path, line_number, error.what()));
        }
    }
    if (!trace.eof()) {
        throw std::system_error(errno, std::generic_category(), path);
    }
    if (!prints_each_decision) {
        summary.print_summary();
    }
    if (std::fflush(stdout) != 0) {
        throw std::system_error(errno, std::generic_category(), "standard output");
    }
}

} // namespace

int main(int argc, char **argv) {
    const bool prints_each_decision = argc > 1 && std::string_view(argv[1]) == "--each";
    if (argc != 3 + prints_each_decision) {
        std::println(stderr, "usage: replay [--each] RULE TRACE");
        return 2;
    }
    try {
        replay_trace(prints_each_decision, argv[1 + prints_each_decision],
                     argv[2 + prints_each_decision]);
    } catch (const std::exception &error) {
        std::println(stderr, "replay: {}", error.what());
        return 1;
    }
}
