/* Whatever the GGUF reader accepts lies inside the input. */
#include "fuzz.h"

#include "base/gguf.h"

#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    ag__gguf file;
    if (ag__gguf_parse("input", data, size, &file) != AG_OK) return 0;
    for (size_t i = 0; i < file.n_values; i++)
        if ((size_t)(file.values[i].bytes - data) > size) abort();
    for (size_t i = 0; i < file.n_tensors; i++) {
        const ag__gguf_tensor *tensor = &file.tensors[i];
        size_t                 offset = (size_t)((const uint8_t *)tensor->data - data);
        if (!ag__gguf_find_tensor(&file, tensor->name)) abort();
        if (tensor->type && (offset > size || ag__gguf_tensor_bytes(tensor) > size - offset)) abort();
    }
    ag__gguf_close(&file);
    return 0;
}
