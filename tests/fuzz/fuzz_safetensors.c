/* Whatever the safetensors reader accepts can be found by name, and lies inside the input. */
#include "fuzz.h"

#include "base/safetensors.h"

#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    ag__safetensors file;
    if (ag__safetensors_parse("input", data, size, &file) != AG_OK) return 0;
    ag__safetensors_metadata(&file, "format");
    for (size_t i = 0; i < file.n_tensors; i++) {
        const ag__stored_tensor *tensor = &file.tensors[i], *found;
        if (ag__safetensors_expect(&file, tensor->name, tensor->rank, tensor->shape, &found) != AG_OK)
            continue;
        size_t offset = (size_t)((const uint8_t *)tensor->data - data);
        if (found != tensor || offset > size) abort();
        if (ag__stored_tensor_count(tensor) > (size - offset) / ag__dtype_bytes(tensor->dtype)) abort();
    }
    ag__safetensors_close(&file);
    return 0;
}
