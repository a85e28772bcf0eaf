// Replay runs a trace through a keyed limiter on a manual clock: replay [--each] RULE TRACE
//
// docs/command.md describes the trace and the output.
package main

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"limitry"
)

const (
	maxLineBytes = 65536
	maxSeconds   = 9_000_000_000
	topKeyCount  = 5
)

type request struct {
	time time.Time
	key  string
	cost uint64
}

// parseTime parses text as decimal Unix seconds, truncated to nanoseconds.
func parseTime(text string) (time.Time, error) {
	integerPart, fraction, _ := strings.Cut(text, ".")
	seconds, err := strconv.ParseUint(integerPart, 10, 64)
	if err != nil || seconds > maxSeconds || strings.Trim(fraction, "0123456789") != "" {
		return time.Time{}, errors.New("the time is not in Unix seconds, such as 1700000000.25")
	}
	nanos, err := strconv.ParseInt((fraction + "000000000")[:9], 10, 64)
	return time.Unix(int64(seconds), nanos), err
}

// parseLine returns the request in line, or nil for a blank line or a comment.
func parseLine(line string) (*request, error) {
	if len(line) > maxLineBytes {
		return nil, errors.New("the line is longer than 65536 bytes")
	}
	if strings.Contains(strings.TrimRight(line, " \t\r"), "\r") {
		return nil, errors.New("a carriage return is in mid-line: save the file with LF or CRLF line ends")
	}
	fields := strings.FieldsFunc(strings.TrimPrefix(line, "\ufeff"), func(c rune) bool {
		return c == ' ' || c == '\t' || c == '\r'
	})
	if len(fields) == 0 || fields[0][0] == '#' {
		return nil, nil
	}
	if len(fields) < 2 || len(fields) > 3 {
		return nil, errors.New("expected UNIX_SECONDS KEY [COST]")
	}
	timestamp, err := parseTime(fields[0])
	if err != nil {
		return nil, err
	}
	cost, err := strconv.ParseUint(append(fields, "1")[2], 10, 64)
	if err != nil {
		return nil, errors.New("the cost is not a whole number")
	}
	return &request{timestamp, fields[1], cost}, nil
}

type totals struct {
	requests uint64
	verdicts map[limitry.Verdict]uint64
	refusals map[string]uint64
}

func (t *totals) addDecision(key string, decision limitry.Decision) {
	t.requests++
	t.verdicts[decision.Verdict()]++
	if !decision.Allowed() {
		t.refusals[key]++
	}
}

func (t *totals) printSummary(out io.Writer) {
	allowed, delayed := t.verdicts[limitry.Allow], t.verdicts[limitry.Delay]
	fmt.Fprintf(out, "%d requests: %d allowed, %d delayed, %d refused\n",
		t.requests, allowed, delayed, t.requests-allowed-delayed)
	keys := slices.SortedFunc(maps.Keys(t.refusals), func(a, b string) int {
		return cmp.Or(cmp.Compare(t.refusals[b], t.refusals[a]), cmp.Compare(a, b))
	})
	for _, key := range keys[:min(len(keys), topKeyCount)] {
		fmt.Fprintf(out, "%8d refused  %s\n", t.refusals[key], key)
	}
}

func replayTrace(out io.Writer, printsEachDecision bool, rule limitry.Rule, path string) error {
	clock := limitry.NewManualClock()
	limiter, err := limitry.NewKeyedLimiter(rule, limitry.WithClock(clock))
	if err != nil {
		return err
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	sum := totals{verdicts: map[limitry.Verdict]uint64{}, refusals: map[string]uint64{}}
	trace := bufio.NewReaderSize(file, maxLineBytes+1)
	for lineNumber, atEnd := 1, false; !atEnd; lineNumber++ {
		line, err := trace.ReadSlice('\n')
		atEnd = err == io.EOF
		if err != nil && !atEnd && err != bufio.ErrBufferFull {
			return err
		}
		next, err := parseLine(strings.TrimSuffix(string(line), "\n"))
		if err != nil {
			return fmt.Errorf("%s:%d: %w", path, lineNumber, err)
		}
		if next == nil {
			continue
		}
		clock.Set(next.time)
		decision := limiter.CheckN(limitry.Text(next.key), next.cost)
		if printsEachDecision {
			fmt.Fprintln(out, decision.Verdict(), decision.Remaining(), int64(decision.Delay()+decision.RetryAfter()))
		} else {
			sum.addDecision(next.key, decision)
		}
	}
	if !printsEachDecision {
		sum.printSummary(out)
	}
	return nil
}

func main() {
	arguments := os.Args[1:]
	printsEachDecision := len(arguments) > 0 && arguments[0] == "--each"
	if printsEachDecision {
		arguments = arguments[1:]
	}
	if len(arguments) != 2 {
		fmt.Fprintln(os.Stderr, "usage: replay [--each] RULE TRACE")
		os.Exit(2)
	}
	out := bufio.NewWriter(os.Stdout)
	if err := errors.Join(replayTrace(out, printsEachDecision, limitry.Rule(arguments[0]), arguments[1]), out.Flush()); err != nil {
		fmt.Fprintln(os.Stderr, "replay:", err)
		os.Exit(1)
	}
}
