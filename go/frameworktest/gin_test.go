// Package frameworktest tests httplimit inside real frameworks.
package frameworktest

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/gin-gonic/gin"

	"limitry"
	"limitry/httplimit"
)

func createRegistry(t *testing.T, rules string) *limitry.Registry {
	t.Helper()
	registry, err := limitry.NewRegistry([]byte(rules), limitry.WithClock(limitry.NewManualClock()))
	if err != nil {
		t.Fatal(err)
	}
	return registry
}

func wrapForGin(middleware func(http.Handler) http.Handler) gin.HandlerFunc {
	return func(c *gin.Context) {
		middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			c.Request = r
			c.Next()
			w.WriteHeader(c.Writer.Status()) // A load shedder needs the status.
		})).ServeHTTP(c.Writer, c.Request)
		c.Abort()
	}
}

func TestGinSendsTheHeaders(t *testing.T) {
	registry := createRegistry(t, "limit.site.rules = 'gcra 4/4s'\nlimit.search.rules = 'gcra 1/9s'")
	site, search := wrapForGin(httplimit.Middleware(registry.Limit("site"))), wrapForGin(httplimit.Middleware(registry.Limit("search")))
	serve := func(c *gin.Context) { c.String(http.StatusOK, "served") }
	gin.SetMode(gin.TestMode)
	router := gin.New()
	router.Use(site)
	router.GET("/", serve)
	router.GET("/search", search, serve)
	router.GET("/twice", site, serve)
	server := httptest.NewServer(router)
	defer server.Close()
	for _, row := range [][2]string{
		{"/", "200 [4] [3] [1]"},
		{"/search", "200 [1] [0] [9]"},
		{"/search", "429 [1] [0] [9]"},
		{"/twice", "200 [4] [1] [3]"},
		{"/", "200 [4] [0] [4]"},
		{"/", "429 [4] [0] [1]"},
	} {
		response, err := server.Client().Get(server.URL + row[0])
		if err != nil {
			t.Fatal(err)
		}
		response.Body.Close()
		getValues := func(name string) []string { return response.Header.Values("X-RateLimit-" + name) }
		if actual := fmt.Sprint(response.StatusCode, getValues("Limit"), getValues("Remaining"), getValues("Reset")); actual != row[1] {
			t.Errorf("%s: got %s, expected %s", row[0], actual, row[1])
		}
	}
}

func TestALoadShedderSeesTheStatusUnderGin(t *testing.T) {
	gin.SetMode(gin.TestMode)
	for status, expectedIsMeasured := range map[int]bool{http.StatusOK: true, http.StatusBadRequest: false} {
		clock := limitry.NewManualClock()
		shedder, err := limitry.NewLoadShedder(limitry.LoadShedderSettings{}, limitry.WithClock(clock))
		if err != nil {
			t.Fatal(err)
		}
		router := gin.New()
		router.GET("/", wrapForGin(httplimit.Shed(shedder)), func(c *gin.Context) {
			clock.Advance(10 * time.Millisecond)
			c.String(status, "done")
		})
		for range 200 {
			router.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil))
		}
		if latency := shedder.Snapshot().BaselineLatency; (latency > 0) != expectedIsMeasured {
			t.Errorf("status %d: the baseline latency is %v, expected measured = %v", status, latency, expectedIsMeasured)
		}
	}
}
