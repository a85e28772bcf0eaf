package serve

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"limitry"
)

// A Scope is the context of a call under one middleware, and holds its admission. An inner
// middleware with the same limit and key does not charge the call again, but replaces that
// admission if it has a higher cost or a stricter plan. A Scope must not be copied.
type Scope struct {
	context.Context
	// namedHeaders are the headers of the limits that have a suffix, or another format than the
	// default. An inner middleware can replace them.
	namedHeaders atomic.Pointer[NamedHeaders]

	outer   *Scope
	charges []charge

	// mutex guards admission, admitted and kept, because an inner middleware can run in another goroutine
	// and outlive this one.
	mutex sync.Mutex
	// admission is from admissionPool, and is nil after Release.
	admission *limitry.Admission
	// admitted has the requests that admission holds, indexed like charges, or is nil if it holds
	// none.
	admitted []limitry.Request
	// kept has the reservations that were open at Release. If it is nil, Release keeps none.
	kept *[]keptReservation

	// The storage of charges and admitted when there is only one limit.
	inlineCharges  [1]charge
	inlineRequests [1]limitry.Request
}

// A charge is one limit's part in a call.
type charge struct {
	// request is merged with that of any outer middleware. Its Limit is nil if it was skipped, or
	// merged into an earlier request.
	request limitry.Request
	// owner is the scope whose admission holds request, which may be an outer scope, and index is
	// its index there.
	owner *Scope
	index int
	// isUsed is set once the charge has covered an inner call. Further calls with the same context,
	// such as the parts of a batch, are charged separately.
	isUsed atomic.Bool
}

// admissionPool avoids allocating the largest part of a call's state. A Scope cannot be pooled,
// because a handler may retain it.
var admissionPool = sync.Pool{New: func() any { return new(limitry.Admission) }}

type scopeKey struct{}

func (s *Scope) Value(key any) any {
	if key == (scopeKey{}) {
		return s
	}
	return s.Context.Value(key)
}

// Enter makes s a child of parent, and admits the call under requests, which it overwrites. Its
// error is as for [limitry.EnterAll]. Release must follow.
func (s *Scope) Enter(
	parent context.Context, requests []limitry.Request,
) (limitry.Decision, limitry.Headers, error) {
	s.Context = parent
	s.admission = admissionPool.Get().(*limitry.Admission)
	s.outer, _ = parent.Value(scopeKey{}).(*Scope)
	s.charges = s.inlineCharges[:]
	if len(requests) != 1 {
		s.charges = make([]charge, len(requests))
	}
	mergeRequests(requests)
	var outerHeaders limitry.Headers
	for index, request := range requests {
		ownCharge := &s.charges[index]
		ownCharge.request, ownCharge.owner, ownCharge.index = request, s, index
		outer, merged := s.findOuterCharge(request)
		if outer == nil || outer.isUsed.Swap(true) || !outer.owner.hasAdmission() {
			continue
		}
		if merged.Limit != outer.request.Limit || merged.Cost != outer.request.Cost {
			result, isHeld := outer.owner.replaceRequest(parent, outer.index, merged, index)
			if !isHeld {
				continue
			}
			if !result.decision.Allowed() {
				headers := s.splitHeaders([]limitry.Request{merged}, []limitry.Headers{result.headers})
				return result.decision, headers, result.err
			}
			outerHeaders = chooseTighter(outerHeaders, result.headers)
		}
		if s.kept != nil {
			outer.owner.EnableLateSettlement()
		}
		ownCharge.request, ownCharge.owner, ownCharge.index = merged, outer.owner, outer.index
		requests[index] = limitry.Request{}
	}
	err := s.admission.Enter(parent, requests...)
	decision, headers := s.admission.Decision(), s.admission.Headers()
	if err == nil && !havePlainHeaders(requests) {
		headers = s.nameHeaders(requests)
	}
	if decision.Allowed() {
		s.admitted = append(s.inlineRequests[:0], requests...)
		headers = chooseTighter(headers, outerHeaders)
	}
	return decision, headers, err
}

// mergeRequests merges each of requests into an earlier one where possible, and then sets it to
// zero.
func mergeRequests(requests []limitry.Request) {
	for index, request := range requests {
		for earlierIndex, earlier := range requests[:index] {
			if merged, isMerged := earlier.Merge(request); isMerged {
				requests[earlierIndex], requests[index] = merged, limitry.Request{}
				break
			}
		}
	}
}

// chooseTighter returns whichever of first and second has fewer tokens remaining, among those that
// have a limit.
func chooseTighter(first, second limitry.Headers) limitry.Headers {
	if second.HasLimit && (!first.HasLimit || second.Remaining < first.Remaining) {
		return second
	}
	return first
}

// findOuterCharge returns the nearest outer middleware's charge that request can be merged with, or
// nil, and the merged request.
func (s *Scope) findOuterCharge(request limitry.Request) (*charge, limitry.Request) {
	for scope := s.outer; scope != nil; scope = scope.outer {
		for index := range scope.charges {
			if merged, isMerged := scope.charges[index].request.Merge(request); isMerged {
				return &scope.charges[index], merged
			}
		}
	}
	return nil, request
}

// hasAdmission reports whether the call under s is admitted and has not ended.
func (s *Scope) hasAdmission() bool {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return s.admitted != nil
}

type replaceResult struct {
	decision limitry.Decision
	headers  limitry.Headers
	err      error
}

// replaceRequest admits the call again with request at index. isHeld is false if s no longer holds
// an admission. A denial has innerIndex as its RefusedBy. After a denial or an error the previous
// admission is restored, because the handler under s may still serve the call.
func (s *Scope) replaceRequest(
	ctx context.Context, index int, request limitry.Request, innerIndex int,
) (_ replaceResult, isHeld bool) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.admitted == nil {
		return replaceResult{}, false
	}
	requests := slices.Clone(s.admitted)
	requests[index] = request
	err := s.admission.Replace(ctx, s.admitted, requests, innerIndex)
	result := replaceResult{s.admission.Decision(), s.admission.Headers(), err}
	if result.decision.Allowed() {
		s.admitted = requests
		if !havePlainHeaders(requests) {
			result.headers = s.nameHeaders(requests)
		}
	} else if s.admission.Enter(s.Context, s.admitted...) != nil || !s.admission.Decision().Allowed() {
		s.admitted = nil
	}
	return result, true
}

// Release ends the call in flight.
func (s *Scope) Release() {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.admission != nil {
		if s.kept != nil {
			s.keepReservations()
		}
		s.admission.Release()
		admissionPool.Put(s.admission)
	}
	s.admission, s.admitted = nil, nil
}

// Refund cancels the admission of a call that will not be served.
func (s *Scope) Refund() {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.admitted != nil {
		s.admission.Refund(s.admitted...)
	}
	s.admitted = nil
}
