/* The tokenizer in a GGUF file, as the texts of the files that a folder would have. A model that is trained
 * from a GGUF file is saved with them, so transformers must read them too. Each is freed with free(). */
#ifndef AG_TEXT_TOKENIZER_GGUF_H
#define AG_TEXT_TOKENIZER_GGUF_H

#include "base/gguf.h"

ag_status ag__gguf_tokenizer_json(ag__gguf *file, char **text);
ag_status ag__gguf_tokenizer_config(ag__gguf *file, char **text); /* without the templates */
ag_status ag__gguf_generation_config(ag__gguf *file, char **text);

#endif
