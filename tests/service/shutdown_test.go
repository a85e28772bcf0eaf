package service_test

import (
	"bufio"
	"os/exec"
	"syscall"
	"testing"
)

// A service that the signal terminates directly has not closed its registry.
func TestServicesShutDownOnSIGTERM(t *testing.T) {
	for _, program := range programs {
		command := exec.CommandContext(t.Context(), program, "--listen", "127.0.0.1:0")
		output, _ := command.StdoutPipe()
		if err := command.Start(); err != nil {
			t.Fatal(err)
		}
		if _, err := bufio.NewReader(output).ReadString('\n'); err != nil {
			t.Fatal(program, "did not start")
		}
		command.Process.Signal(syscall.SIGTERM)
		if err := command.Wait(); err != nil {
			t.Errorf("%s: %v", program, err)
		}
	}
}
