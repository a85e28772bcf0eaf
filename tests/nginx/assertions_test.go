package nginx

import (
	"strings"
	"testing"
	"time"
)

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func assertEqual[T comparable](t *testing.T, name string, actual, expected T) {
	t.Helper()
	if actual != expected {
		t.Errorf("%s is %#v, expected %#v", name, actual, expected)
	}
}

func assertContains(t *testing.T, text string, expectedParts ...string) {
	t.Helper()
	for _, part := range expectedParts {
		if !strings.Contains(text, part) {
			t.Errorf("%q does not contain %q", text, part)
		}
	}
}

// assertHeaders compares all lines of each header in expected, joined by "|". An empty value
// expects no header.
func assertHeaders(t *testing.T, result response, expected map[string]string) {
	t.Helper()
	for name, value := range expected {
		assertEqual(t, name, strings.Join(result.header.Values(name), "|"), value)
	}
}

// waitUntil polls isMet until it returns true, and fails after timeout.
func waitUntil(t *testing.T, condition string, isMet func() bool) {
	t.Helper()
	for deadline := time.Now().Add(timeout); !isMet(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out after %v, waiting until %s", timeout, condition)
		}
	}
}
