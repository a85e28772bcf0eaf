package native

// #include "query.h"
import "C"

import (
	"runtime"
	"unsafe"
)

// The modes.
const (
	ModeBlock   = C.LIMITRY_MODE_BLOCK
	ModeEnforce = C.LIMITRY_MODE_ENFORCE
	ModeShadow  = C.LIMITRY_MODE_SHADOW
	ModeOff     = C.LIMITRY_MODE_OFF
)

// A Registry is the limits and guards of one rules file.
type Registry Owner

func toCBuffer(bytes []byte) (*C.char, C.size_t) {
	return (*C.char)(unsafe.Pointer(unsafe.SliceData(bytes))), C.size_t(len(bytes))
}

// NewRegistry loads the text of a rules file. clock may be nil.
func NewRegistry(rules []byte, clock *Clock) (*Registry, error) {
	defer runtime.KeepAlive(clock)
	return newRegistry(nil, func(_ []*C.char, raw **C.limitry_registry, errorBuffer *C.limitry_error) C.limitry_status {
		data, size := toCBuffer(rules)
		return C.limitry_registry_new(data, size, clock.raw(), raw, errorBuffer)
	})
}

// WatchRegistry loads the rules file at path, and reloads it when it changes.
func WatchRegistry(path string) (*Registry, error) {
	return newRegistry([]string{path}, func(texts []*C.char, raw **C.limitry_registry, errorBuffer *C.limitry_error) C.limitry_status {
		return C.limitry_registry_watch(texts[0], raw, errorBuffer)
	})
}

// newRegistry returns the registry that create constructs from texts, as C strings.
func newRegistry(
	texts []string, create func([]*C.char, **C.limitry_registry, *C.limitry_error) C.limitry_status,
) (*Registry, error) {
	owner, err := newOwner()
	if err != nil {
		return nil, err
	}
	var raw *C.limitry_registry
	err = callWithStrings(ErrRule, texts, func(texts []*C.char, errorBuffer *C.limitry_error) C.limitry_status {
		return create(texts, &raw, errorBuffer)
	})
	if err != nil {
		return nil, err
	}
	owner.setPointer(unsafe.Pointer(raw), func(raw unsafe.Pointer) { C.limitry_registry_free((*C.limitry_registry)(raw)) })
	return (*Registry)(owner), nil
}

func (r *Registry) raw() *C.limitry_registry { return (*C.limitry_registry)((*Owner)(r).raw()) }

// Close stops watching the rules file, and disconnects from Redis.
func (r *Registry) Close() {
	defer runtime.KeepAlive(r)
	if (*Owner)(r).close() {
		C.limitry_registry_close((*C.limitry_registry)(r.pointer))
	}
}

// Reload replaces the rules.
func (r *Registry) Reload(rules []byte) error {
	defer runtime.KeepAlive(r)
	var errorBuffer C.limitry_error
	data, size := toCBuffer(rules)
	return convertStatus(C.limitry_registry_reload(r.raw(), data, size, &errorBuffer), &errorBuffer)
}

// Limit returns the limit called name. Unless isRequired is true, the rules need not define it yet.
func (r *Registry) Limit(name string, isRequired bool) (*Limiter, error) {
	defer runtime.KeepAlive(r)
	var raw *C.limitry_limit
	err := callWithStrings(ErrRule, []string{name}, func(texts []*C.char, errorBuffer *C.limitry_error) C.limitry_status {
		if isRequired {
			return C.limitry_registry_limit(r.raw(), texts[0], &raw, errorBuffer)
		}
		return C.limitry_registry_limit_lazy(r.raw(), texts[0], &raw, errorBuffer)
	})
	if err != nil {
		return nil, err
	}
	limiter := &Limiter{kind: C.LIMITRY_KIND_LIMIT, owner: (*Owner)(r), closing: r.closing}
	limiter.setPointer(unsafe.Pointer(raw), freeLimit)
	return limiter, nil
}

// Register adds limit, which is in no registry, to the metrics and the admin handler.
func (r *Registry) Register(limit *Limiter) error {
	defer runtime.KeepAlive(r)
	defer runtime.KeepAlive(limit)
	var errorBuffer C.limitry_error
	return convertStatus(C.limitry_registry_register(r.raw(), limit.limit(), &errorBuffer), &errorBuffer)
}

// Guard returns the guard called name.
func (r *Registry) Guard(name string) (*GuardHandle, error) {
	defer runtime.KeepAlive(r)
	var raw *C.limitry_guard
	err := callWithStrings(ErrRule, []string{name}, func(texts []*C.char, errorBuffer *C.limitry_error) C.limitry_status {
		return C.limitry_registry_guard(r.raw(), texts[0], &raw, errorBuffer)
	})
	if err != nil {
		return nil, err
	}
	return new(GuardHandle).setGuardPointer(raw), nil
}

// StoreHealth returns the health of the registry's store, or the zero Health if the rules name no
// Redis.
func (r *Registry) StoreHealth() Health {
	defer runtime.KeepAlive(r)
	var raw C.limitry_store_health
	C.limitry_registry_get_store_health(r.raw(), &raw)
	return convertHealth(&raw)
}

// Mode returns the mode of a named limit, or ModeBlock if l is closed.
func (l *Limiter) Mode() uint32 {
	defer runtime.KeepAlive(l)
	var mode C.limitry_mode
	C.limitry_limit_get_mode(l.limit(), &mode)
	return uint32(mode)
}
