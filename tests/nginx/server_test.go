// Package nginx tests the nginx module in a real nginx. tests/nginx.sh runs it.
package nginx

import (
	"cmp"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

const (
	workerUser = "www-data"
	// timeout bounds every wait. Only a failing test reaches it.
	timeout = 20 * time.Second

	hostSection = "[host]\npath = '@DIRECTORY@/limits'\nmax_keys = 10_000\n"
	// The deadline exceeds timeout, so no request reaches the fallback, and a request completes
	// only if Redis's reply wakes the worker.
	redisSection = "[redis]\nurl = '@REDIS_URL@'\nprefix = '@REDIS_PREFIX@'\ndeadline = '50s'\n"
)

// sharedBackends has the section of each backend that workers share.
var sharedBackends = map[string]string{"host": hostSection, "redis": redisSection}

func TestMain(m *testing.M) {
	for _, name := range []string{"NGINX_BINARY", "NGINX_MODULE", "REDIS_URL", "REDIS_PID"} {
		if os.Getenv(name) == "" {
			fmt.Fprintf(os.Stderr, "%s is not set; run tests/nginx.sh\n", name)
			os.Exit(1)
		}
	}
	if os.Geteuid() != 0 {
		fmt.Fprintf(os.Stderr, "the user ID is %d, expected 0; run tests/nginx.sh\n", os.Geteuid())
		os.Exit(1)
	}
	os.Exit(m.Run())
}

// settings describes a server. Its text may have the placeholders of server.expandPlaceholders.
type settings struct {
	// rules is the text of the rules file.
	rules string
	// locations is inserted into the server block.
	locations string
	// httpDirectives is inserted into the http block. It is "limitry_rules rules.toml;" by default.
	httpDirectives string
	// mainDirectives is inserted at the top level.
	mainDirectives string
	// listenOptions is appended to the listen directive.
	listenOptions string
	// workerCount is 1 by default.
	workerCount int
	// isDaemon makes nginx fork after it has loaded its configuration.
	isDaemon bool
	// expectedAlerts matches the messages above the level "error" that the test causes.
	expectedAlerts string
}

type server struct {
	settings
	t         *testing.T
	directory string
	address   string
	upstream  *upstream
	// masterPID is 0 unless nginx is running.
	masterPID int
}

// temporaryPaths keeps nginx from creating directories in /var/lib/nginx.
const temporaryPaths = `
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    scgi_temp_path temp;
    uwsgi_temp_path temp;
`

// The location /status reports the worker that serves it, and has no limit.
const configTemplate = `
load_module %s;
user %s;
worker_processes %d;
pid nginx.pid;
error_log error.log notice;
%s
events {}
http {` + temporaryPaths + `    log_format decisions '$request_uri $status $limitry_outcome $limitry_denied_by $limitry_reason';
    access_log access.log decisions;
    add_header X-Worker $pid always;
    add_header X-Wait-Time $limitry_wait_time always;
    %s
    server {
        listen @ADDRESS@ reuseport %s;
        root @DIRECTORY@;
        location = /status { return 200; }
        %s
    }
}
`

var serverCount atomic.Int32

// allocateAddress returns a free port on a loopback address that no other server of this process
// has, so that no connection takes the port before nginx binds it.
func allocateAddress(t *testing.T) string {
	count := serverCount.Add(1)
	listener, err := net.Listen("tcp", fmt.Sprintf("127.1.%d.%d:0", count/250, count%250+1))
	requireNoError(t, err)
	defer listener.Close()
	return listener.Addr().String()
}

// createServer writes the files of a server, and does not start it.
func createServer(t *testing.T, settings settings) *server {
	// The workers could not enter t.TempDir.
	directory, err := os.MkdirTemp("", "limitry-nginx-")
	requireNoError(t, err)
	requireNoError(t, os.Chmod(directory, 0o755))
	settings.workerCount = max(settings.workerCount, 1)
	s := &server{settings: settings, t: t, directory: directory, address: allocateAddress(t), upstream: startUpstream(t)}
	t.Cleanup(func() {
		defer os.RemoveAll(directory)
		s.stop(syscall.SIGTERM)
		s.assertNoAlerts()
		if t.Failed() {
			lines := strings.SplitAfter(s.readFile("error.log"), "\n")
			t.Logf("the end of error.log:\n%s", strings.Join(lines[max(len(lines)-30, 0):], ""))
		}
	})
	s.writeFile("rules.toml", s.rules)
	s.writeConfig()
	return s
}

func startServer(t *testing.T, settings settings) *server {
	s := createServer(t, settings)
	s.start()
	return s
}

func (s *server) expandPlaceholders(text string) string {
	return strings.NewReplacer(
		"@DIRECTORY@", s.directory,
		"@ADDRESS@", s.address,
		"@UPSTREAM@", s.upstream.url,
		"@REDIS_URL@", os.Getenv("REDIS_URL"),
		"@REDIS_PREFIX@", filepath.Base(s.directory),
	).Replace(text)
}

// writeFile atomically replaces the file called name in the server's directory.
func (s *server) writeFile(name, text string) {
	path := filepath.Join(s.directory, name)
	requireNoError(s.t, os.WriteFile(path+".new", []byte(s.expandPlaceholders(text)), 0o600))
	requireNoError(s.t, os.Chmod(path+".new", 0o644))
	requireNoError(s.t, os.Rename(path+".new", path))
}

// readFile returns the file called name in the server's directory, or "" if it does not exist.
func (s *server) readFile(name string) string {
	text, _ := os.ReadFile(filepath.Join(s.directory, name))
	return string(text)
}

func (s *server) writeConfig() {
	s.writeFile("nginx.conf", fmt.Sprintf(configTemplate, os.Getenv("NGINX_MODULE"), workerUser, s.workerCount,
		s.mainDirectives, cmp.Or(s.httpDirectives, "limitry_rules rules.toml;"), s.listenOptions, s.locations))
}

func (s *server) createCommand(arguments ...string) *exec.Cmd {
	return exec.Command(os.Getenv("NGINX_BINARY"), append([]string{"-p", s.directory, "-c", "nginx.conf"}, arguments...)...)
}

// runCommand runs nginx with arguments until it exits, and returns its output.
func (s *server) runCommand(arguments ...string) (string, error) {
	output, err := s.createCommand(arguments...).CombinedOutput()
	return string(output), err
}

func (s *server) start() {
	s.t.Helper()
	if s.isDaemon {
		if output, err := s.runCommand(); err != nil {
			s.t.Fatalf("nginx failed to start: %v: %s", err, output)
		}
		pid, err := strconv.Atoi(strings.TrimSpace(s.readFile("nginx.pid")))
		requireNoError(s.t, err)
		s.masterPID = pid
	} else {
		command := s.createCommand("-g", "daemon off;")
		command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
		requireNoError(s.t, command.Start())
		s.masterPID = command.Process.Pid
		go command.Wait()
	}
	s.waitForWorkers(nil)
}

// stop sends signal to the master if nginx is running, and waits until it has exited.
func (s *server) stop(signal syscall.Signal) {
	if pid := s.masterPID; pid != 0 {
		s.masterPID = 0
		if isRunning(pid) {
			requireNoError(s.t, syscall.Kill(pid, signal))
		}
		waitUntil(s.t, "the master has exited", func() bool { return !isRunning(pid) })
	}
}

// beginReload starts new workers, and returns the old ones, which may still have requests.
func (s *server) beginReload() []int {
	s.t.Helper()
	oldWorkers := s.listWorkers()
	if output, err := s.runCommand("-s", "reload"); err != nil {
		s.t.Fatalf("nginx -s reload failed: %v: %s", err, output)
	}
	s.waitForWorkers(oldWorkers)
	return oldWorkers
}

func (s *server) reload() {
	s.t.Helper()
	oldWorkers := s.beginReload()
	waitUntil(s.t, "the old workers have exited", func() bool { return !slices.ContainsFunc(oldWorkers, isRunning) })
}

// killWorkers sends SIGKILL to every worker, and waits for their replacements.
func (s *server) killWorkers() {
	s.t.Helper()
	oldWorkers := s.listWorkers()
	for _, pid := range oldWorkers {
		requireNoError(s.t, syscall.Kill(pid, syscall.SIGKILL))
	}
	s.waitForWorkers(oldWorkers)
}

// listWorkers returns the workers that have been initialized and are not shutting down.
func (s *server) listWorkers() []int {
	var workers []int
	for field := range strings.FieldsSeq(readProcessFile(s.masterPID, fmt.Sprintf("task/%d/children", s.masterPID))) {
		pid, _ := strconv.Atoi(field)
		if strings.TrimRight(readProcessFile(pid, "cmdline"), "\x00 ") == "nginx: worker process" {
			workers = append(workers, pid)
		}
	}
	return workers
}

// waitForWorkers waits until every worker is ready, and none is among oldWorkers.
func (s *server) waitForWorkers(oldWorkers []int) {
	s.t.Helper()
	waitUntil(s.t, "the workers are ready", func() bool {
		if !isRunning(s.masterPID) {
			s.t.Fatal("the master has exited")
		}
		workers := s.listWorkers()
		return len(workers) == s.workerCount &&
			!slices.ContainsFunc(workers, func(pid int) bool { return slices.Contains(oldWorkers, pid) })
	})
}

// waitForLog waits until the log file called name contains text.
func (s *server) waitForLog(name, text string) {
	s.t.Helper()
	waitUntil(s.t, fmt.Sprintf("%s contains %q", name, text), func() bool { return strings.Contains(s.readFile(name), text) })
}

// assertNoAlerts fails if nginx has reported a crash, a leaked connection or the like.
func (s *server) assertNoAlerts() {
	for _, line := range regexp.MustCompile(`.*\[(crit|alert|emerg)\].*`).FindAllString(s.readFile("error.log"), -1) {
		if s.expectedAlerts == "" || !regexp.MustCompile(s.expectedAlerts).MatchString(line) {
			s.t.Errorf("unexpected message in error.log: %s", line)
		}
	}
}

// readProcessFile returns the file called name in /proc/pid, or "" if the process does not exist.
func readProcessFile(pid int, name string) string {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, name))
	return string(text)
}

func isRunning(pid int) bool {
	status := readProcessFile(pid, "status")
	return status != "" && !strings.Contains(status, "(zombie)")
}
