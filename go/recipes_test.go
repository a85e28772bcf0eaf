package limitry_test

import (
	"bytes"
	"context"
	"io"
	"slices"
	"testing"
	"time"

	"limitry"
)

// A throttledWriter limits the bandwidth of one connection.
type throttledWriter struct {
	io.Writer
	ctx     context.Context
	limiter *limitry.Limiter
}

func (w throttledWriter) Write(data []byte) (written int, err error) {
	for chunk := range slices.Chunk(data, 16<<10) {
		if err := w.limiter.WaitN(w.ctx, uint64(len(chunk))); err != nil {
			return written, err
		}
		n, err := w.Writer.Write(chunk)
		if written += n; err != nil {
			return written, err
		}
	}
	return written, nil
}

func TestAConnectionStaysWithinItsBandwidth(t *testing.T) {
	limiter, err := limitry.NewLimiter("token-bucket 1MiB/s burst 64KiB")
	if err != nil {
		t.Fatal(err)
	}
	var connection bytes.Buffer
	start := time.Now()
	written, err := throttledWriter{&connection, t.Context(), limiter}.Write(make([]byte, 192<<10))
	if elapsed := time.Since(start); err != nil || written != connection.Len() || written != 192<<10 || elapsed < 120*time.Millisecond {
		t.Error(written, elapsed, err)
	}
}
