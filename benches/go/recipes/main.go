// Recipes runs one operation of benches/recipes.rs on a named limit.
//
// Usage: recipes OPERATION RULES_FILE LIMIT_NAME KEY_COUNT REQUESTS_FILE
//
// benches/src/contender.rs defines the protocol on stdin and stdout. The ADMITTED field of a
// response is the number of calls that had the expected verdict.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"

	"limitry"
	"limitry-peers/turns"
)

// benches/recipes.rs defines the same costs and plan names.
const (
	estimatedCost = 10
	actualCost    = 4
)

var planNames = [2]string{"free", "pro"}

// An operation handles the request at index, and reports whether its verdict was the expected one.
type operation func(index int) bool

// assignPlans returns an index into planNames for each request. It changes after every keyCount
// requests.
func assignPlans(requestCount, keyCount int) []uint8 {
	planIndexes := make([]uint8, requestCount)
	for index := range planIndexes {
		planIndexes[index] = uint8(index / keyCount % 2)
	}
	return planIndexes
}

// A customer is what a service keeps for each of its customers.
type customer struct {
	key   string
	rule  limitry.Rule
	limit *limitry.Limit
}

// readCustomers returns the customers and each request's customer index, from the file that Fixture
// in benches/recipes.rs describes.
func readCustomers(rulesPath string, customerCount int) (customers []customer, indexes []int32) {
	for line := range strings.Lines(string(turns.Must(os.ReadFile(rulesPath + ".customers")))) {
		if line = strings.TrimSpace(line); len(customers) < customerCount {
			key, rule, _ := strings.Cut(line, " ")
			customers = append(customers, customer{key: key, rule: limitry.Rule(rule)})
		} else {
			indexes = append(indexes, int32(turns.Must(strconv.Atoi(line))))
		}
	}
	return customers, indexes
}

// newOperation returns the operation called name. keys holds each request's key, and has keyCount
// distinct values.
func newOperation(name, rulesPath string, limit *limitry.Limit, keys []string, keyCount int) (operation, error) {
	ctx := context.Background()
	switch name {
	case "check":
		return func(index int) bool {
			decision, err := limit.Check(ctx, limitry.Text(keys[index]))
			return err == nil && decision.Allowed()
		}, nil
	case "check-denied":
		return func(index int) bool {
			decision, err := limit.Check(ctx, limitry.Text(keys[index]))
			return err == nil && decision.Verdict() == limitry.Deny
		}, nil
	case "enter-and-release":
		return func(index int) bool {
			permit, err := limit.Enter(ctx, limitry.Text(keys[index]), 1)
			defer permit.Release()
			return err == nil && permit.Decision().Allowed()
		}, nil
	case "reserve-and-settle":
		return func(index int) bool {
			reservation, err := limit.Reserve(ctx, limitry.Text(keys[index]), estimatedCost, 0)
			if err != nil || !reservation.Decision().Allowed() {
				return false
			}
			reservation.Settle(actualCost)
			return true
		}, nil
	case "check-customer":
		customers, customerIndexes := readCustomers(rulesPath, keyCount)
		return func(index int) bool {
			decision, err := limit.Check(ctx, limitry.Text(customers[customerIndexes[index]].key))
			return err == nil && decision.Allowed()
		}, nil
	case "check-kept-rules":
		customers, customerIndexes := readCustomers(rulesPath, keyCount)
		for index := range customers {
			customers[index].limit = turns.Must(limit.WithRules(customers[index].rule))
		}
		return func(index int) bool {
			customer := &customers[customerIndexes[index]]
			decision, err := customer.limit.Check(ctx, limitry.Text(customer.key))
			return err == nil && decision.Allowed()
		}, nil
	case "check-with-rules":
		customers, customerIndexes := readCustomers(rulesPath, keyCount)
		return func(index int) bool {
			customer := &customers[customerIndexes[index]]
			decision, err := turns.Must(limit.WithRules(customer.rule)).Check(ctx, limitry.Text(customer.key))
			return err == nil && decision.Allowed()
		}, nil
	case "alternate-plans":
		planIndexes := assignPlans(len(keys), keyCount)
		return func(index int) bool {
			planName := planNames[planIndexes[index]]
			decision, err := limit.Plan(planName).Check(ctx, limitry.Text(keys[index]))
			return err == nil && decision.Allowed()
		}, nil
	}
	return nil, fmt.Errorf("unknown OPERATION %q", name)
}

func main() {
	if len(os.Args) != 6 {
		log.Fatal("usage: recipes OPERATION RULES_FILE LIMIT_NAME KEY_COUNT REQUESTS_FILE")
	}
	registry := turns.Must(limitry.WatchRegistry(os.Args[2]))
	defer registry.Close()
	limit := turns.Must(registry.RequireLimit(os.Args[3]))
	keyCount := turns.Must(strconv.Atoi(os.Args[4]))
	keys := strings.Fields(string(turns.Must(os.ReadFile(os.Args[5]))))

	// The warm-up in Serve inserts every key, and consumes the allowance for check-denied.
	turns.Serve(turns.Must(newOperation(os.Args[1], os.Args[2], limit, keys, keyCount)), len(keys))
}
