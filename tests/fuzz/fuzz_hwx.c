/* Describing a compiled program reads nothing outside it, and names segments in printable text. */
#include "fuzz.h"

#include "mil/compiled.h"

#include <stdlib.h>

static void take_row(void *user, const ag_reading *row) {
    (void)user;
    for (const char *c = row->name; *c; c++)
        if (*c < ' ' || *c > '~') abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    ag__hwx_describe(data, size, &(ag__report){take_row, NULL, "bundle"});
    return 0;
}
