/* Two Rust libraries in one program each catch their own panics. */

#include <limitry.h>

bool other_library_catch_panic(void);

int main(void) {
    return !(other_library_catch_panic() && limitry_interface_id() == LIMITRY_INTERFACE_ID);
}
