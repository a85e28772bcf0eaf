package native

// #include "bridge.h"
import "C"

import (
	"errors"
	"fmt"
	"runtime"
	"time"
	"unsafe"
)

// The fallback policies for when Redis is unavailable.
const (
	FallbackLocal  = C.LIMITRY_FALLBACK_LOCAL
	FallbackAllow  = C.LIMITRY_FALLBACK_ALLOW
	FallbackRefuse = C.LIMITRY_FALLBACK_REFUSE
)

// An Owner is a store or a registry: a handle that has native threads, and whose limits close with
// it.
type Owner struct {
	handle
	closing chan struct{}
}

func newOwner() (*Owner, error) {
	return &Owner{closing: make(chan struct{})}, errors.Join(startLogging(), waiters.start())
}

func (o *Owner) raw() unsafe.Pointer {
	if o == nil {
		return nil
	}
	return o.pointerIfOpen()
}

// close marks o as closed, and reports whether it was open.
func (o *Owner) close() bool {
	if o == nil || o.closed.Swap(true) {
		return false
	}
	close(o.closing)
	return true
}

// A Store is a Redis deployment.
type Store Owner

// NewStore connects to the Redis at url. A zero value selects a setting's default.
func NewStore(url, prefix string, deadline time.Duration, fallback uint32, nodes int) (*Store, error) {
	if deadline < 0 {
		return nil, fmt.Errorf("%w: Deadline is %v, expected 0 or more", ErrStore, deadline)
	}
	if nodes < 0 {
		return nil, fmt.Errorf("%w: Nodes is %d, expected 0 or more", ErrStore, nodes)
	}
	owner, err := newOwner()
	if err != nil {
		return nil, err
	}
	var raw *C.limitry_store
	err = callWithStrings(ErrStore, []string{url, prefix}, func(texts []*C.char, errorBuffer *C.limitry_error) C.limitry_status {
		settings := C.limitry_store_settings{
			deadline_ns: toNanos(deadline), fallback: C.uint32_t(fallback), nodes: C.uint32_t(min(nodes, 1<<30)),
		}
		if prefix != "" {
			settings.prefix = texts[1]
		}
		return C.limitry_store_new(texts[0], &settings, &raw, errorBuffer)
	})
	if err != nil {
		return nil, err
	}
	owner.setPointer(unsafe.Pointer(raw), func(raw unsafe.Pointer) { C.limitry_store_free((*C.limitry_store)(raw)) })
	return (*Store)(owner), nil
}

func (s *Store) raw() *C.limitry_store { return (*C.limitry_store)((*Owner)(s).raw()) }

// Close flushes and disconnects.
func (s *Store) Close() {
	defer runtime.KeepAlive(s)
	if (*Owner)(s).close() {
		C.limitry_store_close((*C.limitry_store)(s.pointer))
	}
}

// Health has the same fields as limitry.StoreHealth, so that each converts to the other.
type Health struct {
	Problem           string
	Nodes             int
	FallbackDecisions uint64
	UnsyncedChanges   uint64
	DroppedChanges    uint64
}

func convertHealth(raw *C.limitry_store_health) Health {
	return Health{
		Problem:           C.GoString(&raw.problem.message[0]),
		Nodes:             int(raw.nodes),
		FallbackDecisions: uint64(raw.fallback_decisions),
		UnsyncedChanges:   uint64(raw.unsynced_changes),
		DroppedChanges:    uint64(raw.dropped_changes),
	}
}

// Health returns the state of the connection to Redis.
func (s *Store) Health() Health {
	defer runtime.KeepAlive(s)
	var raw C.limitry_store_health
	if C.limitry_store_get_health(s.raw(), &raw) != C.LIMITRY_STATUS_OK {
		return Health{Problem: "the store is closed"}
	}
	return convertHealth(&raw)
}

// NewShared creates a limiter whose state is in the store, under name.
func (s *Store) NewShared(name string, rules []string) (*Limiter, error) {
	defer runtime.KeepAlive(s)
	var raw *C.limitry_shared
	err := callWithStrings(ErrRule, append([]string{name}, rules...), func(texts []*C.char, errorBuffer *C.limitry_error) C.limitry_status {
		return C.limitry_shared_new(s.raw(), texts[0], &texts[1], C.size_t(len(rules)), &raw, errorBuffer)
	})
	if err != nil {
		return nil, err
	}
	limiter := &Limiter{kind: C.LIMITRY_KIND_SHARED, owner: (*Owner)(s), closing: s.closing}
	limiter.setPointer(unsafe.Pointer(raw), func(raw unsafe.Pointer) { C.limitry_shared_free((*C.limitry_shared)(raw)) })
	return limiter, nil
}

// SetRules replaces the rules of a shared limiter.
func (l *Limiter) SetRules(rules []string) error {
	defer runtime.KeepAlive(l)
	return callWithStrings(ErrRule, rules, func(texts []*C.char, errorBuffer *C.limitry_error) C.limitry_status {
		return C.limitry_shared_set_rules((*C.limitry_shared)(l.raw()), &texts[0], C.size_t(len(rules)), errorBuffer)
	})
}
