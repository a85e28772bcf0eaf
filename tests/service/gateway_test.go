package service_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

func (i instance) callGateway(method, path, apiKey, body string) (*http.Response, string) {
	request, _ := http.NewRequest(method, i.url+path, strings.NewReader(body))
	request.Header.Set("Authorization", "Bearer "+apiKey)
	response, err := client.Do(request)
	if err != nil {
		i.t.Error(err)
		return &http.Response{}, ""
	}
	defer response.Body.Close()
	text, _ := io.ReadAll(response.Body)
	return response, string(text)
}

// startGateways starts three instances over Redis, with the example's rules. The customers' billing
// day is a week ago, so their month does not end during the test.
func startGateways(t *testing.T) (instances []instance) {
	directory := t.TempDir()
	rulesPath, customersPath := filepath.Join(directory, "rules.toml"), filepath.Join(directory, "customers.json")
	rules, err := os.ReadFile("../../ffi-examples/go/gateway/rules.toml")
	if err != nil {
		t.Fatal(err)
	}
	redisFields := fmt.Sprintf("%q\ndeadline = '10s'", os.Getenv("REDIS_URL"))
	os.WriteFile(rulesPath, []byte(strings.Replace(string(rules), `"${REDIS_URL}"`, redisFields, 1)), 0o600)
	formatCustomer := func(name string, outputTokens int) string {
		return fmt.Sprintf(`"%s-key": {"name": %[1]q, "billing_day": %q, "requests_per_minute": 6000, "concurrent_requests": 8,
			"input_tokens_per_month": 100000, "output_tokens_per_month": %d}`, name, time.Now().AddDate(0, 0, -7).Format(time.DateOnly), outputTokens)
	}
	os.WriteFile(customersPath, fmt.Appendf(nil, "{%s, %s}", formatCustomer("small", 1000), formatCustomer("large", 50000)), 0o600)
	for range 3 {
		instances = append(instances, startService(t, "../../build/gateway-go", "--rules", rulesPath, "--customers", customersPath))
	}
	return instances
}

func TestThreeGatewaysBillExactlyAndSendOneNotice(t *testing.T) {
	instances := startGateways(t)
	const prompt, promptTokens, maxTokens = "one two three four five six seven", 7, 20
	path := fmt.Sprint("/v1/complete?max_tokens=", maxTokens)
	var servedCount atomic.Uint64
	complete := func(gateway instance) bool {
		response, body := gateway.callGateway(http.MethodPost, path, "small-key", prompt)
		isServed := response.StatusCode == http.StatusOK && len(strings.Fields(body)) == promptTokens
		if isServed {
			servedCount.Add(1)
		} else if response.StatusCode != http.StatusTooManyRequests || response.Header.Get("X-RateLimit-Limit-Output-Tokens") != "1000" {
			t.Errorf("the response is %v with the body %q", response, body)
		}
		return isServed
	}
	var group sync.WaitGroup
	for index := range 6 {
		group.Go(func() {
			for complete(instances[index%3]) {
			}
		})
	}
	group.Wait()
	// Concurrent estimates have denied some requests for which there is still space.
	for complete(instances[0]) {
	}
	const expectedCount = (1000-maxTokens)/promptTokens + 1
	if servedCount.Load() != expectedCount {
		t.Errorf("%d requests were served, expected %d", servedCount.Load(), expectedCount)
	}

	noticeCount := 0
	for _, gateway := range instances {
		var usage map[string][]struct{ Used uint64 }
		_, body := gateway.callGateway(http.MethodGet, "/v1/usage", "small-key", "")
		if err := json.Unmarshal([]byte(body), &usage); err != nil {
			t.Fatal(err, body)
		}
		const expectedTokens = expectedCount * promptTokens
		if usage["output_tokens"][0].Used != expectedTokens || usage["input_tokens"][0].Used != expectedTokens {
			t.Errorf("the usage is %s, expected %d tokens each way", body, expectedTokens)
		}
		log, _ := os.ReadFile(gateway.log)
		noticeCount += strings.Count(string(log), "notice: small has used 80%")
	}
	if noticeCount != 1 {
		t.Errorf("%d notices were sent, expected 1", noticeCount)
	}

	response, _ := instances[2].callGateway(http.MethodPost, path, "large-key", prompt)
	if response.Header.Get("X-RateLimit-Remaining-Output-Tokens") != "49980" || response.Header.Get("X-RateLimit-Remaining") != "5999" {
		t.Errorf("the other customer's response is %v", response)
	}
	if response, _ := instances[2].callGateway(http.MethodPost, path, "unknown", prompt); response.StatusCode != http.StatusUnauthorized {
		t.Errorf("the status for an unknown key is %d, expected 401", response.StatusCode)
	}
}
