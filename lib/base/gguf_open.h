/* Finds and maps the GGUF file that a user's path stands for. */
#ifndef AG_BASE_GGUF_OPEN_H
#define AG_BASE_GGUF_OPEN_H

#include "base/gguf.h"

/* `path` may be a GGUF file, any part of a split one, or a folder that holds one such model and no
 * safetensors file. For anything else this succeeds and leaves *file closed, with a NULL `path`. */
ag_status ag__gguf_open(const char *path, ag__gguf *file);

#endif
