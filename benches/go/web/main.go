// Web is a contender for benches/service.rs: web HANDLER CLIENTS, or web server.
package main

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/netip"
	"os"
	"runtime"
	"strconv"
	"sync"
	"time"

	"github.com/go-chi/httprate"

	"limitry"
	"limitry-peers/turns"
	"limitry/httplimit"
)

const burst = 100_000_000

func createHandlers() map[string]http.Handler {
	bare := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header()["Content-Type"] = plainText
		io.WriteString(w, "[]")
	})
	registry := turns.Must(limitry.NewRegistry(fmt.Appendf(nil, "limit.a.rules = 'sliding-window %d/h'", burst)))
	withPermits := turns.Must(limitry.NewRegistry(fmt.Appendf(nil, "limit.a.rules = 'sliding-window %d/h; in-flight 5'", burst)))
	fixed := []string{"99999999"}
	return map[string]http.Handler{
		"bare": bare,
		"headers": http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			h := w.Header()
			h["X-Ratelimit-Limit"], h["X-Ratelimit-Remaining"], h["X-Ratelimit-Reset"] = fixed, fixed, fixed
			bare(w, r)
		}),
		"limited": httplimit.Middleware(registry.Limit("a"))(bare),
		"permit":  httplimit.Middleware(withPermits.Limit("a"))(bare),
		"peer":    httprate.LimitByIP(burst, time.Hour)(bare),
	}
}

var plainText = []string{"text/plain"}

// A reusableCall is a request and its ResponseWriter. It is pooled, so that only the handler
// allocates.
type reusableCall struct {
	request http.Request
	header  http.Header
	status  int
}

func (e *reusableCall) Header() http.Header                  { return e.header }
func (e *reusableCall) Write(body []byte) (int, error)       { return len(body), nil }
func (e *reusableCall) WriteString(body string) (int, error) { return len(body), nil }
func (e *reusableCall) WriteHeader(status int)               { e.status = status }

func runServer() {
	runtime.GOMAXPROCS(1)
	mux := http.NewServeMux()
	for name, handler := range createHandlers() {
		mux.Handle("/"+name, handler)
	}
	listener := turns.Must(net.Listen("tcp", "127.0.0.1:0"))
	go http.Serve(listener, mux)
	fmt.Println("ready")
	for {
		if _, err := fmt.Scanln(new(string)); err != nil {
			return
		}
		fmt.Println(listener.Addr().(*net.TCPAddr).Port)
	}
}

func main() {
	if os.Args[1] == "server" {
		runServer()
		return
	}
	handler, clients := createHandlers()[os.Args[1]], turns.Must(strconv.Atoi(os.Args[2]))
	peers := make([]string, max(clients, 1<<18))
	for i, number := range rand.New(rand.NewPCG(1, 2)).Perm(len(peers)) {
		bits := uint32(number%clients) * 0x9e3779b1
		peers[i] = netip.AddrPortFrom(netip.AddrFrom4([4]byte{byte(bits >> 24), byte(bits >> 16), byte(bits >> 8), byte(bits)}), 4711).String()
	}
	callPool := sync.Pool{New: func() any { return &reusableCall{header: http.Header{}} }}
	turns.Serve(func(i int) bool {
		e := callPool.Get().(*reusableCall)
		defer callPool.Put(e)
		clear(e.header)
		e.request.RemoteAddr = peers[i]
		handler.ServeHTTP(e, &e.request)
		return e.status == 0
	}, len(peers))
}
