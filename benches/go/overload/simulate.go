package main

import (
	"fmt"
	"os"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	"limitry-peers/turns"
)

// A mailbox is the Mailbox of benches/overload/peer_gates.rs.
type mailbox struct{ command, index, nowNanos, isAdmitted, limit atomic.Uint64 }

const (
	acquireCommand = 1
	releaseCommand = 2
	exitCommand    = 3
)

// simulate runs the commands of the mailbox at path on the peer called name. The peers read the time
// package's clock, which only a synctest bubble can replace, and that needs a test.
func simulate(name, path string) {
	file := turns.Must(os.OpenFile(path, os.O_RDWR, 0))
	memory := turns.Must(syscall.Mmap(int(file.Fd()), 0, int(unsafe.Sizeof(mailbox{})), syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED))
	box := (*mailbox)(unsafe.Pointer(&memory[0]))
	fmt.Println("ready")
	test := testing.InternalTest{Name: name, F: func(t *testing.T) {
		synctest.Test(t, func(*testing.T) { runCommands(createPeer(name), box) })
	}}
	testing.Main(func(string, string) (bool, error) { return true, nil }, []testing.InternalTest{test}, nil, nil)
}

func runCommands(limiter peer, box *mailbox) {
	start, permits := time.Now(), map[uint64]any{}
	for {
		command := box.command.Load()
		if command == 0 {
			continue
		}
		time.Sleep(time.Duration(box.nowNanos.Load()) - time.Since(start))
		switch index := box.index.Load(); command {
		case acquireCommand:
			box.isAdmitted.Store(0)
			if permit := limiter.acquire(); permit != nil {
				permits[index] = permit
				box.isAdmitted.Store(1)
			}
		case releaseCommand:
			limiter.release(permits[index])
			delete(permits, index)
			box.limit.Store(uint64(limiter.getLimit()))
		case exitCommand:
			box.command.Store(0)
			os.Exit(0)
		}
		box.command.Store(0)
	}
}
