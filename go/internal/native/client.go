package native

// #cgo noescape bridge_client_address
// #cgo nocallback bridge_client_address
// #include "query.h"
import "C"

import (
	"net/netip"
	"net/textproto"
	"runtime"
	"sync/atomic"
	"unsafe"
)

// An HTTPSettingsCache holds the HTTP settings of a named limit's rules file, so that a request
// needs no cgo call to read them.
type HTTPSettingsCache struct {
	cached atomic.Pointer[HTTPSettings]
}

// HTTPSettings are the settings that middleware reads for each request.
type HTTPSettings struct {
	// ClientHeader is a header's name in canonical form, or "" if no proxy is trusted.
	ClientHeader string
	// HasPlainHeaders is true if every limit has the three X-RateLimit headers with no suffix.
	HasPlainHeaders bool
	// version points into the library's memory. The settings are current while *version equals
	// cachedVersion.
	version       *uint32
	cachedVersion uint32
}

var closedLimitSettings = HTTPSettings{HasPlainHeaders: true}

// Get returns the current settings of l, which must be the same in every call.
func (c *HTTPSettingsCache) Get(l *Limiter) *HTTPSettings {
	cached := c.cached.Load()
	if cached == nil || atomic.LoadUint32(cached.version) != cached.cachedVersion {
		var raw C.limitry_client_header
		if C.limitry_limit_get_client_header(l.limit(), &raw) != C.LIMITRY_STATUS_OK {
			return &closedLimitSettings
		}
		name := textproto.CanonicalMIMEHeaderKey(C.GoString(&raw.name[0]))
		cached = &HTTPSettings{name, bool(raw.has_plain_headers), (*uint32)(raw.version), uint32(raw.as_of)}
		c.cached.Store(cached)
	}
	runtime.KeepAlive(l)
	return cached
}

// ClientAddress returns the client's address under a named limit's trusted proxies, given the
// connection's peer and the forwarding header. The zero Addr means no address.
func (l *Limiter) ClientAddress(peer netip.Addr, forwardedFor string) netip.Addr {
	bytes, size := peer.As16(), 16
	if !peer.IsValid() {
		size = 0
	}
	client := C.bridge_client_address(C.uintptr_t(uintptr(l.raw())), (*C.uint8_t)(&bytes[0]), C.size_t(size),
		(*C.uint8_t)(unsafe.StringData(forwardedFor)), C.size_t(len(forwardedFor)))
	runtime.KeepAlive(l)
	address, _ := netip.AddrFromSlice(unsafe.Slice((*byte)(&client.bytes[0]), client.len))
	return address
}
