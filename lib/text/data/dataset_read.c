/* Turns a corpus into a data set's tapes. */
#include "base/random.h"
#include "text/data/corpus.h"
#include "text/data/dataset.h"
#include "text/data/jsonl.h"
#include "text/tokenizer/encoder.h"

#include <stdlib.h>

typedef struct builder {
    ag_dataset *dataset;
    size_t      vocab_size;
    ag__encoder encoder;
    ag__ids     ids, undated_ids;
    uint64_t    hashes[AG__N_PARTS];
    const char *path;           /* of the file being read */
    bool        is_in_document; /* some of the current document is on the tape */
    bool        ends_line;      /* the last text on the tape does */
} builder;

static ag_status check_vocabulary(const builder *b) {
    for (size_t i = 0; i < b->ids.count; i++) {
        int32_t id = b->ids.items[i] & ~AG__EXAMPLE_FLAGS;
        if ((size_t)id >= b->vocab_size)
            return AG__FAIL(AG_ERR_FILE, "the %s gives the token %d, but the model's vocabulary has %zu ids",
                            b->encoder.tokenizer->is_bytes ? "text" : "tokenizer", id, b->vocab_size);
    }
    return AG_OK;
}

/* Moves b->ids to a tape. The fingerprint takes `hashed` for them. */
static ag_status commit(builder *b, size_t part, const ag__ids *hashed) {
    AG__TRY(check_vocabulary(b));
    b->hashes[part] = ag__hash_ids(b->hashes[part], hashed->items, hashed->count);
    return ag__tape_append(&b->dataset->parts[part], b->ids.items, b->ids.count);
}

/* Between documents goes the end-of-text token, or else a line end, and then the tokenizer's BOS. */
static ag_status separate_documents(builder *b) {
    const ag_tokenizer *tokenizer = b->encoder.tokenizer;
    if (tokenizer->end_of_text_id != AG__NO_TOKEN)
        AG__TRY(ag__ids_append(&b->ids, &tokenizer->end_of_text_id, 1));
    else if (!b->ends_line)
        AG__TRY(ag__encode(&b->encoder, ag__span_of("\n"), AG__TEXT_CONTINUES, &b->ids));
    return ag__ids_append(&b->ids, tokenizer->before.items, tokenizer->before.count);
}

static ag_status add_text(builder *b, ag__span text) {
    if (text.length == 0) return AG_OK;
    b->ids.count = 0;
    if (!b->is_in_document && b->dataset->parts[AG__TEXT_PART].count > 0) AG__TRY(separate_documents(b));
    AG__TRY(ag__encode(&b->encoder, text, b->is_in_document ? AG__TEXT_CONTINUES : AG__TEXT_STARTS, &b->ids));
    b->is_in_document = true;
    b->ends_line      = text.data[text.length - 1] == '\n';
    return commit(b, AG__TEXT_PART, &b->ids);
}

static ag_status take_text(void *user, ag__span text, size_t fresh, bool is_end, size_t *taken) {
    builder *b       = user;
    *taken           = is_end ? text.length : ag__last_cut(b->encoder.tokenizer, text, fresh);
    ag_status status = add_text(b, ag__span_slice(text, 0, *taken));
    return status == AG_OK ? AG_OK : AG__CONTEXT(status, "%s", b->path);
}

/* The prompt is encoded on its own, as generation will see it. */
static ag_status encode_completion(builder *b, const ag__row *row) {
    const ag_tokenizer *tokenizer = b->encoder.tokenizer;
    AG__TRY(ag__ids_append(&b->ids, tokenizer->before.items, tokenizer->before.count));
    AG__TRY(ag__encode(&b->encoder, row->prompt, AG__TEXT_STARTS, &b->ids));
    size_t first = b->ids.count;
    AG__TRY(ag__encode(&b->encoder, row->completion,
                       row->prompt.length ? AG__TEXT_CONTINUES : AG__TEXT_STARTS, &b->ids));
    if (tokenizer->end_of_text_id != AG__NO_TOKEN)
        AG__TRY(ag__ids_append(&b->ids, &tokenizer->end_of_text_id, 1));
    for (size_t i = first; i < b->ids.count; i++)
        b->ids.items[i] |= AG__TRAINED;
    return b->ids.count ? AG_OK : ag__ids_append(&b->ids, &(int32_t){0}, 1); /* to be counted as dropped */
}

/* Where the template prints today's date, the fingerprint takes a fixed one: a run must be able to
 * resume the next morning. */
