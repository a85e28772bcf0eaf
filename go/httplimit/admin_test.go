package httplimit_test

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"limitry"
	"limitry/httplimit"
)

func TestTheAdminHandlerShowsRefusedKeysOfLocalAndRedisLimits(t *testing.T) {
	registry := loadRedisRegistry(t, "admin", "limit.here = { rules = 'gcra 1/h', shared = false }\nlimit.there.rules = 'gcra 1/h'")
	internal := http.NewServeMux()
	internal.Handle("/limits", httplimit.Admin(registry))
	sendRequest := func(method, query string) *httptest.ResponseRecorder {
		response := httptest.NewRecorder()
		internal.ServeHTTP(response, httptest.NewRequest(method, "/limits?"+query, nil))
		return response
	}
	for _, name := range []string{"here", "there"} {
		for range 500 {
			registry.Limit(name).Check(t.Context(), limitry.Text("alice"))
		}
		var document struct {
			Limits []struct {
				MostRefused []map[string]any `json:"most_refused"`
			}
		}
		response := sendRequest(http.MethodGet, "limit="+name)
		if err := json.Unmarshal(response.Body.Bytes(), &document); err != nil || document.Limits[0].MostRefused[0]["refusals"] != 499.0 {
			t.Error(response.Body, err)
		}
		if state := sendRequest(http.MethodGet, "key=alice&limit="+name).Body.String(); !strings.Contains(state, `"remaining":0`) {
			t.Error(state)
		}
	}
	if sendRequest(http.MethodGet, "limit=none").Code != 404 || sendRequest(http.MethodDelete, "").Code != 405 {
		t.Error("expected 404 for an unknown limit, and 405 for DELETE")
	}
}
