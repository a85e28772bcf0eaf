package main

import (
	"fmt"
	"log"

	"limitry"
)

func main() {
	users, err := limitry.NewKeyedLimiter("sliding-window 2/5s")
	if err != nil {
		log.Fatal(err)
	}
	for range 3 {
		if users.Check(limitry.Text("alice")).Allowed() {
			fmt.Println("served")
		} else {
			fmt.Println("refused")
		}
	}
}
