package native

/*
#include <unistd.h>
#include "bridge.h"

// Sends one record in one write, which is atomic on a pipe. A full pipe drops the record.
static void bridge_log(void *descriptor, limitry_level level, const char *message) {
	char record[512] = {(char)('0' + level)};
	strncpy(record + 1, message, sizeof record - 2);
	ssize_t ignored = write((int)(intptr_t)descriptor, record, strlen(record) + 1);
	(void)ignored;
}

static void bridge_set_log_descriptor(int descriptor) {
	limitry_set_logger(bridge_log, (void *)(intptr_t)descriptor);
}
*/
import "C"

import (
	"bufio"
	"context"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"syscall"
)

// logPipe keeps the pipe's write end reachable, so that the garbage collector never closes it.
var logPipe *os.File

// startLogging forwards the library's log messages through a pipe, because a native call that logs
// may be marked nocallback.
var startLogging = sync.OnceValue(func() error {
	reader, writer, err := os.Pipe()
	if err != nil {
		return fmt.Errorf("limitry: %w", err)
	}
	logPipe = writer
	descriptor := int(writer.Fd())
	C.bridge_set_log_descriptor(C.int(descriptor))
	go forwardLogRecords(bufio.NewReader(reader))
	return syscall.SetNonblock(descriptor, true)
})

// forwardLogRecords logs each of records, which is a level digit, a message and a NUL byte.
func forwardLogRecords(records *bufio.Reader) {
	levels := [...]slog.Level{
		C.LIMITRY_LEVEL_INFO: slog.LevelInfo, C.LIMITRY_LEVEL_WARNING: slog.LevelWarn, C.LIMITRY_LEVEL_ERROR: slog.LevelError,
	}
	for {
		record, err := records.ReadString(0)
		if err != nil {
			return
		}
		logMessage(levels[record[0]-'0'], record[1:len(record)-1])
	}
}

// logMessage passes message to slog, or to standard error if the program's handler panics.
func logMessage(level slog.Level, message string, details ...any) {
	defer func() {
		if value := recover(); value != nil {
			fmt.Fprintf(os.Stderr, "limitry: %s (the log handler panicked: %v)\n", message, value)
		}
	}()
	slog.Log(context.Background(), level, "limitry: "+message, details...)
}
