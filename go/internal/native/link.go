package native

// #cgo pkg-config: limitry
import "C"
