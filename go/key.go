package limitry

import (
	"encoding/binary"
	"net/netip"
	"unsafe"

	"limitry/internal/native"
)

// A Key identifies a caller. Creating one copies and allocates nothing. The three kinds never share
// a count: Integer(1), Text("1") and the address 0.0.0.1 are three keys. The zero Key is Text("").
type Key struct{ raw native.Key }

// invalidKeyKind marks a key that the library rejects.
const invalidKeyKind = ^uint32(0)

// Text returns the key of a string, of any length.
func Text(text string) Key {
	return Key{native.Key{Data: unsafe.StringData(text), First: uint64(len(text)), Kind: native.Bytes}}
}

// Bytes returns the same key as Text(string(data)). The bytes are read when the key is used.
func Bytes(data []byte) Key {
	return Key{native.Key{Data: unsafe.SliceData(data), First: uint64(len(data)), Kind: native.Bytes}}
}

// Integer returns the key of a number.
func Integer(number uint64) Key {
	return Key{native.Key{First: number, Kind: native.Integer}}
}

// Address returns the key of an IP address, without its zone. An IPv4 address and its IPv4-mapped
// IPv6 form are one key. The zero Addr is refused as [Invalid].
func Address(address netip.Addr) Key {
	if !address.IsValid() {
		return Key{native.Key{Kind: invalidKeyKind}}
	}
	raw := address.As16()
	first, second := binary.NativeEndian.Uint64(raw[:8]), binary.NativeEndian.Uint64(raw[8:])
	return Key{native.Key{First: first, Second: second, Kind: native.Address}}
}
