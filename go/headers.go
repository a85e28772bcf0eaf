package limitry

import (
	"strings"

	"limitry/internal/native"
)

// A HeaderFormat selects the response headers that report a limit. A refusal has Retry-After in
// every format.
type HeaderFormat uint32

const (
	// HeadersXRateLimit is X-RateLimit-Limit, X-RateLimit-Remaining and X-RateLimit-Reset, each
	// followed by any suffix of the limit. It is the default.
	HeadersXRateLimit HeaderFormat = native.HeadersXRateLimit
	// HeadersIETF is the RateLimit-Policy and RateLimit fields of the IETF's draft.
	HeadersIETF HeaderFormat = native.HeadersIETF
	// HeadersNone is no headers.
	HeadersNone HeaderFormat = native.HeadersNone
)

// A HeaderField is one line of a response's headers.
type HeaderField struct{ Name, Value string }

// FormatHeaders returns the response headers for a call on key that has returned headers. The
// limit's header format and suffix select the names. Retry-After is not among them.
func (l *Limit) FormatHeaders(key Key, headers Headers) (fields []HeaderField) {
	if !headers.HasLimit {
		return nil
	}
	text := l.nativeHandle().FormatHeaders(key.raw, headers.Limit, headers.Remaining, uint32(headers.Reset))
	for line := range strings.Lines(text) {
		name, value, _ := strings.Cut(strings.TrimSuffix(line, "\r\n"), ": ")
		fields = append(fields, HeaderField{name, value})
	}
	return fields
}

// HasPlainHeaders reports whether every limit of the rules file of l has the default header format
// and no suffix. If so, middleware needs no call to [Limit.FormatHeaders].
func (l *Limit) HasPlainHeaders() bool {
	return l == nil || l.plans == nil || l.plans.httpSettings.Get(l.plans.base).HasPlainHeaders
}
