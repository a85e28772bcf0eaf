package httplimit

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"limitry"
	"limitry/internal/serve"
)

const limitHeaderPrefix = "X-Ratelimit-"

// limitHeaderNames are in net/http's canonical form, so that they can index a Header.
var limitHeaderNames = [3]string{limitHeaderPrefix + "Limit", limitHeaderPrefix + "Remaining", limitHeaderPrefix + "Reset"}

// A responseWriter merges a limit's headers again just before they are sent, when those from other
// writers are visible.
type responseWriter struct {
	http.ResponseWriter
	values limitry.Headers
	scope  *serve.Scope
	// namedHeaders are those that were written before the handler ran.
	namedHeaders *serve.NamedHeaders
	body         trackedBody
	isCommitted  bool
	// wasRefused is true if an inner middleware had refused the request at the commit. A request
	// whose headers were sent before that counts as served.
	wasRefused bool
	// The headers' values are stored inline, so that a request takes one allocation. The handler
	// can overwrite lines, but not texts.
	texts, lines [3]string
	digits       [32]byte
}

// commit leaves one set of rate-limit headers. If the handler, an upstream or an inner limit has
// written its own, the set with the lowest remaining count stays. An inner limit's refusal keeps
// its own set.
func (w *responseWriter) commit() {
	if w.isCommitted {
		return
	}
	w.isCommitted = true
	header := w.ResponseWriter.Header()
	_, w.wasRefused = header[refusedHeaderName]
	if w.namedHeaders != nil {
		removeNamedHeaders(header, *w.namedHeaders)
		if !w.wasRefused {
			writeNamedHeaders(header, w.scope.GetNamedHeaders())
		}
	}
	if !w.values.HasLimit || !w.wasRefused && w.hasOnlyOwnHeaders(header) {
		return
	}
	for index, name := range limitHeaderNames {
		header[name] = slices.DeleteFunc(slices.Clone(header[name]), func(line string) bool { return w.isOwnLine(index, line) })
		if len(header[name]) == 0 {
			delete(header, name)
		}
	}
	if !w.wasRefused {
		w.mergeHeaders(header)
	}
}

// isOwnLine reports whether line is the value that w wrote for the header at index. It compares
// addresses, because an upstream may send an equal number.
func (w *responseWriter) isOwnLine(index int, line string) bool {
	return line != "" && unsafe.StringData(line) == unsafe.StringData(w.texts[index])
}

// hasOnlyOwnHeaders reports whether header has each line that mergeHeaders wrote, and no other with
// the prefix.
func (w *responseWriter) hasOnlyOwnHeaders(header http.Header) bool {
	var ownTexts [3]string
	for name, lines := range header {
		if index := slices.Index(limitHeaderNames[:], name); index >= 0 && len(lines) == 1 && w.isOwnLine(index, lines[0]) {
			ownTexts[index] = lines[0]
		} else if isLimitHeader(name) {
			return false
		}
	}
	return ownTexts[0] != "" && ownTexts == w.texts
}

func isLimitHeader(name string) bool {
	return len(name) > len(limitHeaderPrefix) && strings.EqualFold(name[:len(limitHeaderPrefix)], limitHeaderPrefix)
}

func hasLimitHeaders(header http.Header) bool {
	for name := range header {
		if isLimitHeader(name) {
			return true
		}
	}
	return false
}

// mergeHeaders writes the limit's headers to header, unless header has a set whose remaining count
// is equal or lower.
func (w *responseWriter) mergeHeaders(header http.Header) {
	if !w.values.HasLimit || hasLimitHeaders(header) && keepTighter(header, w.values.Remaining) {
		return
	}
	buffer := w.digits[:0]
	for index, number := range [3]uint64{w.values.Limit, w.values.Remaining, w.values.Reset} {
		if number == 0 && index == 2 {
			break
		}
		if w.texts[index] == "" {
			digits := strconv.AppendUint(buffer, number, 10)
			w.texts[index], buffer = unsafe.String(&digits[0], len(digits)), digits[len(digits):]
		}
		w.lines[index] = w.texts[index]
		header[limitHeaderNames[index]] = w.lines[index : index+1 : index+1]
	}
}

// keepTighter keeps only the set of rate-limit headers with the lowest remaining count, and returns
// true. If that count is above maxRemaining, it removes every set and returns false.
func keepTighter(header http.Header, maxRemaining uint64) bool {
	var existingLines [3][]string
	for name, lines := range header {
		for i := range limitHeaderNames {
			if strings.EqualFold(name, limitHeaderNames[i]) {
				existingLines[i] = append(existingLines[i], lines...)
				delete(header, name)
			}
		}
	}
	keptIndex := -1
	for index, line := range existingLines[1] {
		if remaining, err := strconv.ParseUint(strings.TrimSpace(line), 10, 64); err == nil && remaining <= maxRemaining {
			keptIndex, maxRemaining = index, remaining
		}
	}
	for i, lines := range existingLines {
		if keptIndex >= 0 && keptIndex < len(lines) {
			header[limitHeaderNames[i]] = lines[keptIndex : keptIndex+1]
		}
	}
	return keptIndex >= 0
}

func (w *responseWriter) WriteHeader(status int) {
	if status >= http.StatusOK || status == http.StatusSwitchingProtocols {
		w.commit()
	}
	if w.body.isRejected(status) {
		reportOversizedBody(w.ResponseWriter)
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w *responseWriter) Write(data []byte) (int, error) {
	w.commit()
	return w.ResponseWriter.Write(data)
}

// The remaining methods implement the optional interfaces of a ResponseWriter.

func (w *responseWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *responseWriter) WriteString(text string) (int, error) {
	w.commit()
	return io.WriteString(w.ResponseWriter, text)
}

func (w *responseWriter) ReadFrom(source io.Reader) (int64, error) {
	w.commit()
	return io.Copy(w.ResponseWriter, source)
}

func (w *responseWriter) Flush() { _ = w.FlushError() }

func (w *responseWriter) FlushError() error {
	w.commit()
	return http.NewResponseController(w.ResponseWriter).Flush()
}

func (w *responseWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	w.commit()
	return http.NewResponseController(w.ResponseWriter).Hijack()
}

func (w *responseWriter) CloseNotify() <-chan bool {
	if inner, ok := w.ResponseWriter.(interface{ CloseNotify() <-chan bool }); ok {
		return inner.CloseNotify()
	}
	return nil
}
