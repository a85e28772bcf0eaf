package frameworktest

// These tests contain the server snippets of docs/http.md and docs/overload.md.

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"

	"connectrpc.com/connect"
	"github.com/gin-gonic/gin"

	"limitry"
	"limitry/httplimit"
)

const searchRules = "limit.search.rules = 'sliding-window 2/5s'"

var searchHandler = http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, "[]") })

func getUserKey(r *http.Request) (limitry.Key, bool) {
	user := r.Header.Get("X-User-Id")
	return limitry.Text(user), user != ""
}

func createSearchMiddleware(registry *limitry.Registry) func(http.Handler) http.Handler {
	limited := httplimit.Middleware(registry.Limit("search"), httplimit.WithKey(getUserKey))
	return limited
}

// expectTwoSearchesPerUser fails t unless handler serves /search under searchRules, by user.
func expectTwoSearchesPerUser(t *testing.T, handler http.Handler) {
	t.Helper()
	var statuses []int
	for _, user := range []string{"alice", "alice", "alice", "bob", ""} {
		request, response := httptest.NewRequest(http.MethodGet, "/search", nil), httptest.NewRecorder()
		request.Header.Set("X-User-Id", user)
		handler.ServeHTTP(response, request)
		statuses = append(statuses, response.Code)
	}
	if expected := []int{200, 200, 429, 200, 200}; !slices.Equal(statuses, expected) {
		t.Errorf("got the statuses %v, expected %v", statuses, expected)
	}
}

func TestNetHTTPSnippetLimitsEachUser(t *testing.T) {
	limited := createSearchMiddleware(createRegistry(t, searchRules))
	mux := http.NewServeMux()
	mux.Handle("GET /search", limited(searchHandler))
	expectTwoSearchesPerUser(t, mux)
}

func TestGinSnippetLimitsEachUser(t *testing.T) {
	gin.SetMode(gin.TestMode)
	limited, search := createSearchMiddleware(createRegistry(t, searchRules)), gin.WrapH(searchHandler)
	router := gin.New()
	router.GET("/search", wrapForGin(limited), search)
	expectTwoSearchesPerUser(t, router)
}

const searchProcedure = "/search.v1.SearchService/Search"

// newSearchServiceHandler has the results of the constructor that Connect generates for a service.
func newSearchServiceHandler() (path string, handler http.Handler) {
	search := func(context.Context, *empty) (*empty, error) { return &empty{}, nil }
	return "/search.v1.SearchService/", connect.NewUnaryHandlerSimple(searchProcedure, search)
}

func TestConnectSnippetLimitsEachUser(t *testing.T) {
	limited := createSearchMiddleware(createRegistry(t, searchRules))
	mux := http.NewServeMux()
	path, service := newSearchServiceHandler() // The constructor that Connect generates.
	mux.Handle(path, limited(service))
	server := httptest.NewServer(mux)
	defer server.Close()

	client := connect.NewClient[empty, empty](server.Client(), server.URL+searchProcedure)
	callAs := func(user string) error {
		request := connect.NewRequest(&empty{})
		request.Header().Set("X-User-Id", user)
		_, err := client.CallUnary(t.Context(), request)
		return err
	}
	for _, user := range []string{"alice", "alice", "bob"} {
		if err := callAs(user); err != nil {
			t.Fatalf("%s: %v", user, err)
		}
	}
	if err := callAs("alice"); connect.CodeOf(err) != connect.CodeResourceExhausted {
		t.Errorf("the third call returned %v, expected resource_exhausted", err)
	}
}

func TestShedderSnippetGetsOnlyAdmittedRequests(t *testing.T) {
	registry := createRegistry(t, searchRules)
	limited := createSearchMiddleware(registry)
	mux := http.NewServeMux()
	shed := httplimit.Shed(registry.LoadShedder("server"), httplimit.WithTenant(getUserKey))
	mux.Handle("GET /search", limited(shed(searchHandler)))
	expectTwoSearchesPerUser(t, mux)
	if count := registry.LoadShedder("server").Snapshot().AdmittedCount; count != 4 {
		t.Errorf("the shedder admitted %d requests, expected 4", count)
	}
}
