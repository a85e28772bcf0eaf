// Command scratch prints the verdict and source of a check on the Redis whose URL is its argument.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"limitry"
)

func main() {
	store, err := limitry.NewStore(os.Args[1], limitry.StoreSettings{Deadline: 10 * time.Second})
	if err != nil {
		log.Fatal(err)
	}
	users, err := limitry.NewSharedLimiter(store, "users", "token-bucket 100/s")
	if err != nil {
		log.Fatal(err)
	}
	decision, err := users.Check(context.Background(), limitry.Text("alice"))
	fmt.Println(decision.Verdict(), decision.Source(), err)
}
