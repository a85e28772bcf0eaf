/* Lets the unwinder in a musl archive find the archive's frames in a program that was linked
 * without
 * `--eh-frame-hdr`, so that a panic is caught and does not abort. musl-gcc omits that flag,
 * Alpine's GCC omits it from static links, and Go does not let a module pass it.
 *
 * scripts/stage.sh links this file first, so the label below precedes all of the archive's frames.
 */

#define _GNU_SOURCE

#include <link.h>
#include <stddef.h>
#include <stdint.h>

/* The start of a record in .eh_frame. A length of 0 ends the section. */
struct frame_record {
    uint32_t length;
    /* 0 in a CIE, which describes no function. */
    uint32_t cie_offset;
};

__asm__(".pushsection .eh_frame, \"a\"\n"
        "limitry_first_frame:\n"
        ".popsection");

extern const char limitry_first_frame[] __attribute__((visibility("hidden")));

/* LLVM's libunwind takes one FDE, where libgcc takes a whole section. */
void __register_frame(const void *fde);

static int has_frame_index(struct dl_phdr_info *object, size_t size, void *unused) {
    int has_frames = 0;
    int has_index = 0;
    (void)size;
    (void)unused;
    for (int i = 0; i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
        const uintptr_t offset =
            (uintptr_t)limitry_first_frame - object->dlpi_addr - segment->p_vaddr;
        has_frames |= segment->p_type == PT_LOAD && offset < segment->p_memsz;
        has_index |= segment->p_type == PT_GNU_EH_FRAME;
    }
    return has_frames && has_index;
}

__attribute__((constructor)) static void register_frames(void) {
    if (dl_iterate_phdr(has_frame_index, NULL)) {
        return;
    }
    for (const char *next = limitry_first_frame;;) {
        const struct frame_record *record = (const void *)next;
        if (record->length == 0) {
            return;
        }
        if (record->cie_offset != 0) {
            __register_frame(record);
        }
        next += sizeof record->length + record->length;
    }
}
