package rate

import (
	"sync"
	"time"
)

// Sometimes runs an action on some calls only: the first, and any that one of its fields selects.
// It suits logging. Set the fields before the first call.
type Sometimes struct {
	First    int           // Selects this many calls from the start.
	Every    int           // Selects each call whose index, from 0, is a multiple of this.
	Interval time.Duration // Selects a call when this long has passed since the action last ended.

	mutex     sync.Mutex
	callCount int
	lastRun   time.Time
}

// Do runs f if this call is selected. Calls hold a mutex, so f must not call Do.
func (s *Sometimes) Do(f func()) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	isTimed := s.Interval > 0
	isSelected := s.callCount < max(s.First, 1) ||
		s.Every > 0 && s.callCount%s.Every == 0 ||
		isTimed && time.Since(s.lastRun) >= s.Interval
	if isSelected {
		f()
		if isTimed {
			s.lastRun = time.Now()
		}
	}
	s.callCount++
}
