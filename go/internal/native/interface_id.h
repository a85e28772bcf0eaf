/* Written by `make header`. */
#define BRIDGE_INTERFACE_ID 0x83dd8366u
