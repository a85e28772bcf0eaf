// Package leaf calls a C function without cgo's stack switch, which takes longer than a rate-limit
// check. The package is separate because a package that uses cgo cannot contain Go assembly.
package leaf

import (
	"runtime/debug"
	"slices"
)

// MaxStackBytes is the stack space that a leaf function may use, including its return address.
const MaxStackBytes = 2560

// IsEnabled reports whether [Call] has been tested with this Go version, platform and build mode.
func IsEnabled() bool {
	build, ok := debug.ReadBuildInfo()
	return isSupported && ok && slices.ContainsFunc(build.Settings, func(setting debug.BuildSetting) bool {
		return setting.Key == "-buildmode" && (setting.Value == "exe" || setting.Value == "pie")
	})
}
