/* A tokenizer's parts. Text goes through them in this order: added tokens, normalizers, added tokens
 * that match normalized text, the leading space, the split patterns, BPE. */
#ifndef AG_TEXT_TOKENIZER_H
#define AG_TEXT_TOKENIZER_H

#include "text/tokenizer/chat.h"
#include "text/tokenizer/patterns.h"

enum {
    AG__MAX_VOCAB_SIZE        = 1 << 24,
    AG__MAX_ADDED_TOKEN_BYTES = 1024,
    AG__MAX_STEPS             = 8 /* normalizers, or split patterns */
};

typedef struct ag__added_token {
    ag__span content;
    int32_t  id;
    bool     takes_left_space, takes_right_space;
    bool     is_single_word; /* it does not match inside a word */
    bool     is_special;
} ag__added_token;

/* Added tokens as a trie: from a node and a byte to the next node, and from a node and AG__TRIE_END to
 * the token's index. The root is node 0. */
typedef struct ag__added_set {
    AG__LIST(ag__added_token) tokens;
    ag__table trie;
    bool      starts_token[256];
} ag__added_set;

enum { AG__TRIE_END = 256 };

typedef enum ag__normalizer {
    AG__NORMALIZE_NFC,
    AG__NORMALIZE_PREPEND, /* a space mark */
    AG__NORMALIZE_REPLACE  /* each space by a space mark */
} ag__normalizer;

/* Which runs of text between added tokens gain a leading space, if they have none. */
typedef enum ag__leading_space { AG__SPACE_NEVER, AG__SPACE_FIRST, AG__SPACE_ALWAYS } ag__leading_space;

/* The tokens that tokenizer_config.json gives a role. */
enum { AG__BOS_TOKEN, AG__EOS_TOKEN, AG__PAD_TOKEN, AG__UNK_TOKEN, AG__N_ROLE_TOKENS };
extern const char *const ag__role_token_keys[AG__N_ROLE_TOKENS];

/* Every token that the settings name, those above included. A chat template gets each as a variable. */
typedef struct ag__named_token {
    const char *name, *text;
} ag__named_token;

/* A file to save with the tokenizer. */
typedef struct ag__kept_file {
    const char *name;
    char       *text;
    char       *original; /* NULL, or what was read, if the folder's settings have changed the text */
    const char *path;     /* where it came from, for messages */
} ag__kept_file;

struct ag_tokenizer {
    bool is_bytes; /* a byte is a token, and only `pieces` and the stop ids below are set */

    ag__added_set     added[2];              /* matched before normalizing, and after */
    bool              splits_special_tokens; /* special ones are not matched */
    ag__normalizer    normalizers[AG__MAX_STEPS];
    size_t            n_normalizers;
    ag__leading_space leading_space;
    bool              marks_spaces; /* "Metaspace": spaces become AG__SPACE_MARK */
    ag__pattern       patterns[AG__MAX_STEPS];
    size_t            n_patterns;
    ag__bpe           bpe;
    ag__ids           before, after; /* what the post-processor puts around a text */

    /* Whether a long text may be encoded in parts, cut between a letter and a space, or also between a
     * letter and a line end or an ideographic full stop. */
    bool cuts_at_spaces, cuts_at_line_ends;
    bool has_unknown_pattern; /* so far, as the steps are read: the later ones then show nothing about cuts */

    ag__span *pieces; /* each id's bytes */
    size_t    vocab_size;
    bool      adds_space; /* decoding drops the first space again */

    ag__ids     stop_ids;
    size_t      n_listed_stop_ids; /* those that the model's settings gave */
    int32_t     end_of_text_id;    /* or AG__NO_TOKEN */
    const char *role_tokens[AG__N_ROLE_TOKENS];
    AG__LIST(ag__named_token) named_tokens;
    ag__chat chat;

    const char *model_type;                /* of the folder's config.json, or NULL */
    bool        is_v1, may_differ_from_v1; /* see ag__tokenizer_load_v1 */

    AG__LIST(ag__kept_file) files;
    ag__arena arena;
};

/* Takes over `text`, even on failure. `name` is a literal. */
ag_status ag__tokenizer_keep_file(ag_tokenizer *tokenizer, const char *name, const char *path, char *text);
ag__kept_file *ag__tokenizer_file(const ag_tokenizer *tokenizer, const char *name); /* or NULL */
/* Between a file's text and its JSON tree. With no file, *tree is NULL. */
ag_status ag__tokenizer_parse_file(const ag__kept_file *file, cJSON **tree);
ag_status ag__tokenizer_print(const cJSON *tree, char **text);

/* Finishes a tokenizer that has only its files and listed stop ids, if `status` is AG_OK. With no
 * tokenizer.json among them, a byte is a token. On failure the tokenizer is destroyed. */
ag_status ag__tokenizer_build(ag_status status, ag_tokenizer *tokenizer, const char *path, bool is_lone_file,
                              ag_tokenizer **out);
/* Fills in the steps and the vocabulary from the tree of a tokenizer.json, whose strings it changes. */
ag_status ag__tokenizer_read(ag_tokenizer *tokenizer, const char *path, cJSON *root);
/* A tokenizer with no folder around it. It takes over `json`, even on failure. */
ag_status ag__tokenizer_from_json(const char *path, char *json, ag_tokenizer **out);

/* Version 1 of the data format ignored the tokens and options in tokenizer_config.json. This gives the
 * tokenizer as that version read it, for stored runs and token files. *out is NULL if it cannot differ. */
ag_status ag__tokenizer_load_v1(const ag_tokenizer *tokenizer, ag_tokenizer **out);

int32_t ag__added_token_id(const ag_tokenizer *tokenizer, const char *content);       /* or AG__NO_TOKEN */
const ag__added_token *ag__added_token_of(const ag_tokenizer *tokenizer, int32_t id); /* or NULL */

/* Empty for an id that the tokenizer lacks: a model's vocabulary may be the larger. */
static inline ag__span ag__token_bytes(const ag_tokenizer *tokenizer, int32_t id) {
    bool is_known = id >= 0 && (size_t)id < tokenizer->vocab_size && tokenizer->pieces[id].data;
    return is_known ? tokenizer->pieces[id] : (ag__span){"", 0};
}

static inline bool ag__is_stop_id(const ag_tokenizer *tokenizer, int32_t id) {
    for (size_t i = 0; i < tokenizer->stop_ids.count; i++)
        if (tokenizer->stop_ids.items[i] == id) return true;
    return false;
}

/* Of what each id stands for. */
uint64_t ag__tokenizer_fingerprint(const ag_tokenizer *tokenizer);

#endif
