/* Tokenizes files and rows into a data set's stores. */
#ifndef AG_TEXT_DATA_BUILDER_H
#define AG_TEXT_DATA_BUILDER_H

#include "text/data/corpus.h"
#include "text/data/dataset.h"
#include "text/tokenizer/encoder.h"

typedef struct ag__dataset_builder {
    ag_dataset       *dataset;
    ag__read_context *context;
    size_t            vocab_size;
    ag__encoder       encoder;
    ag__layout_reader layouts;
    cJSON            *template_args;
    bool is_format_default; /* neither the options nor the model's record chose the prompt format */

    ag__ids           ids, undated_ids;
    ag__chat_examples chat, undated_chat;
    uint64_t          hashes[AG__N_PARTS], rejected_hash;
    size_t            n_split_replies, n_lost_reasonings, n_untrained_texts, n_hidden_parts;

    const char *name;           /* of the file being read */
    bool        is_lone_text;   /* that file is all of its data, so it gets no BOS and no EOS */
    bool        is_in_document; /* some of the current document is in the store */
    bool        needs_end;      /* the store's last document has no end-of-text token */
    bool        ends_line;      /* the store's last text ends with a line end */
} ag__dataset_builder;

/* `options` has a tokenizer. The builder is to be freed even if this fails. */
ag_status ag__dataset_builder_start(ag__dataset_builder *b, ag_dataset *dataset,
                                    const ag_dataset_options *options, ag__read_context *context);
void      ag__dataset_builder_free(ag__dataset_builder *b);

/* Adds the files that have one use. */
ag_status ag__dataset_builder_add_files(ag__dataset_builder *b, const ag__corpus *corpus, unsigned use);
/* What is added after this is validation data. */
void ag__dataset_builder_start_validation(ag__dataset_builder *b);
/* Ends the writing, fills in the counts and the fingerprint, and logs what the user should know. */
ag_status ag__dataset_builder_finish(ag__dataset_builder *b);

/* Appends ids to a part. The fingerprint takes `hashed` in their place. */
ag_status ag__dataset_builder_commit(ag__dataset_builder *b, size_t part, const ag__ids *ids,
                                     const ag__ids *hashed);
/* Adds a piece of a document. Its last piece, which may be empty, has `is_end` set. */
ag_status ag__dataset_builder_add_text(ag__dataset_builder *b, ag__span text, bool is_end);

#endif
