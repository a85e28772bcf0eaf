package limitry_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"limitry"
)

func ExampleKeyedLimiter() {
	users, err := limitry.NewKeyedLimiter("sliding-window 2/5s")
	if err != nil {
		log.Fatal(err)
	}
	for range 3 {
		fmt.Println(users.Check(limitry.Text("alice")).Allowed())
	}
	// Output:
	// true
	// true
	// false
}

func ExampleManualClock() {
	clock := limitry.NewManualClock()
	api, err := limitry.NewLimiter(limitry.TokenBucket(2, time.Second, 1), limitry.WithClock(clock))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(api.Check().Verdict())
	fmt.Println(api.Check().RetryAfter())
	clock.Advance(500 * time.Millisecond)
	fmt.Println(api.Check().Verdict())
	// Output:
	// allow
	// 500ms
	// allow
}

func ExampleCheckAll() {
	site, _ := limitry.NewLimiter("token-bucket 100/min")
	users, _ := limitry.NewKeyedLimiter("fixed-window 1/day")
	for range 2 {
		decision := limitry.CheckAll(site.Claim(1), users.Claim(limitry.Text("alice"), 1))
		fmt.Println(decision.Verdict(), decision.RefusedBy())
	}
	// Output:
	// allow 0
	// deny 1
}

func ExampleLimiter_Wait() {
	outgoing, _ := limitry.NewLimiter("leaky-bucket 1/min")
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	fmt.Println(outgoing.Wait(ctx))
	fmt.Println(errors.Is(outgoing.Wait(ctx), limitry.ErrDeadline))
	// Output:
	// <nil>
	// true
}

func ExampleDo() {
	ctx := context.Background()
	backend, _ := limitry.NewGuard(limitry.DefaultGuardSettings())
	fetchAds := func(context.Context) ([]string, error) { return nil, errors.New("connection refused") }

	ads, err := limitry.Do(ctx, backend, fetchAds, func(ctx context.Context, cause error) ([]string, error) {
		return []string{}, nil
	})
	fmt.Println(ads, err, backend.Snapshot().Counts[limitry.Failure])
	// Output: [] <nil> 1
}
