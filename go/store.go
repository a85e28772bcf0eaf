package limitry

import (
	"context"
	"time"

	"limitry/internal/native"
)

// A Fallback is the policy for admitting requests while Redis does not respond.
type Fallback uint32

const (
	// FallbackLocal makes each node admit its share of the rate, and of the last balance that it
	// saw for the key.
	FallbackLocal Fallback = native.FallbackLocal
	// FallbackAllow admits every request.
	FallbackAllow Fallback = native.FallbackAllow
	// FallbackRefuse refuses every request.
	FallbackRefuse Fallback = native.FallbackRefuse
)

// StoreSettings are a store's settings. The zero values are the defaults.
type StoreSettings struct {
	// Prefix begins every stored key: "limitry" by default.
	Prefix string
	// Deadline is how long a call waits for Redis: 50 ms by default, from 1 ms to a minute.
	Deadline time.Duration
	// Fallback is the policy while Redis does not respond.
	Fallback Fallback
	// Nodes is the minimum node count that the fallback divides a limit by. The fallback uses the
	// count from Redis if that is higher. With 0, a node that has never been counted takes a tenth.
	Nodes int
}

// StoreHealth is the state of a store's connection to Redis at one moment.
type StoreHealth struct {
	// Problem describes why the fallback decides some or all calls, or did recently. It is empty
	// while Redis decides every call.
	Problem string
	// Nodes is the node count that the fallback would divide a limit by.
	Nodes int
	// FallbackDecisions counts the calls that the fallback has decided.
	FallbackDecisions uint64
	// UnsyncedChanges counts the changes that Redis has yet to confirm: settlements, releases, and
	// what the fallback has done.
	UnsyncedChanges uint64
	// DroppedChanges counts the changes that were dropped because too many were waiting for Redis.
	DroppedChanges uint64
}

// A Store is a Redis or Valkey deployment, for any number of [SharedLimiter] values. It counts as
// one node. It logs the loss and recovery of Redis to the default [log/slog] logger.
type Store struct{ raw *native.Store }

// NewStore tries to connect to the Redis at url once, for at most 2 s. It fails with [ErrStore] if
// url or a setting is invalid, or authentication is refused. If Redis is only down, the store
// starts on its fallback and keeps retrying.
//
//	redis://user:password@host:6379/0                           one server
//	redis://one:6379,two:6379                                   Cluster
//	redis://:password@one:26379,two:26379?sentinel=name         Sentinel
//	rediss://host:6380?ca=ca.pem&cert=client.pem&key=client.key TLS
func NewStore(url string, settings StoreSettings) (*Store, error) {
	raw, err := native.NewStore(url, settings.Prefix, settings.Deadline, uint32(settings.Fallback), settings.Nodes)
	if err != nil {
		return nil, err
	}
	return &Store{raw}, nil
}

func (s *Store) nativeHandle() *native.Store {
	if s == nil {
		return nil
	}
	return s.raw
}

// Health returns the state of the connection to Redis, and the node count.
func (s *Store) Health() StoreHealth { return StoreHealth(s.nativeHandle().Health()) }

// Flush waits until Redis has every settlement, release and other change that this process has made
// so far, including the fallback's admissions. Its error is that of ctx or [ErrClosed], and the
// changes then stay queued.
func (s *Store) Flush(ctx context.Context) error { return s.nativeHandle().Flush(ctx) }

// Close flushes and disconnects, and makes its limiters' waits and later calls fail with
// [ErrClosed]. Call it before the program exits, or the last settlements may be lost. If Redis is
// down, the flush ends within a second. It may race with any call, and returns nil.
func (s *Store) Close() error {
	s.nativeHandle().Close()
	return nil
}
