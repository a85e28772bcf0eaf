package rate_test

import (
	"fmt"
	"time"

	"limitry/rate"
)

func Example() {
	limiter := rate.NewLimiter(rate.Every(time.Minute), 2)
	fmt.Println(limiter.Allow(), limiter.Allow(), limiter.Allow())
	// Output: true true false
}
