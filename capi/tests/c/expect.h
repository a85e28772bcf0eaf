/* The assertion macro and the result summary of the C and C++ tests. */

#include <stdio.h>

static int passed_count, failed_count;

#define EXPECT(condition)                                                                          \
    ((condition)                                                                                   \
         ? (void)passed_count++                                                                    \
         : (void)(failed_count++, printf("%s:%d: failed: %s\n", __FILE__, __LINE__, #condition)))

static int report_results(void) {
    printf("%d passed, %d failed\n", passed_count, failed_count);
    return failed_count != 0;
}
