package nginx

import (
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

func TestAnInvalidConfigurationNamesItsCause(t *testing.T) {
	t.Parallel()
	for _, invalid := range []struct {
		settings
		expectedMessage string
	}{
		{settings{locations: "limitry_limit apo;"}, `nginx.conf:24: `},
		{settings{locations: "limitry_limit apo;"}, `"api"`},
		{settings{locations: "limitry_limit api burst=5;"}, `invalid parameter "burst=5"`},
		{settings{locations: "limitry_limit api key=;"}, `invalid parameter "key="`},
		{settings{locations: "limitry_limit api key=a key=b;"}, `duplicate parameter "key=b"`},
		{settings{locations: "limitry_limit api key=$undefined;"}, `unknown "undefined" variable`},
		{settings{locations: "limitry_limit api cost=1.5;"}, `invalid cost "1.5"`},
		{settings{locations: "limitry_limit api skip=yes;"}, `invalid skip "yes"`},
		{settings{locations: "limitry_limit api; limitry_limit off;"}, `cannot be both "off" and a limit`},
		{settings{locations: "limitry_limit off; limitry_limit api;"}, `cannot be both "off" and a limit`},
		{settings{locations: strings.Repeat("limitry_limit api;", 65)}, "more than 64 times"},
		{settings{locations: "limitry_status 200;"}, "between 400 and 599"},
		{settings{locations: "location /a { limitry_metrics; limitry_admin; }"}, "already has a content handler"},
		{settings{httpDirectives: "#", locations: "limitry_limit api;"}, `needs a "limitry_rules" directive`},
		{settings{httpDirectives: "#", locations: adminLocation}, `"limitry_admin" in `},
		{settings{httpDirectives: "limitry_rules rules.toml; limitry_rules rules.toml;"}, "is duplicate"},
		{settings{httpDirectives: "limitry_rules rules.toml watch=no;"}, `invalid parameter "watch=no"`},
		{settings{httpDirectives: "limitry_rules absent.toml;"}, `absent.toml" cannot be read (2: `},
		{settings{httpDirectives: "limitry_rules @DIRECTORY@;"}, `cannot be read (21: `},
		{settings{rules: "[limit.api]\nrules = ['token-bucket 5/fortnight']"}, `rules.toml": line 2`},
		{settings{rules: "[redis]\nurl = '${LIMITRY_UNSET_VARIABLE}'"}, "LIMITRY_UNSET_VARIABLE"},
		{settings{rules: strings.Repeat("#", 9<<20)}, "8 MiB"},
	} {
		t.Run(invalid.expectedMessage, func(t *testing.T) {
			if invalid.rules == "" {
				invalid.rules = oneRequestRules
			}
			output, err := createServer(t, invalid.settings).runCommand("-t")
			if err == nil {
				t.Error("nginx -t succeeded, expected a failure")
			}
			assertContains(t, output, invalid.expectedMessage)
		})
	}
}

func TestTheModuleNeedsNoDirective(t *testing.T) {
	t.Parallel()
	startServer(t, settings{httpDirectives: "#"}).assertStatuses("/status", 200)
}

func TestCheckingAConfigurationOpensNoBackend(t *testing.T) {
	t.Parallel()
	redis, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	requireNoError(t, err)
	defer redis.Close()
	s := createServer(t, settings{
		rules:     oneRequestRules + "[redis]\nurl = 'redis://" + redis.Addr().String() + "'",
		locations: apiLocation,
	})
	output, err := s.runCommand("-t")
	requireNoError(t, err)
	assertContains(t, output, "test is successful")
	// No server is running, so this fails after it has parsed the configuration.
	output, _ = s.runCommand("-s", "reload")
	assertContains(t, output, "nginx.pid")

	if _, err := os.Stat(filepath.Join(s.directory, "limits")); !os.IsNotExist(err) {
		t.Errorf("stat of the host file returned %v, expected no such file", err)
	}
	requireNoError(t, redis.SetDeadline(time.Now().Add(50*time.Millisecond)))
	if _, err := redis.Accept(); !os.IsTimeout(err) {
		t.Errorf("accept on Redis's port returned %v, expected a timeout", err)
	}
}

func TestCheckingNewRulesLeavesTheHostFileUnchanged(t *testing.T) {
	t.Parallel()
	s := startServer(t, settings{rules: oneRequestRules, locations: apiLocation})
	s.assertStatuses("/api", 200)
	s.stop(syscall.SIGQUIT)
	before := s.readFile("limits")
	s.writeFile("rules.toml", hostSection+"[limit.api]\nrules = ['token-bucket 5/s', 'in-flight 2']")
	_, err := s.runCommand("-t")
	requireNoError(t, err)
	if len(before) == 0 || before != s.readFile("limits") {
		t.Errorf("the host file of %d bytes has changed", len(before))
	}
}

func TestAnUnusableHostFileStopsTheStart(t *testing.T) {
	t.Parallel()
	s := createServer(t, settings{rules: "[host]\npath = '@DIRECTORY@/absent/limits'\n[limit.api]\nrules = []", locations: apiLocation})
	output, err := s.runCommand()
	if err == nil {
		s.runCommand("-s", "stop")
		t.Error("nginx started, expected a failure")
	}
	assertContains(t, output, "rules.toml", "cannot open host.path")
}
