package nginx

import (
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"
)

// readCodeBlocks returns the code blocks of docs/nginx.md that are in language.
func readCodeBlocks(t *testing.T, language string) (blocks []string) {
	manual, err := os.ReadFile("../../docs/nginx.md")
	requireNoError(t, err)
	for _, match := range regexp.MustCompile("(?s)```"+language+"\n(.*?)```").FindAllStringSubmatch(string(manual), -1) {
		blocks = append(blocks, match[1])
	}
	return blocks
}

// The test joins all of the manual's examples, and changes only their paths and addresses.
func TestTheManualsExamplesRun(t *testing.T) {
	t.Parallel()
	s := createServer(t, settings{})
	publicAddress, customerAddress, operatorAddress := s.address, allocateAddress(t), allocateAddress(t)
	replacer := strings.NewReplacer(
		"/usr/lib/nginx/modules/ngx_http_limitry_module.so", os.Getenv("NGINX_MODULE"),
		"/etc/nginx/limitry.toml", "@DIRECTORY@/rules.toml",
		"/var/lib/nginx/limitry", "@DIRECTORY@/limits",
		`"redis://127.0.0.1:6379"`, "'@REDIS_URL@'\nprefix = '@REDIS_PREFIX@'\ndeadline = '50s'",
		"http://127.0.0.1:8080", "@UPSTREAM@",
		"127.0.0.1:9090", operatorAddress,
		"worker_processes auto;", "pid nginx.pid; error_log error.log;",
	)
	blocks := readCodeBlocks(t, "nginx")
	config := strings.Replace(blocks[0], "listen 80;", "listen "+publicAddress+";", 1)
	httpDirectives := temporaryPaths + strings.Replace(strings.Join(blocks[1:], ""), "listen 80;", "listen "+customerAddress+";", 1)
	config = strings.Replace(config, "http {", "http {"+httpDirectives+"access_log access.log limits;", 1)
	s.writeFile("nginx.conf", replacer.Replace(config))
	s.writeFile("rules.toml", replacer.Replace(strings.Join(readCodeBlocks(t, "toml"), "")))
	s.start()

	assertHeaders(t, s.assertStatuses("/api/", 200), map[string]string{"X-RateLimit-Limit": "20", "X-RateLimit-Remaining": "19"})
	s.waitForLog("access.log", `"GET /api/ HTTP/1.1" 200 allowed - - 0.`)
	s.address = customerAddress
	admitted := s.assertResponse(request{path: "/v2/", method: "POST", header: http.Header{"X-Api-Key": {"key-of-acme"}}}, 200)
	assertHeaders(t, admitted, map[string]string{"X-RateLimit-Limit": "50", "X-RateLimit-Remaining": "45"})
	s.address = operatorAddress
	assertContains(t, s.assertStatuses("/metrics", 200).body, "limitry_redis_up 1\n")
	assertContains(t, s.assertStatuses("/limits", 200).body, `"name":"customer"`)
}

func TestTheManualsRulesAdmitAsManyAsLimitReq(t *testing.T) {
	t.Parallel()
	s := startServer(t, settings{
		rules: hostSection + `
			[limit.plain]
			rules = ['token-bucket 1/min burst 1']
			[limit.nodelay]
			rules = ['token-bucket 1/min burst 6']
			[limit.queue]
			rules = ['leaky-bucket 1/min queue 6']`,
		httpDirectives: `limitry_rules rules.toml;
			limit_req_status 429;
			limit_req_zone $uri zone=peer:1m rate=1r/m;`,
		locations: `
			location /counts { stub_status; }
			location /limit_req/plain { limit_req zone=peer; empty_gif; }
			location /limit_req/nodelay { limit_req zone=peer burst=5 nodelay; empty_gif; }
			location /limit_req/queue { limit_req zone=peer burst=5; empty_gif; }
			location /limitry/plain { limitry_limit plain; empty_gif; }
			location /limitry/nodelay { limitry_limit nodelay; empty_gif; }
			location /limitry/queue { limitry_limit queue; empty_gif; }`,
	})
	waitingCount := 0
	for _, prefix := range []string{"/limit_req", "/limitry"} {
		s.assertStatuses(prefix+"/plain", 200, 429)
		s.assertStatuses(prefix+"/nodelay", 200, 200, 200, 200, 200, 200, 429)
		s.assertStatuses(prefix+"/queue", 200)
		for range 5 {
			s.startRequest(request{path: prefix + "/queue"})
			waitingCount++
		}
		s.waitForActiveRequests(waitingCount)
		s.assertStatuses(prefix+"/queue", 429)
	}
}

func TestTheMasterIsARedisNode(t *testing.T) {
	t.Parallel()
	s := startServer(t, settings{
		rules:       createBurstRules(redisSection, 1_000_000),
		locations:   apiLocation + "location = /metrics { limitry_metrics; }",
		workerCount: 4,
		isDaemon:    true,
	})
	waitUntil(t, "Redis has 5 nodes", func() bool {
		s.assertStatuses("/api", 200)
		return strings.Contains(s.assertStatuses("/metrics", 200).body, "limitry_redis_nodes 5\n")
	})
}

func TestWorkersNeedTheEnvDirectiveToApplyAnEdit(t *testing.T) {
	t.Parallel()
	for mainDirectives, expectedMessage := range map[string]string{
		"":               `needs the environment variable "REDIS_URL"`,
		"env REDIS_URL;": "the rules have been reloaded",
	} {
		section := strings.Replace(redisSection, "@REDIS_URL@", "${REDIS_URL}", 1)
		s := startServer(t, settings{rules: createBurstRules(section, 1), locations: apiLocation, mainDirectives: mainDirectives})
		s.assertStatuses("/api", 200, 429)
		s.writeFile("rules.toml", createBurstRules(section, 2))
		s.waitForLog("error.log", expectedMessage)
	}
}
