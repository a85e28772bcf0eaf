package native

// #cgo noescape bridge_limit_with_rules
// #cgo nocallback bridge_limit_with_rules
// #include "bridge.h"
//
// typedef struct {
//     limitry_limit *limit;
//     limitry_status status;
// } bridge_limit_result;
//
// static inline bridge_limit_result bridge_limit_with_rules(uintptr_t limit, const char *rules, size_t len,
//                                                           limitry_error *error) {
//     bridge_limit_result result;
//     result.status = limitry_limit_with_rules((const limitry_limit *)limit, rules, len, &result.limit, error);
//     return result;
// }
import "C"

import (
	"errors"
	"runtime"
	"unsafe"
)

// The formats of response headers.
const (
	HeadersXRateLimit = C.LIMITRY_HEADER_FORMAT_X_RATELIMIT
	HeadersIETF       = C.LIMITRY_HEADER_FORMAT_IETF
	HeadersNone       = C.LIMITRY_HEADER_FORMAT_NONE
)

// LimitSettings are the settings of a limit that is in no registry. The zero values are the
// defaults.
type LimitSettings struct {
	// Plans has the name and then the rules of each plan.
	Plans                  []string
	HostPath, HeaderSuffix string
	HeaderFormat           uint32
	Store                  *Store
	Fallback               *uint32
}

// NewLimit creates a named limit that is in no registry.
func NewLimit(name, rules string, limitSettings LimitSettings, options Options) (*Limiter, error) {
	store, fallback := limitSettings.Store, limitSettings.Fallback
	clock := options.Clock
	defer runtime.KeepAlive(store)
	defer runtime.KeepAlive(clock)
	owner := (*Owner)(store)
	var err error
	settings := C.limitry_limit_settings{store: store.raw(), clock: clock.raw(), has_fallback: fallback != nil, max_keys: C.uint64_t(options.MaxKeys)}
	if store == nil {
		owner, err = newOwner()
	} else if settings.store == nil {
		err = ErrClosed
	}
	if fallback != nil {
		settings.fallback = C.uint32_t(*fallback)
	}
	var raw *C.limitry_limit
	settings.header_format = C.uint64_t(limitSettings.HeaderFormat)
	texts := append([]string{name, rules, limitSettings.HostPath, limitSettings.HeaderSuffix}, limitSettings.Plans...)
	err = errors.Join(err, callWithStrings(ErrRule, texts, func(texts []*C.char, errorBuffer *C.limitry_error) C.limitry_status {
		name, rules, hostPath, headerSuffix, plans := texts[0], texts[1], texts[2], texts[3], texts[4:]
		var pinner runtime.Pinner
		defer pinner.Unpin()
		pinner.Pin(&plans[0])
		settings.plans = (*C.limitry_plan)(unsafe.Pointer(&plans[0]))
		settings.plan_count = C.size_t(len(limitSettings.Plans) / 2)
		if limitSettings.HostPath != "" {
			settings.host_path = hostPath
		}
		if limitSettings.HeaderSuffix != "" {
			settings.header_suffix = headerSuffix
		}
		return C.limitry_limit_new(name, rules, &settings, &raw, errorBuffer)
	}))
	if err != nil {
		C.limitry_limit_free(raw)
		return nil, err
	}
	l := &Limiter{kind: C.LIMITRY_KIND_LIMIT, owner: owner, closing: owner.closing}
	l.setPointer(unsafe.Pointer(raw), freeLimit)
	return l, nil
}

func freeLimit(raw unsafe.Pointer) { C.limitry_limit_free((*C.limitry_limit)(raw)) }

// limit returns the native handle of a named limit, or nil if l is closed.
func (l *Limiter) limit() *C.limitry_limit { return (*C.limitry_limit)(l.raw()) }

// WithRules makes the zero value custom a handle on a named limit under custom rules.
func (l *Limiter) WithRules(rules string, custom *Limiter) error {
	defer runtime.KeepAlive(l)
	var errorBuffer C.limitry_error
	result := C.bridge_limit_with_rules(l.address(), (*C.char)(unsafe.Pointer(unsafe.StringData(rules))), C.size_t(len(rules)), &errorBuffer)
	if err := convertStatus(result.status, &errorBuffer); err != nil {
		return err
	}
	custom.kind, custom.owner, custom.closing = l.kind, l.owner, l.closing
	custom.setPointer(unsafe.Pointer(result.limit), freeLimit)
	return nil
}

// IsSameLimit reports whether l and other are open handles on one named limit.
func (l *Limiter) IsSameLimit(other *Limiter) bool {
	defer runtime.KeepAlive(l)
	defer runtime.KeepAlive(other)
	return bool(C.limitry_limit_is_same(l.limit(), other.limit()))
}

// SetLimitRules replaces the rules of a named limit's plan, or if plan is nil, its default rules.
func (l *Limiter) SetLimitRules(plan *string, rules string) error {
	defer runtime.KeepAlive(l)
	texts := []string{rules}
	if plan != nil {
		texts = append(texts, *plan)
	}
	return callWithStrings(ErrRule, texts, func(texts []*C.char, errorBuffer *C.limitry_error) C.limitry_status {
		return C.limitry_limit_set_rules(l.limit(), texts[1], texts[0], errorBuffer)
	})
}

// SetMode sets the mode of a named limit.
func (l *Limiter) SetMode(mode uint32) error {
	defer runtime.KeepAlive(l)
	var errorBuffer C.limitry_error
	return convertStatus(C.limitry_limit_set_mode(l.limit(), C.uint32_t(mode), &errorBuffer), &errorBuffer)
}

// Plan returns the handle of a named limit's plan. isCacheable is true if the handle remains valid
// for name after any reload.
func (l *Limiter) Plan(name string) (plan *Limiter, isCacheable bool) {
	if l == nil {
		return nil, false
	}
	var raw *C.limitry_limit
	C.limitry_limit_plan((*C.limitry_limit)(l.pointer), (*C.char)(unsafe.Pointer(unsafe.StringData(name))), C.size_t(len(name)), &raw)
	isCacheable = bool(C.limitry_limit_is_plan_cacheable(raw))
	plan = &Limiter{kind: l.kind, owner: l.owner, closing: l.closing, parent: l}
	plan.pointer = unsafe.Pointer(raw)
	return plan, isCacheable
}
