package limitry

import (
	"cmp"
	"slices"

	"limitry/internal/native"
)

// checkBatch checks each of keys against limit, and appends the decisions to dst. A key beyond the
// end of costs costs 1.
func checkBatch(limit *native.Limiter, dst []Decision, keys []Key, costs []uint64) (_ []Decision, err error) {
	batch := native.NewClaimBatch()
	dst = slices.Grow(dst, len(keys))
	for len(keys) > 0 {
		// The library rejects a batch that contains an invalid key, so each invalid key is sent
		// alone.
		count := 0
		for count < min(len(keys), limit.MaxBatchSize()) && keys[count].raw.Kind != invalidKeyKind {
			count++
		}
		count = max(count, 1)
		for i := range count {
			// A composite literal would be built in a temporary and copied, which stalls the
			// processor.
			var claim native.Claim
			claim.Limiter, claim.Key, claim.Tokens = limit, keys[i].raw, 1
			if i < len(costs) {
				claim.Tokens = costs[i]
			}
			batch.Add(&claim)
		}
		err = cmp.Or(batch.CheckEach(limit), err)
		for i := range count {
			dst = append(dst, Decision{batch.Decision(i)})
		}
		keys, costs = keys[count:], costs[min(count, len(costs)):]
	}
	batch.Release()
	return dst, err
}
