/* What a tokenizer in a GGUF file leaves to llama.cpp to know. It serves for reading and for writing. */
#ifndef AG_TEXT_GGUF_CONVENTIONS_H
#define AG_TEXT_GGUF_CONVENTIONS_H

#include <stdbool.h>

#define AG__GGUF_TOKENIZER "tokenizer.ggml" /* the prefix of its keys */

typedef enum ag__gguf_token_type {
    AG__TOKEN_NORMAL       = 1,
    AG__TOKEN_UNKNOWN      = 2,
    AG__TOKEN_CONTROL      = 3,
    AG__TOKEN_USER_DEFINED = 4,
    AG__TOKEN_UNUSED       = 5,
    AG__TOKEN_BYTE         = 6
} ag__gguf_token_type;

/* Steps that tokenizer.json does not spell as a pattern: ByteLevel's own, and Digits, one by one. */
#define AG__GGUF_WORDS "<words>"
#define AG__GGUF_DIGITS "<digits>"

/* A way to split text into words, which a byte-level vocabulary names in its "pre". */
typedef struct ag__gguf_splitter {
    const char *names[12];      /* an export uses the first; a NULL ends them */
    const char *steps[6];       /* regular expressions; likewise */
    bool        ignores_merges; /* a word that is in the vocabulary is one token */
    bool        adds_bos;       /* unless the file says otherwise */
    bool        is_nfc;         /* the original tokenizer normalises text, although llama.cpp does not */
} ag__gguf_splitter;

/* The last has no names. */
extern const ag__gguf_splitter ag__gguf_splitters[];

/* The lists below end with a NULL. */

/* Tokens that end a reply, whether or not the file names them. */
extern const char *const ag__gguf_stop_tokens[];
/* In a SentencePiece vocabulary that has all of these, added tokens swallow the spaces after them. The first
 * AG__GGUF_N_SPARING of them do not. */
extern const char *const ag__gguf_stripping_vocabulary[];
enum { AG__GGUF_N_SPARING = 3 };

#endif
