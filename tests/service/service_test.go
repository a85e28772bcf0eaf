// Package service_test runs the example services, under scripts/with-redis.sh.
package service_test

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

var (
	programs = []string{"../../build/mos-rust", "../../build/mos-go"}
	client   = &http.Client{Timeout: 20 * time.Second, Transport: &http.Transport{MaxIdleConnsPerHost: 16}}
)

type instance struct {
	t        *testing.T
	url, log string
}

func startService(t *testing.T, program string, arguments ...string) instance {
	t.Helper()
	log, _ := os.Create(filepath.Join(t.TempDir(), "log"))
	command := exec.Command(program, append(arguments, "--listen", "127.0.0.1:0")...)
	command.Stderr, command.Env = log, []string{}
	output, _ := command.StdoutPipe()
	if err := command.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { command.Process.Kill(); command.Wait(); log.Close() })
	line, _ := bufio.NewReader(output).ReadString('\n')
	url, ok := strings.CutPrefix(strings.TrimSpace(line), "listening on ")
	if !ok {
		t.Fatal(program, "did not start")
	}
	return instance{t, url, log.Name()}
}

// sendRequest gets path as user, which is a user ID optionally followed by a space and a plan name.
func (i instance) sendRequest(path, user string) (*http.Response, string) {
	request, _ := http.NewRequest(http.MethodGet, i.url+path, nil)
	user, plan, _ := strings.Cut(user, " ")
	request.Header.Set("X-User-Id", user)
	request.Header.Set("X-Plan", plan)
	response, err := client.Do(request)
	if err != nil {
		i.t.Error(err)
		return &http.Response{}, ""
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return response, string(body)
}

func (i instance) getStatus(endpoint, user string) int {
	response, _ := i.sendRequest("/v2/mos/"+endpoint, user)
	return response.StatusCode
}

func (i instance) waitForMetrics(lines ...string) {
	i.t.Helper()
	for _, line := range lines {
		i.waitUntilContains(line+"\n", func() string { _, body := i.sendRequest("/metrics", ""); return body })
	}
}

func (i instance) waitForLog(substring string) {
	i.t.Helper()
	i.waitUntilContains(substring, func() string { log, _ := os.ReadFile(i.log); return string(log) })
}

func (i instance) waitUntilContains(substring string, read func() string) {
	i.t.Helper()
	for start := time.Now(); !strings.Contains(read(), substring); time.Sleep(20 * time.Millisecond) {
		if time.Since(start) > 20*time.Second {
			i.t.Fatalf("no %q in %s", substring, read())
		}
	}
}

func TestBundledRules(t *testing.T) {
	for _, program := range programs {
		service := startService(t, program)
		var actual []int
		for _, user := range []string{"127.0.0.1", "127.0.0.1", "127.0.0.1", "", "", "", "bob"} {
			actual = append(actual, service.getStatus("adlist", user))
		}
		actual = append(actual, service.getStatus("app_recommend", ""), service.getStatus("screens", ""), service.getStatus("other", ""))
		if fmt.Sprint(actual) != "[200 200 429 200 200 429 200 200 200 404]" {
			t.Error(program, actual)
		}
		if response, _ := service.sendRequest("/v2/mos/adlist", ""); response.Header.Get("Retry-After") == "" || response.Header.Get("X-RateLimit-Limit") != "2" {
			t.Error(program, response.Header)
		}
		for _, path := range []string{"/v2/mos//adlist", "/v2/mos/adlist/", "/v2/mos/%61dlist", "/v2/mos/adlist?a"} {
			if response, _ := service.sendRequest(path, ""); response.StatusCode == http.StatusOK {
				t.Error(program, path, "bypassed the limit")
			}
		}
		if output, err := exec.Command(program, "--rules", "missing.toml").CombinedOutput(); err == nil || !strings.Contains(string(output), "missing.toml") {
			t.Error(program, string(output))
		}
	}
}

func TestPlansAndASiteLimit(t *testing.T) {
	path := filepath.Join(t.TempDir(), "rules.toml")
	os.WriteFile(path, []byte("limit.site.rules = 'gcra 3/day'\nlimit.adlist = { rules = 'gcra 1/day', plans.pro = 'gcra 2/day' }"), 0o600)
	for _, program := range programs {
		service := startService(t, program, "--rules", path)
		var actual []int
		for _, caller := range []string{"alice", "alice", "alice pro", "alice pro", "bob", "carol pro"} {
			actual = append(actual, service.getStatus("adlist", caller))
		}
		if fmt.Sprint(actual) != "[200 429 200 429 200 429]" {
			t.Error(program, actual)
		}
	}
}

func TestAFleetOutlivesRedisAndItsBackend(t *testing.T) {
	backend := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, `["ad"]`) }))
	path := filepath.Join(t.TempDir(), "rules.toml")
	writeRules := func(extraRules string) {
		os.WriteFile(path, fmt.Appendf(nil, `redis = { url = %q, deadline = "2s" }
			guard.backend = { timeout = "10s", max_concurrent = 100, open_time = "1h" }
			limit.adlist.rules = ["sliding-window 100/day", "token-bucket 1000/day"]
			limit.screens.mode = "off"
			%s`, os.Getenv("REDIS_URL"), extraRules), 0o600)
	}
	writeRules("")
	var fleet []instance
	for _, program := range append(programs, programs...) {
		fleet = append(fleet, startService(t, program, "--rules", path, "--backend", backend.URL))
	}
	forEachInstance := func(visit func(instance)) {
		for _, service := range fleet {
			visit(service)
		}
	}
	forEachInstance(func(service instance) { service.waitForMetrics("limitry_redis_nodes 4") })

	// flood runs four callers on each instance until isDone returns true, and returns the number of
	// requests served.
	flood := func(endpoint, user string, isDone func(calls int) bool) int {
		var served atomic.Int32
		var callers sync.WaitGroup
		for caller := range 16 {
			callers.Go(func() {
				for calls := 0; !isDone(calls); calls++ {
					switch response, body := fleet[caller%4].sendRequest("/v2/mos/"+endpoint, user); {
					case response.StatusCode == http.StatusOK && body == map[string]string{"": `["ad"]`, "1": "[]"}[response.Header.Get("X-Fallback")]:
						served.Add(1)
					case response.StatusCode != http.StatusTooManyRequests:
						t.Errorf("%s: %s", response.Status, body)
						return
					}
				}
			})
		}
		callers.Wait()
		return int(served.Load())
	}
	expectServed := func(endpoint, user string, served int) {
		t.Helper()
		if actual := flood(endpoint, user, func(calls int) bool { return calls == 20 }); actual != served {
			t.Errorf("%s served %s %d times, expected %d", endpoint, user, actual, served)
		}
	}
	expectServed("adlist", "alice", 100)
	expectServed("screens", "alice", 320)

	writeRules("limit.adlist.blocked = ['mallory']\nlimit.adlist.overrides.alice = ['sliding-window 110/day']")
	forEachInstance(func(service instance) { service.waitForMetrics(`limitry_reloads_total{outcome="success"} 1`) })
	expectServed("adlist", "alice", 10)
	expectServed("adlist", "mallory", 0)
	writeRules("limit.adlist.mod = 'off'")
	forEachInstance(func(service instance) { service.waitForLog(`line 5: `) })

	var shouldStop atomic.Bool
	limitedCount, unlimitedCount := make(chan int), make(chan int)
	go func() { limitedCount <- flood("adlist", "bob", func(int) bool { return shouldStop.Load() }) }()
	go func() { unlimitedCount <- flood("screens", "bob", func(int) bool { return shouldStop.Load() }) }()
	time.Sleep(20 * time.Millisecond)
	if pid, _ := strconv.Atoi(os.Getenv("REDIS_PID")); pid == 0 || syscall.Kill(pid, syscall.SIGKILL) != nil {
		t.Error("no Redis to kill")
	}
	backend.CloseClientConnections()
	backend.Close()
	forEachInstance(func(service instance) {
		service.waitForMetrics("limitry_redis_up 0", `limitry_guard_state{guard="backend",state="open"} 1`)
		service.waitForLog("the fallback decides")
	})
	shouldStop.Store(true)
	if bob, others := <-limitedCount, <-unlimitedCount; bob > 100+3*25 || others == 0 {
		t.Errorf("%d and %d were served", bob, others)
	}
	expectServed("adlist", "carol", 100)
	expectServed("adlist", "alice", 0)

	forEachInstance(func(service instance) {
		if response, body := service.sendRequest("/v2/mos/screens", ""); response.Header.Get("X-Fallback") != "1" || body != "[]" {
			t.Error(response.Status, body)
		}
		_, metrics := service.sendRequest("/metrics", "")
		promtool := exec.Command("promtool", "check", "metrics")
		promtool.Stdin = strings.NewReader(metrics)
		if output, err := promtool.CombinedOutput(); err != nil || strings.Contains(metrics, "alice") {
			t.Error(err, string(output), metrics)
		}
	})
}
