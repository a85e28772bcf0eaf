package limitry

// A SharedLimiter applies its rules to each key separately, all or nothing, together with every
// process that uses the same name on the same [Store]. An unavailable Redis is not an error: the
// store's [Fallback] decides within the store's deadline, and [Decision.Source] reports that.
type SharedLimiter struct{ limitCalls }

// NewSharedLimiter returns a limiter with from 1 to 16 rules. It makes no call to Redis.
func NewSharedLimiter(store *Store, name string, rules ...Rule) (*SharedLimiter, error) {
	raw, err := store.nativeHandle().NewShared(name, formatRules(rules))
	if err != nil {
		return nil, err
	}
	return &SharedLimiter{limitCalls{raw}}, nil
}

// SetRules replaces this node's rules, and is safe during calls. Each of rules keeps the usage of
// the old rule with the same algorithm, or starts with none if there is no such rule.
func (l *SharedLimiter) SetRules(rules ...Rule) error { return l.raw.SetRules(formatRules(rules)) }

func formatRules(rules []Rule) []string {
	all := make([]string, len(rules))
	for i, rule := range rules {
		all[i] = string(rule)
	}
	return all
}
