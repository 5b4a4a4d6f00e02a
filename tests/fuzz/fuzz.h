/* What a fuzz target defines. For a reader that needs a path, see scratch_path in support/support.h. */
#ifndef TEST_FUZZ_H
#define TEST_FUZZ_H

#include <stddef.h>
#include <stdint.h>

/* Returns 0, whether the input was accepted or refused. Calls abort() where an invariant is broken. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#endif
