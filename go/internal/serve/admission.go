package serve

import (
	"context"
	"slices"

	"limitry"
)

// An Admission is what the middleware around a handler has charged its call. It is safe for
// concurrent use, and stays valid after the handler has returned. The zero Admission has no
// charges.
type Admission struct{ innermost *Scope }

// A keptReservation is a charge to limit that has outlived its admission.
type keptReservation struct {
	limit       *limitry.Limit
	reservation *limitry.Reservation
}

// AdmissionFromContext returns the admission of the call that ctx belongs to.
func AdmissionFromContext(ctx context.Context) Admission {
	innermost, _ := ctx.Value(scopeKey{}).(*Scope)
	for scope := innermost; scope != nil; scope = scope.outer {
		scope.EnableLateSettlement()
	}
	return Admission{innermost}
}

// EnableLateSettlement makes Release keep the reservations, so that they can be settled later.
func (s *Scope) EnableLateSettlement() {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.kept == nil {
		s.kept = new([]keptReservation)
	}
}

// Settle ends the call's charge to limit, under whichever plan, rules and keys it was made, at
// actualCost, as [limitry.Reservation.Settle] does. A second call does nothing.
func (a Admission) Settle(limit *limitry.Limit, actualCost uint64) {
	for _, reservation := range a.takeReservations(limit) {
		reservation.Settle(actualCost)
	}
}

// SettleWithUsage runs Settle, and returns the key's usage afterwards, as
// [limitry.Reservation.SettleWithUsage] does. If the call was charged to several keys of limit,
// that is the outermost middleware's first.
func (a Admission) SettleWithUsage(
	ctx context.Context, limit *limitry.Limit, actualCost uint64,
) ([]limitry.RuleUsage, error) {
	reservations := a.takeReservations(limit)
	if len(reservations) == 0 {
		return nil, nil
	}
	for _, reservation := range reservations[1:] {
		reservation.Settle(actualCost)
	}
	return reservations[0].SettleWithUsage(ctx, actualCost)
}

// takeReservations removes and returns the open reservations on limit, outermost first.
func (a Admission) takeReservations(limit *limitry.Limit) (reservations []*limitry.Reservation) {
	for scope := a.innermost; scope != nil; scope = scope.outer {
		reservations = append(scope.takeReservations(limit), reservations...)
	}
	return reservations
}

func (s *Scope) takeReservations(limit *limitry.Limit) (reservations []*limitry.Reservation) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.admitted != nil {
		return takeFromAdmission(s.admission, limit)
	}
	*s.kept = slices.DeleteFunc(*s.kept, func(kept keptReservation) bool {
		isMatch := kept.limit.IsSameLimit(limit)
		if isMatch {
			reservations = append(reservations, kept.reservation)
		}
		return isMatch
	})
	return reservations
}

// keepReservations moves the open reservations from the admission to s.kept. The caller must hold
// s.mutex.
func (s *Scope) keepReservations() {
	for _, request := range s.admitted {
		for _, reservation := range takeFromAdmission(s.admission, request.Limit) {
			*s.kept = append(*s.kept, keptReservation{request.Limit, reservation})
		}
	}
}

func takeFromAdmission(admission *limitry.Admission, limit *limitry.Limit) (reservations []*limitry.Reservation) {
	for reservation := admission.TakeReservation(limit); reservation != nil; reservation = admission.TakeReservation(limit) {
		reservations = append(reservations, reservation)
	}
	return reservations
}
