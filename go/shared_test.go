package limitry_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"runtime/pprof"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"limitry"
)

func newStore(t *testing.T, deadline time.Duration) *limitry.Store {
	t.Helper()
	url := os.Getenv("REDIS_URL")
	if url == "" {
		t.Fatal("these tests run under scripts/with-redis.sh")
	}
	store, err := limitry.NewStore(url, limitry.StoreSettings{Prefix: fmt.Sprint(time.Now().UnixNano()), Deadline: deadline})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { store.Close() })
	return store
}

func newSharedLimiter(t *testing.T, store *limitry.Store, rules ...limitry.Rule) *limitry.SharedLimiter {
	t.Helper()
	limiter, err := limitry.NewSharedLimiter(store, "limit", rules...)
	if err != nil {
		t.Fatal(err)
	}
	return limiter
}

// suspendRedis stops the test's Redis process, and returns a function that resumes it.
func suspendRedis(t *testing.T) func() {
	pid, _ := strconv.Atoi(os.Getenv("REDIS_PID"))
	if pid == 0 || syscall.Kill(pid, syscall.SIGSTOP) != nil {
		t.Fatalf("cannot suspend Redis: REDIS_PID is %d", pid)
	}
	resumeRedis := func() { syscall.Kill(pid, syscall.SIGCONT) }
	t.Cleanup(resumeRedis)
	return resumeRedis
}

func TestSharedOperations(t *testing.T) {
	ctx, store := t.Context(), newStore(t, 10*time.Second)
	users, err := limitry.NewSharedLimiter(store, "adlist", "sliding-window 2/5s", "fixed-window 1000/day")
	if err != nil {
		t.Fatal(err)
	}
	expectDecision := func(verdict limitry.Verdict, remaining uint64) func(limitry.Decision, error) {
		return func(d limitry.Decision, err error) {
			t.Helper()
			if err != nil || d.Verdict() != verdict || d.Remaining() != remaining || d.Source() != limitry.SourceRedis {
				t.Errorf("%v %d from %v, %v; expected %v %d", d.Verdict(), d.Remaining(), d.Source(), err, verdict, remaining)
			}
		}
	}
	alice := limitry.Text("alice")
	decision, err := users.Check(ctx, limitry.Text("alice"))
	expectDecision(limitry.Allow, 1)(decision, err)
	expectDecision(limitry.Deny, 1)(users.CheckN(ctx, alice, 2))
	expectDecision(limitry.Allow, 1)(users.Peek(ctx, alice))
	expectDecision(limitry.Never, 1)(users.PeekN(ctx, alice, 3))
	expectDecision(limitry.Allow, 2)(users.Refund(ctx, alice, 1))
	expectDecision(limitry.Allow, 1)(users.Check(ctx, limitry.Address(netip.MustParseAddr("192.0.2.1"))))
	expectDecision(limitry.Allow, 0)(users.Check(ctx, limitry.Address(netip.MustParseAddr("::ffff:192.0.2.1"))))
	expectDecision(limitry.Allow, 0)(users.CheckN(ctx, limitry.Integer(1), 2))
	if err := users.SetRules("fixed-window 3/day", "sliding-window 9/5s"); err != nil {
		t.Fatal(err)
	}
	expectDecision(limitry.Allow, 1)(users.Peek(ctx, limitry.Integer(1)))
	expectDecision(limitry.Allow, 3)(users.Reset(ctx, limitry.Integer(1)))
}

func TestSharedErrors(t *testing.T) {
	store := newStore(t, 10*time.Second)
	limiter := newSharedLimiter(t, store, "token-bucket 1/h")
	_, badURL := limitry.NewStore("redis://:s3cret@", limitry.StoreSettings{})
	_, badPassword := limitry.NewStore(strings.Replace(os.Getenv("REDIS_URL"), "//", "//:s3cret@", 1), limitry.StoreSettings{})
	_, badSetting := limitry.NewStore(os.Getenv("REDIS_URL"), limitry.StoreSettings{Nodes: -1})
	_, noRules := limitry.NewSharedLimiter(store, "limit")
	_, noStore := limitry.NewSharedLimiter(nil, "limit", "token-bucket 1/s")
	_, badKey := limiter.Check(t.Context(), limitry.Address(netip.Addr{}))
	_, zeroValueErr := new(limitry.SharedLimiter).Check(t.Context(), limitry.Text(""))
	neverErr := limiter.WaitN(t.Context(), limitry.Text(""), 2)
	limiter.Check(t.Context(), limitry.Text(""))
	timeoutCtx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	deadlineErr := limiter.Wait(timeoutCtx, limitry.Text(""))
	time.AfterFunc(50*time.Millisecond, func() { store.Close() })
	closedWait := limiter.Wait(t.Context(), limitry.Text(""))
	_, closedErr := limiter.Check(t.Context(), limitry.Text(""))
	for i, pair := range [][2]error{
		{badURL, limitry.ErrStore}, {badPassword, limitry.ErrStore}, {badSetting, limitry.ErrStore},
		{noRules, limitry.ErrRule}, {noStore, limitry.ErrClosed}, {badKey, limitry.ErrKey}, {zeroValueErr, limitry.ErrClosed},
		{neverErr, limitry.ErrNever}, {deadlineErr, limitry.ErrDeadline}, {closedWait, limitry.ErrClosed}, {closedErr, limitry.ErrClosed},
	} {
		if !errors.Is(pair[0], pair[1]) || strings.Contains(pair[0].Error(), "s3cret") {
			t.Errorf("%d: %v, expected %v", i, pair[0], pair[1])
		}
	}
}

