/* Custom rules, usage and header names from C. Runs under scripts/with-redis.sh. */

#include <limitry.h>
#include <stdlib.h>

#include "expect.h"

static limitry_registry *create_registry(const char *backend_section) {
    char rules[512];
    snprintf(rules, sizeof rules,
             "%s\nlimit.tokens = { rules = 'gcra 1/day', header_suffix = 'Tokens' }",
             backend_section);
    limitry_registry *registry;
    EXPECT(!limitry_registry_new(rules, strlen(rules), nullptr, &registry, nullptr));
    return registry;
}

static void test_a_customers_quota(const char *backend_section) {
    limitry_registry *registry = create_registry(backend_section);
    limitry_limit *tokens, *customer;
    EXPECT(!limitry_registry_limit(registry, "tokens", &tokens, nullptr));
    const char *rules = "fixed-window 1000/10years anchor 2026-08-15; in-flight 2";
    limitry_error error;
    limitry_status status = limitry_limit_with_rules(tokens, rules, strlen(rules), &customer, &error);
    EXPECT(status == LIMITRY_STATUS_OK && limitry_limit_is_same(tokens, customer));
    limitry_limit_free(tokens);

    const limitry_claim estimate = limitry_limit_claim(customer, limitry_key_text("acme"), 600);
    limitry_reservation reservation;
    EXPECT(!limitry_reserve(estimate, 0, &reservation) && reservation.decision.allowed);
    limitry_query *query;
    limitry_usage usage;
    EXPECT(!limitry_start_settlement(&reservation, 1200, &query));
    EXPECT(!limitry_query_get_usage(query, &usage) && usage.rules[0].used == 1200);
    limitry_query_free(query);

    status = limitry_get_usage(estimate, &usage);
    EXPECT(status == LIMITRY_STATUS_OK && usage.count == 2);
    EXPECT(strstr(usage.rules[0].rule, "anchor 2026-08-15") != nullptr);
    EXPECT(usage.rules[0].limit == 1000 && usage.rules[0].remaining == 0);
    EXPECT(usage.rules[1].remaining == 2 && usage.rules[1].reset_after_ns == UINT64_MAX);

    const limitry_claim request = limitry_limit_claim(customer, limitry_key_text("other"), 100);
    limitry_decision decision;
    char *headers;
    EXPECT(!limitry_admit(request, &decision));
    EXPECT(!limitry_format_headers(request, &decision, &headers));
    EXPECT(strstr(headers, "\r\nX-RateLimit-Remaining-Tokens: 900\r\n") != nullptr);
    limitry_text_free(headers);

    limitry_limit *invalid;
    status = limitry_limit_with_rules(customer, "gcra 5/fortnite", 15, &invalid, &error);
    EXPECT(status == LIMITRY_STATUS_BAD_RULE && !invalid && strstr(error.message, "fortnite"));
    limitry_limit_free(customer);
    limitry_registry_free(registry);
}

static void test_a_limit_that_is_built_in_code(void) {
    limitry_limit *limit;
    limitry_registry *registry = create_registry("");
    EXPECT(!limitry_limit_new("api", "gcra 2/day", nullptr, &limit, nullptr));
    EXPECT(!limitry_registry_register(registry, limit, nullptr));
    const limitry_claim claim = limitry_limit_claim(limit, limitry_key_text("acme"), 2);
    EXPECT(limitry_allow(claim) && !limitry_allow(claim));
    EXPECT(!limitry_limit_set_rules(limit, nullptr, "gcra 4/day", nullptr));
    EXPECT(limitry_allow(claim) && !limitry_allow(claim));
    EXPECT(!limitry_limit_set_mode(limit, LIMITRY_MODE_OFF, nullptr) && limitry_allow(claim));
    EXPECT(limitry_limit_set_mode(limit, 9, nullptr) == LIMITRY_STATUS_BAD_ARGUMENT);

    char *metrics;
    EXPECT(!limitry_registry_metrics(registry, &metrics));
    EXPECT(strstr(metrics, "{limit=\"api\",outcome=\"refused\"} 2\n") != nullptr);
    limitry_text_free(metrics);
    limitry_limit_free(limit);
    limitry_registry_free(registry);
}

int main(void) {
    char redis_section[256];
    snprintf(redis_section, sizeof redis_section, "redis = { url = '%s', deadline = '10s' }",
             getenv("REDIS_URL"));
    test_a_customers_quota("");
    test_a_customers_quota(redis_section);
    test_a_limit_that_is_built_in_code();
    return report_results();
}