static ag_status take_row(void *user, const ag__row *row) {
    builder *b        = user;
    bool     is_dated = false;
    b->is_in_document = false;
    b->ids.count = b->undated_ids.count = 0;
    if (row->kind == AG__TEXT_ROW) return add_text(b, row->text);
    if (row->kind == AG__PROMPT_ROW)
        AG__TRY(encode_completion(b, row));
    else
        AG__TRY(
            ag__chat_encode_example(&b->encoder, row->messages, row->n_messages, false, &is_dated, &b->ids));
    if (is_dated)
        AG__TRY(ag__chat_encode_example(&b->encoder, row->messages, row->n_messages, true, &is_dated,
                                        &b->undated_ids));
    if (b->ids.count > 0) b->ids.items[0] |= AG__STARTS_EXAMPLE;
    return commit(b, AG__EXAMPLE_PART, is_dated ? &b->undated_ids : &b->ids);
}

static ag_status agree_on_tokenizer(builder *b, uint64_t fingerprint) {
    if (b->dataset->tokenizer == 0) b->dataset->tokenizer = fingerprint;
    if (fingerprint == 0 || fingerprint == b->dataset->tokenizer) return AG_OK;
    return AG__FAIL(AG_ERR_FILE,
                    "%s: its tokens come from another tokenizer than the model's or the other files'",
                    b->path);
}

static ag_status add_token_file(builder *b) {
    ag__mapping *file = AG__PUSH(&b->dataset->token_files);
    if (!file) return AG__NO_MEMORY();
    AG__TRY(ag__file_map(b->path, file));
    ag__token_file contents;
    AG__TRY(ag__token_file_read(b->path, file, b->vocab_size, b->hashes, &contents));
    for (size_t part = 0; part < AG__N_PARTS; part++)
        if (contents.parts[part].count > 0)
            AG__TRY(ag__tape_splice(&b->dataset->parts[part], contents.parts[part]));
    return agree_on_tokenizer(b, contents.tokenizer);
}

/* With no tokenizer, a model may still learn from a token file that some tokenizer made. */
static ag_status add_files(builder *b, const ag__corpus *corpus) {
    uint64_t ours = ag__tokenizer_fingerprint(b->encoder.tokenizer);
    if (!b->encoder.tokenizer->is_bytes) b->dataset->tokenizer = ours;
    for (size_t i = 0; i < corpus->files.count; i++) {
        ag__file_kind kind = corpus->files.items[i].kind;
        b->path            = corpus->files.items[i].path;
        b->is_in_document  = false;
        if (kind == AG__TOKEN_FILE) {
            AG__TRY(add_token_file(b));
            continue;
        }
        AG__TRY(agree_on_tokenizer(b, ours));
        AG__TRY(kind == AG__JSONL_FILE ? ag__jsonl_read(b->path, take_row, b)
                                       : ag__stream_text(b->path, take_text, b));
    }
    for (size_t part = 0; part < AG__N_PARTS; part++)
        AG__TRY(ag__tape_finish(&b->dataset->parts[part]));
    return AG_OK;
}

ag_status ag__dataset_read(ag_dataset *dataset, const char *const *paths, size_t n_paths,
                           const ag_dataset_options *options) {
    size_t n_ids                           = options->tokenizer->vocab_size;
    dataset->parts[AG__TEXT_PART].width    = n_ids <= 1 << 8 ? 1 : n_ids <= 1 << 16 ? 2 : 4;
    dataset->parts[AG__EXAMPLE_PART].width = sizeof(int32_t);

    ag__corpus corpus = {0};
    builder    b = {dataset, ag__min(options->vocab_size ? options->vocab_size : n_ids, AG__STARTS_EXAMPLE),
                    .encoder = {.tokenizer = options->tokenizer}};
    ag_status  status = ag__corpus_list(&corpus, paths, n_paths, &(ag__log){options->log, options->log_user});
    if (status == AG_OK) status = add_files(&b, &corpus);
    dataset->info.n_files         = corpus.files.count;
    dataset->info.n_skipped_files = corpus.n_skipped;
    dataset->info.n_tokens    = dataset->parts[AG__TEXT_PART].count + dataset->parts[AG__EXAMPLE_PART].count;
    dataset->info.fingerprint = ag__hash_word(b.hashes[AG__TEXT_PART], b.hashes[AG__EXAMPLE_PART]);
    ag__corpus_free(&corpus);
    ag__encoder_free(&b.encoder);
    free(b.ids.items);
    free(b.undated_ids.items);
    return status;
}
