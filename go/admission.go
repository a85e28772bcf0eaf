package limitry

import (
	"context"

	"limitry/internal/native"
)

// A Request is one call's cost against a named limit, for [EnterAll]. A Request with a nil Limit is
// ignored.
type Request struct {
	Limit *Limit
	Key   Key
	Cost  uint64
}

// Merge returns one request that enforces both r and other, at the higher cost and under the
// stricter plan. It returns false unless they have the same limit and key, and one request's plan
// has each rule of the other's, or a stricter rule on the same counter.
func (r Request) Merge(other Request) (_ Request, isMerged bool) {
	switch {
	case r.Limit == nil || other.Limit == nil:
		return r, false
	case r.Limit.raw.Covers(r.Key.raw, other.Limit.raw, other.Key.raw):
	case other.Limit.raw.Covers(other.Key.raw, r.Limit.raw, r.Key.raw):
		r.Limit = other.Limit
	default:
		return r, false
	}
	r.Cost = max(r.Cost, other.Cost)
	return r, true
}

// An Admission is the result of [EnterAll], [RunOutgoing] or [Limit.WaitToEnter]. Only one
// goroutine may use it at a time, and it must not be copied.
type Admission struct {
	decision Decision
	headers  Headers
	raw      native.Admission
}

// EnterAll calls Enter on up to 64 limits, all or nothing, and returns an admission that can be
// cancelled. The middleware is built on it. Its decision is as for [CheckAll], and its errors are
// as for [Limit.Enter].
func EnterAll(ctx context.Context, requests ...Request) (admission *Admission, err error) {
	// EnterAll must be inlined, so that the admission can be on the caller's stack.
	admission = new(Admission)
	return admission, admission.enter(ctx, requests)
}

// WaitToEnter is WaitN for an outgoing call. Under an in-flight rule it also waits for a permit, in
// order of arrival, and the call counts until the admission is released. [RunOutgoing] adds a
// guard.
func (l *Limit) WaitToEnter(ctx context.Context, key Key, cost uint64) (*Admission, error) {
	a := new(Admission)
	result, err := a.raw.WaitToEnter(ctx, l.nativeHandle(), key.raw, cost, timeLeft(ctx))
	a.decision.raw = result.Decision
	if err == nil {
		err = errorForVerdict(result.Decision, key)
	}
	if err != nil {
		a.Release()
	}
	return a, err
}

func (a *Admission) enter(ctx context.Context, requests []Request) (err error) {
	var result native.QueryResult
	if len(requests) == 1 && requests[0].Limit != nil {
		request := &requests[0]
		result, err = a.raw.Enter(ctx, request.Limit.raw, request.Key.raw, request.Cost)
		result.Decision = result.WithRefusedBy(0)
	} else {
		result, err = a.enterSeveral(ctx, requests)
	}
	a.decision.raw, a.headers = result.Decision, convertHeaders(result)
	if err == nil && result.Verdict == native.Invalid {
		// An invalid key is the only cause of an Invalid verdict without an error.
		return ErrKey
	}
	return err
}

// enterSeveral admits the call under each of requests that has a Limit. A refusal's RefusedBy is an
// index into requests.
func (a *Admission) enterSeveral(ctx context.Context, requests []Request) (native.QueryResult, error) {
	batch := native.NewClaimBatch()
	limiters := make([]*native.Limiter, 0, 4)
	requestIndexes := make([]int, 0, 4)
	defer batch.Release()
	for index, request := range requests {
		if request.Limit != nil {
			limiters = append(limiters, request.Limit.raw)
			requestIndexes = append(requestIndexes, index)
			batch.Add(&native.Claim{Limiter: request.Limit.raw, Key: request.Key.raw, Tokens: request.Cost})
		}
	}
	result, err := a.raw.EnterAll(ctx, batch, limiters)
	if err == nil && len(requestIndexes) > 0 && (!result.Allowed() || result.WouldRefuse()) {
		result.Decision = result.WithRefusedBy(requestIndexes[result.RefusedBy()])
	}
	return result, err
}

// Enter is [EnterAll] with a as the result. a must hold no admission.
func (a *Admission) Enter(ctx context.Context, requests ...Request) error {
	*a = Admission{}
	return a.enter(ctx, requests)
}

// Replace cancels a, the admission of oldRequests, and makes it the admission of newRequests, as
// nested middleware does for a higher cost. The metrics count the call once. After a denial or an
// error, a holds nothing. A denial has index as its [Decision.RefusedBy].
func (a *Admission) Replace(ctx context.Context, oldRequests, newRequests []Request, index int) error {
	a.refund(oldRequests, true)
	err := a.Enter(ctx, newRequests...)
	if err == nil && !a.decision.Allowed() {
		a.decision.raw = a.decision.raw.WithRefusedBy(index)
	}
	return err
}

// Decision returns whether the call was admitted and, if not, which request was refused.
func (a *Admission) Decision() Decision { return a.decision }

// Headers returns the values for the response's headers.
func (a *Admission) Headers() Headers { return a.headers }

// HeadersByLimit returns the header values of each of the admission's requests that has a Limit, in
// order, if it was admitted under several requests. They are set only if one of the limits lacks
// [Limit.HasPlainHeaders].
func (a *Admission) HeadersByLimit() []Headers {
	headers := make([]Headers, a.raw.GetClaimCount())
	for index := range headers {
		headers[index] = convertHeaders(a.raw.GetClaimHeaders(index))
	}
	return headers
}

// Settle ends the admission's charge to limit, under whichever plan, rules and keys it was made, at
// actualCost, as [Reservation.Settle] does. It does nothing a second time, or after Release.
func (a *Admission) Settle(limit *Limit, actualCost uint64) {
	for reservation := a.TakeReservation(limit); reservation != nil; reservation = a.TakeReservation(limit) {
		reservation.Settle(actualCost)
	}
}

// TakeReservation moves the charge of the next request on limit, under any plan or rules, out of
// the admission. It can then be settled after Release. The result is nil if no such request is
// left.
func (a *Admission) TakeReservation(limit *Limit) *Reservation {
	reservation := new(Reservation)
	var isFound bool
	if reservation.decision.raw, isFound = a.raw.TakeReservation(limit.nativeHandle(), &reservation.raw); !isFound {
		return nil
	}
	return reservation
}

// Release ends the call in flight. It does nothing a second time, or after a refusal or an error.
func (a *Admission) Release() { a.raw.Release(false) }

// Cancel is Release for a call that will not be served. It refunds the consumed tokens, as
// [Reservation.Cancel] does.
func (a *Admission) Cancel() { a.raw.Release(true) }

// Refund calls Cancel, and counts requests, which were admitted, as cancelled instead of allowed in
// the metrics.
func (a *Admission) Refund(requests ...Request) { a.refund(requests, false) }

func (a *Admission) refund(requests []Request, isReplaced bool) {
	a.Cancel()
	for _, request := range requests {
		if request.Limit != nil {
			request.Limit.raw.CountRefund(request.Key.raw, isReplaced)
		}
	}
}
