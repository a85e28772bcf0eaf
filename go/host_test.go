package limitry_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"limitry"
)

func TestALimitInAHostFileIsSharedAndPersists(t *testing.T) {
	path := filepath.Join(t.TempDir(), "limits")
	api, err := limitry.NewLimit("api", "token-bucket 50000/3650days", limitry.LimitSettings{HostPath: path})
	if err != nil {
		t.Fatal(err)
	}
	registry, err := limitry.NewRegistry(fmt.Appendf(nil, "host.path = %q\nlimit.api.rules = 'token-bucket 50000/3650days'", path))
	if err != nil {
		t.Fatal(err)
	}
	defer registry.Close()
	admitted := 0
	for range 30_000 {
		for _, limit := range []*limitry.Limit{api, registry.Limit("api")} {
			if decision, _ := limit.Check(t.Context(), limitry.Text("alice")); decision.Allowed() {
				admitted++
			}
		}
	}
	if admitted != 50_000 {
		t.Errorf("%d calls were admitted, expected 50000", admitted)
	}
}

func TestAHostFileHasABoundedSizeAndAnUnrelatedFileIsRejected(t *testing.T) {
	path := filepath.Join(t.TempDir(), "limits")
	open := func() error {
		_, err := limitry.NewLimit("api", "token-bucket 1/s", limitry.LimitSettings{HostPath: path}, limitry.WithMaxKeys(1000))
		return err
	}
	if err := open(); err != nil {
		t.Fatal(err)
	}
	// The statistics have a directory, one limit's denied keys and counters, and padding.
	const maxRegionBytes, maxStatisticsBytes = 250_000, (64 + 47 + 32 + 64) << 10
	if file, err := os.Stat(path); err != nil || file.Size() > maxRegionBytes+maxStatisticsBytes {
		t.Error(file, err)
	}
	path += ".txt"
	if err := os.WriteFile(path, []byte(strings.Repeat("notes\n", 99)), 0o600); err != nil {
		t.Fatal(err)
	}
	if err := open(); err == nil || !strings.Contains(err.Error(), "not one of limitry's") {
		t.Error(err)
	}
}
