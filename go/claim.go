package limitry

import (
	"context"
	"fmt"

	"limitry/internal/native"
)

// A Claim is a cost against one limit of any kind, from that limit's Claim method. It has no effect
// until it is passed to [CheckAll].
type Claim struct{ raw native.Claim }

// CheckAll consumes the tokens of every claim, or of none. It accepts up to 64 claims. With shared
// limits, it takes one round trip.
//
// An admission has the minimum remainder and the maximum delay of the claims. A refusal is that of
// the claim with the maximum wait, and [Decision.RefusedBy] is its index.
func CheckAll(claims ...Claim) Decision {
	decision, _ := checkAll(context.Background(), claims)
	return decision
}

// CheckAllContext is [CheckAll] with a context that bounds the wait for Redis. If ctx ends first,
// any tokens that were consumed are refunded. An error is that of ctx, [ErrClosed], [ErrKey],
// [ErrUnknownLimit] or, for too many claims, [ErrSettings]. It comes with a refusal.
func CheckAllContext(ctx context.Context, claims ...Claim) (Decision, error) {
	if err := ctx.Err(); err != nil {
		return Decision{}, err
	}
	return checkAll(ctx, claims)
}

func checkAll(ctx context.Context, claims []Claim) (Decision, error) {
	if len(claims) > native.MaxClaims {
		return Decision{}, fmt.Errorf("%w: the call has %d claims, expected at most %d", ErrSettings, len(claims), native.MaxClaims)
	}
	batch := native.NewClaimBatch()
	mayBeShared := false
	for i := range claims {
		batch.Add(&claims[i].raw)
		mayBeShared = mayBeShared || claims[i].raw.Limiter.MayBeShared()
	}
	decision, err := batch.CheckAll(ctx, mayBeShared)
	batch.Release()
	// This loop also keeps the limiters alive during the native call.
	for i := range claims {
		if claims[i].raw.Limiter.IsClosed() {
			return Decision{}, ErrClosed
		}
	}
	if err == nil && decision.Verdict == native.Invalid {
		// An invalid key is the only other cause of an Invalid verdict.
		err = ErrKey
	}
	return Decision{decision}, err
}

func (c Claim) runOperation(operation native.Operation) Decision {
	decision, _ := c.raw.Run(operation)
	return Decision{decision}
}

func (c Claim) takeUpTo() (uint64, Decision) {
	decision, granted := c.raw.Run(native.TakeUpTo)
	return granted, Decision{decision}
}
