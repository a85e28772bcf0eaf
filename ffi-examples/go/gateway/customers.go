package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"strings"

	"limitry"
)

// A customer is one row of the gateway's database, for which a JSON file stands in.
type customer struct {
	Name                 string `json:"name"`
	BillingDay           string `json:"billing_day"`
	RequestsPerMinute    uint64 `json:"requests_per_minute"`
	ConcurrentRequests   uint64 `json:"concurrent_requests"`
	InputTokensPerMonth  uint64 `json:"input_tokens_per_month"`
	OutputTokensPerMonth uint64 `json:"output_tokens_per_month"`
}

func (c *customer) formatMonthlyRule(count uint64) limitry.Rule {
	return limitry.Rule(fmt.Sprintf("fixed-window %d/month anchor %s debt expires", count, c.BillingDay))
}

func (c *customer) formatRequestRules() limitry.Rule {
	return limitry.Rule(fmt.Sprintf("token-bucket %d/min; in-flight %d", c.RequestsPerMinute, c.ConcurrentRequests))
}

func (c *customer) formatInputRule() limitry.Rule { return c.formatMonthlyRule(c.InputTokensPerMonth) }

func (c *customer) formatOutputRule() limitry.Rule {
	return c.formatMonthlyRule(c.OutputTokensPerMonth)
}

// loadCustomers returns the customers in the file at path, by API key.
func loadCustomers(path string) (customers map[string]*customer, err error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	if err := json.Unmarshal(text, &customers); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return customers, nil
}

type customerContextKey struct{}

// authenticate passes next each request whose bearer token is one of the keys of customers.
func authenticate(customers map[string]*customer, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		customer := customers[strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")]
		if customer == nil {
			http.Error(w, "unknown API key", http.StatusUnauthorized)
			return
		}
		next.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), customerContextKey{}, customer)))
	})
}

// getCustomer returns the customer of a request that authenticate has passed.
func getCustomer(r *http.Request) *customer {
	return r.Context().Value(customerContextKey{}).(*customer)
}
