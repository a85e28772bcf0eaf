// Operations for HTTP middleware, on named limits. Include limitry.hpp instead of this file.

#ifndef LIMITRY_MIDDLEWARE_HPP
#define LIMITRY_MIDDLEWARE_HPP

#include "query.hpp"

namespace limitry {

// An Operation::enter on several named limits: all of them admit the request, or none does. An
// admission holds its permits until this object is destroyed. The limits must outlive it.
class [[nodiscard]] EnterQuery : public Query {
  public:
    explicit EnterQuery(std::vector<Claim> claims) noexcept
        : Query(Query::from([&](auto **query, auto *out) {
              return limitry_start_entering(claims.data(), claims.size(), query, out);
          })),
          claims_(std::move(claims)) {}

    // Returns an admission with the header values of claim `index`, for its limit's
    // format_headers(). It has none if every limit has_plain_headers(), since decision() is then
    // enough. Throws unless the request has been admitted.
    Decision get_claim_headers(std::size_t index) {
        require_admitted_claim(index);
        return Decision::from(
            [&](auto *out) { return limitry_query_get_claim_headers(handle_.get(), index, out); });
    }

    // Moves out the reservation of claim `index`, so that it can be settled at its actual cost.
    // Throws unless the request has been admitted.
    Reservation take_reservation(std::size_t index) {
        require_admitted_claim(index);
        return Reservation::from([&](auto *out) {
            return limitry_query_take_claim_reservation(handle_.get(), index, claims_[index], out);
        });
    }

  private:
    void require_admitted_claim(std::size_t index) const {
        if (index >= claims_.size()) {
            const std::string message = "claim index is " + std::to_string(index) +
                                        ", expected less than " + std::to_string(claims_.size());
            throw Error(LIMITRY_STATUS_BAD_ARGUMENT, message.c_str());
        }
        if (!decision()) {
            throw Error(LIMITRY_STATUS_BAD_ARGUMENT,
                        "EnterQuery is pending or denied, expected an admission");
        }
    }

    // Only the handles are used after the constructor, so the keys may dangle.
    std::vector<Claim> claims_;
};

// Starts to enter the named limits of `claims`, without blocking.
inline EnterQuery start_entering(std::vector<Claim> claims) noexcept {
    return EnterQuery(std::move(claims));
}

// Returns whether a charge to `first` makes one of the same cost to `second` redundant, as
// limitry_claim_covers documents.
inline bool claim_covers(const Claim &first, const Claim &second) noexcept {
    return limitry_claim_covers(&first, &second);
}

// Records that middleware has refunded an admitted request, so that the metrics count it as
// cancelled. If `is_replaced` is set, the request is about to be admitted again, and is not
// counted.
inline void count_refund(const Claim &claim, bool is_replaced = false) {
    detail::throw_on_error(limitry_count_refund(&claim, is_replaced));
}

} // namespace limitry

#endif // LIMITRY_MIDDLEWARE_HPP
