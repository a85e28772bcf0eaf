package limitry

import (
	"context"
	"net/netip"
	"strings"
	"sync"

	"limitry/internal/native"
)

// A Registry is the limits and guards of one rules file. It logs reloads, failed reloads and its
// breakers' state changes to the default [log/slog] logger.
type Registry struct {
	raw *native.Registry
	// shedders has the one *LoadShedder of each name.
	shedders sync.Map
}

// NewRegistry loads the text of a rules file. Its error wraps [ErrRule], and gives the line and the
// cause. With a [redis] section it tries to connect once, for at most 2 s, and fails if
// authentication is refused, but not if Redis is only down. With [WithClock], that section is
// validated, but every limit is local to the process.
func NewRegistry(rules []byte, options ...Option) (*Registry, error) {
	settings, err := applyOptions(options)
	if err != nil {
		return nil, err
	}
	return wrapRegistry(native.NewRegistry(rules, settings.Clock))
}

// NewEmptyRegistry returns a registry with no rules, for the limits that [Registry.Register] adds.
func NewEmptyRegistry() (*Registry, error) { return NewRegistry([]byte("[limit]")) }

// WatchRegistry loads the rules file at path, and applies each change to it within 2 s. If the file
// later becomes invalid, empty or missing, the last valid rules stay. A file that may be partly
// written is applied later: after 10 s if it is a truncation of the previous one, and on Linux
// after up to a minute while its writer has it open.
func WatchRegistry(path string) (*Registry, error) { return wrapRegistry(native.WatchRegistry(path)) }

func wrapRegistry(raw *native.Registry, err error) (*Registry, error) {
	if err != nil {
		return nil, err
	}
	return &Registry{raw: raw}, nil
}

func (r *Registry) nativeHandle() *native.Registry {
	if r == nil {
		return nil
	}
	return r.raw
}

// Reload replaces the rules, and is safe during calls. On an error nothing changes. Usage is kept,
// except under a rule that is new or changes its algorithm. It is an error to remove a limit whose
// [Limit] has not been garbage collected: set its mode to "off" instead.
func (r *Registry) Reload(rules []byte) error { return r.nativeHandle().Reload(rules) }

// Limit returns the limit called name. While the rules do not define it, its calls fail with
// [ErrUnknownLimit], and the log suggests the most similar name. If the registry is closed, or name
// is not UTF-8 or has a NUL byte, they fail with [ErrClosed].
func (r *Registry) Limit(name string) *Limit {
	raw, _ := r.nativeHandle().Limit(name, false)
	return newLimit(raw)
}

// RequireLimit is [Registry.Limit] for a limit that the rules must define now. If they do not, the
// error wraps [ErrUnknownLimit] and suggests the most similar name.
func (r *Registry) RequireLimit(name string) (*Limit, error) {
	raw, err := r.nativeHandle().Limit(name, true)
	if err != nil {
		return nil, err
	}
	return newLimit(raw), nil
}

// Register adds a limit from [NewLimit] to the registry's metrics and admin handler. The registry
// keeps the limit for its own lifetime, and reloads do not change it. The error wraps [ErrSettings]
// if the registry has another limit of that name.
func (r *Registry) Register(limit *Limit) error {
	return r.nativeHandle().Register(limit.nativeHandle())
}

// Guard returns the guard called name. While the rules do not define it, it has the default
// settings. Each reload replaces all its settings except Inline. If the registry is closed, or name
// is not UTF-8 or has a NUL byte, its calls fail with [ErrClosed].
func (r *Registry) Guard(name string) *Guard {
	raw, _ := r.nativeHandle().Guard(name)
	return &Guard{raw: raw}
}

// StoreHealth returns the state of the connection to Redis, and whether the rules name a Redis.
func (r *Registry) StoreHealth() (StoreHealth, bool) {
	health := StoreHealth(r.nativeHandle().StoreHealth())
	return health, health.Nodes > 0
}

// Flush is [Store.Flush] for the Redis that the rules name. It returns nil immediately if they name
// none.
func (r *Registry) Flush(ctx context.Context) error { return r.nativeHandle().Flush(ctx) }

// Close stops watching, flushes and disconnects as [Store.Close] does, and makes its limits' waits
// and later calls fail with [ErrClosed]. It may race with any call, and returns nil.
func (r *Registry) Close() error {
	r.nativeHandle().Close()
	return nil
}

// A Mode selects whether a named limit enforces its rules.
type Mode uint32

const (
	// ModeBlock refuses every request, even from exempt keys. A limit that the rules do not define
	// has this mode.
	ModeBlock Mode = native.ModeBlock
	// ModeEnforce lets the rules decide.
	ModeEnforce Mode = native.ModeEnforce
	// ModeShadow admits every request immediately, and counts those that the rules would refuse.
	ModeShadow Mode = native.ModeShadow
	// ModeOff admits every request, and consumes nothing.
	ModeOff Mode = native.ModeOff
)

// String returns the mode as it is written in a rules file.
func (m Mode) String() string {
	return map[Mode]string{ModeBlock: "block", ModeEnforce: "enforce", ModeShadow: "shadow", ModeOff: "off"}[m]
}

// A Limit is a named limit from [NewLimit] or from a [Registry], whose reloads it follows. Look it
// up once and keep it. A call to which no rule applied has [math.MaxUint64] remaining, and a
// blocked call has the verdict [Never]. IPv6 addresses are counted by prefix.
type Limit struct {
	limitCalls
	plans *planCache
}

// Mode returns the limit's current mode.
func (l *Limit) Mode() Mode { return Mode(l.nativeHandle().Mode()) }

// ClientHeader returns the rules file's current client_header, in canonical form, or "" if the file
// trusts no proxy.
func (l *Limit) ClientHeader() string {
	if l == nil || l.plans == nil {
		return ""
	}
	return l.plans.httpSettings.Get(l.plans.base).ClientHeader
}

// ClientAddress returns the address of the client behind a connection from peer, which is the zero
// Addr for a Unix socket. lines are the values of the request's [Limit.ClientHeader]. If peer is in
// the rules file's trusted_proxies, the result is the rightmost address in lines that is not a
// trusted proxy. The zero Addr means that there is no client address.
func (l *Limit) ClientAddress(peer netip.Addr, lines []string) netip.Addr {
	return l.nativeHandle().ClientAddress(peer, strings.Join(lines, ","))
}
