package httplimit

import (
	"net/http"
	"slices"
	"strings"
	"unsafe"

	"limitry/internal/serve"
)

// writeNamedHeaders sets fields, which may be nil, in header. They replace an upstream's X-RateLimit headers of the same
// names, and are added to its IETF fields, which are lists.
func writeNamedHeaders(header http.Header, fields *serve.NamedHeaders) {
	if fields == nil {
		return
	}
	for _, field := range *fields {
		if strings.HasPrefix(field.Name, "X-") {
			header.Set(field.Name, field.Value)
		} else {
			header.Add(field.Name, field.Value)
		}
	}
}

// removeNamedHeaders deletes the lines that writeNamedHeaders has set. It compares addresses, because an upstream or an
// inner limit may have an equal value.
func removeNamedHeaders(header http.Header, fields serve.NamedHeaders) {
	for _, field := range fields {
		name := http.CanonicalHeaderKey(field.Name)
		header[name] = slices.DeleteFunc(slices.Clone(header[name]), func(line string) bool {
			return unsafe.StringData(line) == unsafe.StringData(field.Value)
		})
		if len(header[name]) == 0 {
			delete(header, name)
		}
	}
}
