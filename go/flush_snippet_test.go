package limitry_test

import (
	"fmt"
	"os"
	"testing"
	"time"

	"limitry"
)

// This test contains the snippet under "Flushing and exiting" in docs/redis.md.
func TestAnotherNodeSeesASettlementAfterFlush(t *testing.T) {
	const actualCost = 1000
	ctx, key := t.Context(), limitry.Text("alice")
	settings := limitry.StoreSettings{Prefix: fmt.Sprint(time.Now().UnixNano()), Deadline: 10 * time.Second}
	connectNode := func() (*limitry.Store, *limitry.SharedLimiter) {
		store, err := limitry.NewStore(os.Getenv("REDIS_URL"), settings)
		if err != nil {
			t.Fatal(err)
		}
		return store, newSharedLimiter(t, store, "sliding-window 10000/day")
	}
	observerStore, observer := connectNode()
	defer observerStore.Close()
	store, limiter := connectNode()
	defer store.Close()
	reservation, err := limiter.Reserve(ctx, key, 8000, 0)
	if err != nil {
		t.Fatal(err)
	}

	reservation.Settle(actualCost)
	err = store.Flush(ctx) // every other node sees the settlement now
	if err != nil {
		t.Fatal(err)
	}
	if decision, _ := observer.Peek(ctx, key); decision.Remaining() != 9000 {
		t.Errorf("%d tokens remain, expected 9000", decision.Remaining())
	}
}
