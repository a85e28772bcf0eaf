// Operations repeats one public operation from Go. benches/src/runner.rs defines the arguments.
package main

import (
	"log"
	"log/slog"
	"net/netip"
	"os"
	"strings"

	"limitry"
	"limitry-peers/turns"
)

// The Rust and C programs define the same constants.
const (
	estimatedCost = 10
	actualCost    = 4
	batchSize     = 32
	host          = "api.example.com"
)

var proxyAddress = netip.AddrFrom4([4]byte{10, 0, 0, 1})

// An operation handles the request at index, and reports whether its result was the expected one.
type operation = func(index int) bool

// A fixture has the program's arguments, and each request's line of REQUESTS_FILE and key.
type fixture struct {
	rule, rulesText string
	lines           []string
	keys            []limitry.Key
}

// getBatch returns the keys for the batch operation at index.
func (f *fixture) getBatch(index int) []limitry.Key {
	return f.keys[index%(len(f.keys)/batchSize)*batchSize:][:batchSize]
}

func areAllAllowed(decisions []limitry.Decision) bool {
	for _, decision := range decisions {
		if !decision.Allowed() {
			return false
		}
	}
	return len(decisions) == batchSize
}

// selectVariant returns a function that alternates between a copy of text whose first rate of 1/min
// is doubled, and text.
func selectVariant[Text ~string | ~[]byte](text string) func(index int) Text {
	variants := [2]Text{Text(strings.Replace(text, "1/min", "2/min", 1)), Text(text)}
	return func(index int) Text { return variants[index%2] }
}

func main() {
	if len(os.Args) != 7 {
		log.Fatal("usage: operations OPERATION TARGET RULE RULES_TEXT KEY_KIND REQUESTS_FILE")
	}
	// Each reload logs a line at the info level.
	slog.SetLogLoggerLevel(slog.LevelWarn)
	name, target, keyKind := os.Args[1], os.Args[2], os.Args[5]
	requestsText := string(turns.Must(os.ReadFile(os.Args[6])))
	f := &fixture{rule: os.Args[3], rulesText: os.Args[4], lines: strings.Split(strings.TrimSuffix(requestsText, "\n"), "\n")}
	f.keys = make([]limitry.Key, len(f.lines))
	for index, line := range f.lines {
		if keyKind == "ipv6" {
			f.keys[index] = limitry.Address(netip.MustParseAddr(line))
		} else {
			f.keys[index] = limitry.Text(line)
		}
	}

	var operations map[string]operation
	switch target {
	case "Limiter":
		operations = f.listLimiterOperations()
	case "KeyedLimiter":
		operations = f.listKeyedOperations()
	case "Limit":
		operations = f.listNamedOperations()
	}
	operation := operations[strings.Replace(name, "allow", "check", 1)]
	if operation == nil {
		operation = listGuardOperations()[name]
	}
	if operation == nil || operations == nil {
		log.Fatalf("unknown OPERATION %q or TARGET %q", name, target)
	}
	for index := range f.keys {
		operations["check"](index)
	}
	turns.ServeWithoutWarmUp(operation, len(f.keys))
}
