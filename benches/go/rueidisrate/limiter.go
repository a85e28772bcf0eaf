// Package rueidisrate is a hand-optimized Redis baseline: redis_rate's script over rueidis, which
// pipelines concurrent calls.
package rueidisrate

import (
	"context"
	"strconv"
	"strings"

	"github.com/go-redis/redis_rate/v10"
	"github.com/redis/go-redis/v9"
	"github.com/redis/rueidis"

	"limitry-peers/turns"
)

// A scriptRecorder is a go-redis client that keeps the source of the last script that it ran.
type scriptRecorder struct {
	*redis.Client
	source string
}

// EvalSha sends a digest that no script has, so that the caller falls back to Eval.
func (r *scriptRecorder) EvalSha(ctx context.Context, _ string, keys []string, arguments ...any) *redis.Cmd {
	return r.Client.EvalSha(ctx, strings.Repeat("0", 40), keys, arguments...)
}

func (r *scriptRecorder) Eval(
	ctx context.Context, source string, keys []string, arguments ...any,
) *redis.Cmd {
	r.source = source
	return r.Client.Eval(ctx, source, keys, arguments...)
}

// recordScript returns the script of redis_rate's Allow, which that package does not export.
func recordScript(ctx context.Context, url string) string {
	recorder := &scriptRecorder{Client: redis.NewClient(turns.Must(redis.ParseURL(url)))}
	defer recorder.Close()
	turns.Must(redis_rate.NewLimiter(recorder).Allow(ctx, "record-script", redis_rate.PerSecond(1)))
	return recorder.source
}

// New returns a function that reports whether the Redis at url admits key under limit. It panics on
// an error.
func New(ctx context.Context, url string, limit redis_rate.Limit) func(key string) bool {
	script, options := rueidis.NewLuaScript(recordScript(ctx, url)), rueidis.MustParseURL(url)
	// A script's result cannot be cached, so Redis need not track this client's keys.
	options.DisableCache = true
	client := turns.Must(rueidis.NewClient(options))
	const cost = "1"
	arguments := []string{strconv.Itoa(limit.Burst), strconv.Itoa(limit.Rate), strconv.Itoa(int(limit.Period.Seconds())), cost}
	return func(key string) bool {
		// The key has redis_rate's prefix.
		reply := turns.Must(script.Exec(ctx, client, []string{"rate:" + key}, arguments).ToArray())
		return turns.Must(reply[0].AsInt64()) > 0
	}
}
