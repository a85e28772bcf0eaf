package serve

import (
	"slices"

	"limitry"
)

// NamedHeaders are the headers of limits that have a suffix, or another format than the default.
type NamedHeaders []limitry.HeaderField

const plainLimitHeaderName = "X-RateLimit-Limit"

func havePlainHeaders(requests []limitry.Request) bool {
	for index := range requests {
		if !requests[index].Limit.HasPlainHeaders() {
			return false
		}
	}
	return true
}

// nameHeaders runs splitHeaders on the limits that the admission of requests reports: all of them,
// or the one that refused.
func (s *Scope) nameHeaders(requests []limitry.Request) limitry.Headers {
	values := []limitry.Headers{s.admission.Headers()}
	if decision := s.admission.Decision(); !decision.Allowed() {
		requests = requests[decision.RefusedBy():][:1]
	} else if len(requests) > 1 {
		requests = slices.DeleteFunc(slices.Clone(requests), func(request limitry.Request) bool { return request.Limit == nil })
		values = s.admission.HeadersByLimit()
	}
	return s.splitHeaders(requests, values)
}

// splitHeaders returns the tightest of values whose request has the plain header names, and sets
// s.namedHeaders to the headers of the other requests. values is indexed like requests.
func (s *Scope) splitHeaders(requests []limitry.Request, values []limitry.Headers) (plain limitry.Headers) {
	// Of one limit's keys, only the first with the lowest remaining count is reported.
	isSuperseded := func(index int) bool {
		for other, headers := range values {
			isTighter := headers.Remaining < values[index].Remaining || headers.Remaining == values[index].Remaining && other < index
			if headers.HasLimit && isTighter && requests[other].Limit.IsSameLimit(requests[index].Limit) {
				return true
			}
		}
		return false
	}
	var named NamedHeaders
	for index, headers := range values {
		if isSuperseded(index) {
			continue
		}
		fields := requests[index].Limit.FormatHeaders(requests[index].Key, headers)
		if len(fields) > 0 && fields[0].Name == plainLimitHeaderName {
			plain = chooseTighter(plain, headers)
		} else {
			named = append(named, fields...)
			plain.RetryAfter = headers.RetryAfter
		}
	}
	s.namedHeaders.Store(&named)
	return plain
}

// GetNamedHeaders returns the headers of the limits that have a suffix, or another format than the
// default. The result is nil if there is no such limit.
func (s *Scope) GetNamedHeaders() *NamedHeaders { return s.namedHeaders.Load() }