func TestGoroutinesThatWaitForRedisHoldNoThreadAndAreExact(t *testing.T) {
	limiter := newSharedLimiter(t, newStore(t, 30*time.Second), "token-bucket 300/day")
	threads := pprof.Lookup("threadcreate").Count()
	resumeRedis := suspendRedis(t)
	var admitted atomic.Int32
	var group sync.WaitGroup
	for range 1000 {
		group.Go(func() {
			if d, err := limiter.Check(t.Context(), limitry.Text("key")); err != nil || d.Source() != limitry.SourceRedis {
				t.Error(d, err)
			} else if d.Allowed() {
				admitted.Add(1)
			}
		})
	}
	time.Sleep(300 * time.Millisecond)
	start := time.Now()
	resumeRedis()
	group.Wait()
	if newThreadCount := pprof.Lookup("threadcreate").Count() - threads; newThreadCount > 30 || admitted.Load() != 300 || time.Since(start) > 10*time.Second {
		t.Errorf("%d more threads, %d admitted, after %v", newThreadCount, admitted.Load(), time.Since(start))
	}
}

func TestSharedCallsObeyTheirContexts(t *testing.T) {
	limiter := newSharedLimiter(t, newStore(t, 30*time.Second), "token-bucket 1/h")
	limiter.Check(t.Context(), limitry.Text("key"))
	ctx, cancel := context.WithCancel(t.Context())
	time.AfterFunc(100*time.Millisecond, cancel)
	if err := limiter.Wait(ctx, limitry.Text("key")); !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	}
	if d, _ := limiter.Peek(t.Context(), limitry.Text("key")); d.RetryAfter() > time.Hour {
		t.Errorf("RetryAfter is %v, expected at most 1h after the refund", d.RetryAfter())
	}

	suspendRedis(t)
	// The first call is the only caller, so it may block its thread. The second may not.
	for range 2 {
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		start := time.Now()
		if d, err := limiter.Check(ctx, limitry.Text("other")); !errors.Is(err, context.DeadlineExceeded) || d.Allowed() || time.Since(start) > 5*time.Second {
			t.Error(d, err, time.Since(start))
		}
		cancel()
	}
}

type lineChannel chan string

func (l lineChannel) Write(line []byte) (int, error) {
	select {
	case l <- string(line):
	default:
	}
	return len(line), nil
}

// captureLog redirects the default logger, and returns a function that waits for a line with the
// first and last of words.
func captureLog(t *testing.T) func(words ...string) {
	log, old := make(lineChannel, 100), slog.Default()
	slog.SetDefault(slog.New(slog.NewTextHandler(log, nil)))
	t.Cleanup(func() { slog.SetDefault(old) })
	return func(words ...string) {
		t.Helper()
		for timeout := time.After(10 * time.Second); ; {
			select {
			case line := <-log:
				if strings.Contains(line, words[0]) && strings.Contains(line, words[len(words)-1]) {
					return
				}
			case <-timeout:
				t.Fatalf("never logged: %v", words)
			}
		}
	}
}

func TestALostRedisFallsBackAndIsLogged(t *testing.T) {
	waitForLogLine := captureLog(t)
	store := newStore(t, 200*time.Millisecond)
	limiter := newSharedLimiter(t, store, "token-bucket 5/day")
	resumeRedis := suspendRedis(t)
	for i := range 9 {
		if d, err := limiter.Check(t.Context(), limitry.Text("key")); err != nil || d.Source() != limitry.SourceFallback || d.Allowed() != (i < 5) {
			t.Fatal(i, d, err)
		}
	}
	waitForLogLine("level=WARN", "no reply before the timeout")
	if health := store.Health(); health.Problem == "" || health.FallbackDecisions != 9 || health.Nodes != 1 {
		t.Error(health)
	}
	resumeRedis()
	waitForLogLine("level=INFO", "is back")
	if d, _ := limiter.Check(t.Context(), limitry.Text("key")); d.Source() != limitry.SourceRedis || d.Allowed() {
		t.Error(d)
	}
}
