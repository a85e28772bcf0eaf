// Command panic shows that a panic in the library becomes an error. Rust panics when the wall clock
// cannot be read.
package main

/*
#include <errno.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
	if (clock == CLOCK_REALTIME) {
		errno = EINVAL;
		return -1;
	}
	return syscall(SYS_clock_gettime, clock, time);
}
*/
import "C"

import (
	"fmt"

	"limitry"
)

func main() {
	_, err := limitry.NewRegistry([]byte("[limit]"))
	fmt.Println(err)
}
