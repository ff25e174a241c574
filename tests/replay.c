/* Serves calls into one build of the core over standard input and output, so that the tests can
 * run it under an emulator or a sanitizer: replay LIBRARY ISA.
 *
 * A request is the routine's number, a qt_op, a qt_call, and for each of the call's six buffers its
 * size (-1 for none) and bytes. The reply is the result, the qt_call, and the buffers that a
 * routine may write. Each buffer starts at an odd address and ends with its allocation. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "../qtool/native/core.h"

enum { BUFFERS = 6, FAILED = 2, UNSUPPORTED = 3 };

static void receive(void *data, size_t size) {
    if (fread(data, 1, size, stdin) != size) exit(FAILED);
}

int main(int argc, char **argv) {
    void *library = argc == 3 ? dlopen(argv[1], RTLD_NOW) : NULL;
    if (!library) return FAILED;
    __typeof__(qt_execute) *execute = dlsym(library, "qt_execute");
    __typeof__(qt_supports) *supports = dlsym(library, "qt_supports");
    i64 *streamed_from = dlsym(library, "qt_streamed_from");
    if (!supports(argv[2])) return UNSUPPORTED;

    for (i64 routine; fread(&routine, sizeof routine, 1, stdin); fflush(stdout)) {
        qt_op op;
        qt_call call;
        i64 sizes[BUFFERS];
        void *memory[BUFFERS] = {0};
        char *at[BUFFERS] = {0};
        receive(&op, sizeof op);
        receive(&call, sizeof call);
        for (int b = 0; b < BUFFERS; b++) {
            receive(sizes + b, sizeof *sizes);
            if (sizes[b] < 0) continue;
            if (posix_memalign(memory + b, 64, sizes[b] + 1)) return FAILED;
            receive(at[b] = (char *)memory[b] + 1, sizes[b]);
        }
        call.data = at[0], call.out = at[1], call.scale = at[2], call.offset = at[3];
        call.table = at[4], call.packed = at[5];

        *streamed_from = *streamed_from ? 0 : INT64_MAX; /* every other call goes past the cache */
        i64 result = execute((i32)routine, &op, &call);

        fwrite(&result, sizeof result, 1, stdout);
        fwrite(&call, sizeof call, 1, stdout);
        for (int b = 1; b <= 3; b++)
            if (at[b]) fwrite(at[b], 1, sizes[b], stdout);
        for (int b = 0; b < BUFFERS; b++) free(memory[b]);
    }
    return 0;
}
