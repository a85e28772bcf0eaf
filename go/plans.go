package limitry

import (
	"strings"
	"sync"
	"sync/atomic"

	"limitry/internal/native"
)

// LimitSettings are those of a limit that is in no registry. The zero values are the defaults.
type LimitSettings struct {
	// Plans has each plan's rules.
	Plans map[string]Rule
	// HostPath is a file in which this machine's processes share the limit. The file is created if
	// it is missing.
	HostPath string
	// Store is the Redis in which several machines share the limit. With neither HostPath nor
	// Store, the limit is local to this process.
	Store *Store
	// Fallback overrides the store's fallback policy, unless it is nil.
	Fallback *Fallback
	// HeaderFormat selects the response headers that the middleware writes for the limit.
	HeaderFormat HeaderFormat
	// HeaderSuffix ends the names of those headers, so that they appear beside another limit's. For
	// [HeadersIETF] it is the policy's name.
	HeaderSuffix string
}

// NewLimit returns a limit that is in no registry. rule applies to calls with no plan, which "[]" leaves unlimited. name
// identifies the limit in Redis, a host file and the log.
func NewLimit(name string, rule Rule, settings LimitSettings, options ...Option) (*Limit, error) {
	nativeOptions, err := applyOptions(options)
	if err != nil {
		return nil, err
	}
	if settings.Store != nil && settings.Store.nativeHandle() == nil {
		return nil, ErrClosed
	}
	nativeSettings := native.LimitSettings{
		HostPath:     settings.HostPath,
		HeaderSuffix: settings.HeaderSuffix,
		HeaderFormat: uint32(settings.HeaderFormat),
		Store:        settings.Store.nativeHandle(),
		Fallback:     (*uint32)(settings.Fallback),
	}
	for name, rule := range settings.Plans {
		nativeSettings.Plans = append(nativeSettings.Plans, name, string(rule))
	}
	raw, err := native.NewLimit(name, string(rule), nativeSettings, nativeOptions)
	if err != nil {
		return nil, err
	}
	return newLimit(raw), nil
}

// SetRules replaces the default rules of a limit from [NewLimit], and is safe during calls. Usage
// is kept as in a [Registry.Reload]. A limit from a registry changes only with its rules file, so
// the call fails for it. It also fails on the result of Plan or WithRules.
func (l *Limit) SetRules(rule Rule) error { return l.nativeHandle().SetLimitRules(nil, string(rule)) }

// SetPlan adds or replaces the plan called name, as [Limit.SetRules] does the default rules.
func (l *Limit) SetPlan(name string, rule Rule) error {
	return l.nativeHandle().SetLimitRules(&name, string(rule))
}

// SetMode sets the mode of a limit from [NewLimit]. It fails for a limit from a registry.
func (l *Limit) SetMode(mode Mode) error { return l.nativeHandle().SetMode(uint32(mode)) }

// WithRules returns the same limit under rule, as under a [Limit.Plan] that no file names. Use it
// for limits that come from a database. Keep the result with the customer's record, or call
// WithRules for each request: the garbage collector frees it.
//
// Rules that differ only in their count, burst or queue share a key's usage, so a change of numbers
// keeps it. The limit's mode, lists, overrides, lock-out and fallback apply, and its metrics count
// these calls under the default plan. The error wraps [ErrRule] if rule is invalid, or if a host
// file has no space for another rule.
func (l *Limit) WithRules(rule Rule) (*Limit, error) {
	// Both structs are in one allocation, which is one cache line.
	custom := new(struct {
		limit Limit
		raw   native.Limiter
	})
	if err := l.nativeHandle().WithRules(string(rule), &custom.raw); err != nil {
		return nil, err
	}
	custom.limit = Limit{limitCalls{&custom.raw}, l.plans}
	return &custom.limit, nil
}

// IsSameLimit reports whether other is the same limit as l, under any plan or rules.
func (l *Limit) IsSameLimit(other *Limit) bool {
	return l.nativeHandle().IsSameLimit(other.nativeHandle())
}

// A planCache holds the handles of one limit's plans, and the state that they share.
type planCache struct {
	base         *native.Limiter
	httpSettings native.HTTPSettingsCache
	// byName maps a plan's name to its *Limit. Names may come from requests, so beyond a bound the
	// library gives all unknown names one handle, which is not cached.
	byName sync.Map
	// firstPlans has the first entries of byName, with no gaps. Comparing a few names is faster
	// than hashing one.
	firstPlans [8]atomic.Pointer[namedPlan]
}

type namedPlan struct {
	name  string
	limit *Limit
}

func newLimit(raw *native.Limiter) *Limit { return &Limit{limitCalls{raw}, &planCache{base: raw}} }

// Plan returns the same limit, under the rules of the plan called name. Rules that differ only in
// their count, burst or queue share a key's usage across plans. Plan is fast enough to call for
// each request.
//
// An undefined plan has the limit's own rules, and is logged and counted. The empty name selects no
// plan.
func (l *Limit) Plan(name string) *Limit {
	if l == nil || l.plans == nil {
		return l
	}
	for index := range l.plans.firstPlans {
		plan := l.plans.firstPlans[index].Load()
		if plan == nil {
			break
		}
		if plan.name == name {
			return plan.limit
		}
	}
	return l.plans.findPlan(name)
}

// findPlan returns the handle for name from byName or from the library.
func (p *planCache) findPlan(name string) *Limit {
	if cached, isCached := p.byName.Load(name); isCached {
		return cached.(*Limit)
	}
	raw, isCacheable := p.base.Plan(name)
	limit := &Limit{limitCalls{raw}, p}
	if !isCacheable {
		return limit
	}
	plan := &namedPlan{strings.Clone(name), limit}
	if cached, isCached := p.byName.LoadOrStore(plan.name, limit); isCached {
		return cached.(*Limit)
	}
	for index := range p.firstPlans {
		if p.firstPlans[index].CompareAndSwap(nil, plan) {
			break
		}
	}
	return limit
}
