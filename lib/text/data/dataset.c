/* Opening a data set: from paths, from text in memory, or from token ids. */
#include "base/options.h"
#include "text/data/builder.h"

#include <stdlib.h>

enum { DEFAULT_SEQ = 256, MAX_SEQ = 1 << 24, READER_VERSION = 2, BLOCK_TOKENS = 1 << 16 };

/* What the caller gave. One of `paths`, `memory` and `is_ids` is set. */
typedef struct source {
    const char        *name;
    const char *const *paths;
    size_t             n_paths;
    ag__span           memory;
    bool               is_ids;
    const int32_t     *ids;
    const uint8_t     *loss_mask;
    const size_t      *lengths;
    size_t             n_ids, n_examples;
} source;

/* ---- Token ids. ---- */

static ag_status add_id_range(ag__dataset_builder *b, const source *s, size_t start, size_t length) {
    bool is_example = s->n_examples > 0;
    for (size_t done = 0; done < length; done += b->ids.count) {
        b->ids.count = 0;
        AG__TRY(ag__ids_append(&b->ids, s->ids + start + done, ag__min(BLOCK_TOKENS, length - done)));
        for (size_t i = 0, at = start + done; i < b->ids.count; i++, at++) {
            if (s->ids[at] < 0 || (size_t)s->ids[at] >= b->vocab_size)
                return AG__FAIL(AG_ERR_INVALID, "ids[%zu] is %d, but the vocabulary has %zu ids", at,
                                s->ids[at], b->vocab_size);
            if (is_example && (!s->loss_mask || s->loss_mask[at])) b->ids.items[i] |= AG__TRAINED;
            if (is_example && at == start) b->ids.items[i] |= AG__STARTS_EXAMPLE;
        }
        AG__TRY(
            ag__dataset_builder_commit(b, is_example ? AG__EXAMPLE_PART : AG__TEXT_PART, &b->ids, &b->ids));
    }
    return AG_OK;
}

static ag_status add_ids(ag__dataset_builder *b, const source *s) {
    ag__token_store *text  = &b->dataset->parts[AG__TEXT_PART];
    size_t           total = 0;
    text->width            = ag__max(text->width, ag__token_width(b->vocab_size));
    if (s->n_examples == 0 && s->loss_mask)
        return AG__FAIL(AG_ERR_INVALID, "running text takes no loss mask");
    if (s->n_examples == 0) return add_id_range(b, s, 0, s->n_ids);
    for (size_t i = 0; i < s->n_examples; i++) {
        if (s->lengths[i] == 0) return AG__FAIL(AG_ERR_INVALID, "lengths[%zu] is 0", i);
        total = ag__size_add(total, s->lengths[i]);
    }
    if (total != s->n_ids)
        return AG__FAIL(AG_ERR_INVALID, "the lengths add up to %zu, but there are %zu ids", total, s->n_ids);
    for (size_t i = 0, start = 0; i < s->n_examples; start += s->lengths[i++])
        AG__TRY(add_id_range(b, s, start, s->lengths[i]));
    return AG_OK;
}

/* ---- Files. ---- */

/* A validation file may lie inside the training folder. */
static void keep_validation_apart(ag__corpus *corpus, size_t first_val, const ag__log *log) {
    ag__data_file *files = corpus->files.items;
    for (size_t val = first_val; val < corpus->files.count; val++)
        for (size_t i = 0; i < first_val && files[val].use == AG__VALIDATION_DATA; i++) {
            if (files[i].use != AG__MAIN_DATA || files[i].inode == 0 || files[i].inode != files[val].inode ||
                files[i].device != files[val].device)
                continue;
            if (files[i].folder_length > 0)
                files[i].use = AG__UNUSED;
            else
                ag__notice(log, "%s is both trained on and validation data", files[i].path);
        }
}

static ag_status list_files(ag__corpus *corpus, const source *s, const ag_dataset_options *options,
                            ag__read_context *context) {
    static const char *const splits[]    = {"train", "validation", "test", NULL};
    bool                     is_training = options->val_fraction < 1;
    int                      split       = is_training ? 0 : -1;
    AG__TRY(ag__options_choice("split", options->split, splits, &split));
    if (is_training && split != 0)
        return AG__FAIL(AG_ERR_INVALID, "the %s split is scored whole: it takes no val_fraction",
                        splits[split]);
    if (!is_training && options->n_val_paths > 0)
        return AG__FAIL(AG_ERR_INVALID, "with a val_fraction of 1 all is scored, so there are no val_paths");

    const ag__split_choice choice = {.split            = (ag__split)(split + 1),
                                     .takes_validation = is_training && options->n_val_paths == 0,
                                     .is_for_training  = is_training};
    if (s->memory.data) AG__TRY(ag__corpus_add_memory(corpus, s->name, s->memory, context));
    if (!s->memory.data && !s->is_ids)
        AG__TRY(ag__corpus_list(corpus, s->paths, s->n_paths, &choice, context));
    if (options->n_val_paths == 0) return AG_OK;
    size_t first_val = corpus->files.count;
    AG__TRY(ag__corpus_list(corpus, options->val_paths, options->n_val_paths,
                            &(ag__split_choice){.split = AG__VALIDATION_SPLIT, .is_validation = true},
                            context));
    keep_validation_apart(corpus, first_val, &context->caller.log);
    return AG_OK;
}

static char *share_of(const char *which, double share, const char *files) {
    return share == 1 ? ag__format("%s", files)
                      : ag__format("the %s %.3g%% of %s", which, 100 * share, files);
}

/* Words the sources of both parts, and logs them if the files did not simply all go one way. */
static ag_status describe_sources(ag_dataset *dataset, const ag__corpus *corpus, const source *s,
                                  double fraction, const ag__log *log) {
    ag__string words[AG__UNUSED + 1] = {0};
    size_t     counts[AG__UNUSED + 1];
    bool       failed = false;
    for (unsigned use = 0; use <= AG__UNUSED; use++) {
        counts[use] = ag__corpus_describe(corpus, use, &words[use]);
        failed |= words[use].failed;
    }
    const char *main = words[AG__MAIN_DATA].data ? words[AG__MAIN_DATA].data : s->name;
    const char *val  = words[AG__VALIDATION_DATA].data;
    if (val) fraction = 0;
    if (fraction < 1) dataset->train_source = share_of("first", 1 - fraction, main);
    if (fraction > 0 || val)
        dataset->val_source = val ? ag__format("%s", val) : share_of("last", fraction, main);
    failed |= (fraction < 1 && !dataset->train_source) || ((fraction > 0 || val) && !dataset->val_source);
    dataset->info.train_source = dataset->train_source;
    dataset->info.val_source   = dataset->val_source;
    if (!failed && (corpus->has_splits || val)) {
        if (fraction < 1) ag__notice(log, "training data: %s", dataset->train_source);
        if (dataset->val_source)
            ag__notice(log, "%s: %s", fraction < 1 ? "validation data" : "reading", dataset->val_source);
        if (counts[AG__UNUSED] > 0) ag__notice(log, "not used: %s", words[AG__UNUSED].data);
    }
    for (unsigned use = 0; use <= AG__UNUSED; use++)
        free(words[use].data);
    return failed ? AG__NO_MEMORY() : AG_OK;
}

/* ---- Any source. ---- */

static ag_status build(ag__dataset_builder *b, ag__corpus *corpus, const source *s,
                       const ag_dataset_options *options) {
    AG__TRY(list_files(corpus, s, options, b->context));
    AG__TRY(describe_sources(b->dataset, corpus, s, options->val_fraction, &b->context->caller.log));
    b->dataset->info.n_skipped_files = corpus->n_skipped;
    AG__TRY(ag__dataset_builder_add_files(b, corpus, AG__MAIN_DATA));
    if (s->is_ids) AG__TRY(add_ids(b, s));
    for (size_t i = 0; i < corpus->files.count && !b->dataset->has_val_data; i++)
        if (corpus->files.items[i].use == AG__VALIDATION_DATA) ag__dataset_builder_start_validation(b);
    if (b->dataset->has_val_data) AG__TRY(ag__dataset_builder_add_files(b, corpus, AG__VALIDATION_DATA));
    AG__TRY(ag__dataset_builder_finish(b));
    char     *name   = ag__format("%s%s", strcmp(s->name, "-") == 0 ? "standard input" : s->name,
                            s->n_paths > 1 ? " and the other data" : "");
    ag_status status = name ? ag__dataset_divide(b->dataset, options->val_fraction, name, &b->context->caller)
                            : AG__NO_MEMORY();
    free(name);
    return status;
}

static ag_status fill(ag_dataset *dataset, const source *s, ag_dataset_options options) {
    ag__read_context context = {.caller       = {{options.log, options.log_user}, options.is_cancelled},
                                .is_version_1 = options.reader_version == 1};
    ag_tokenizer    *own     = NULL;
    AG__TRY(ag__columns_parse(options.columns, &context.columns));
    if (!options.tokenizer)
        AG__TRY(ag_tokenizer_load(NULL, &own));
    else if (context.is_version_1)
        AG__TRY(ag__tokenizer_load_v1(options.tokenizer, &own));
    if (own) options.tokenizer = own;

    dataset->fits_seq            = !options.seq && options.max_seq;
    dataset->seq                 = options.seq         ? options.seq
                                   : dataset->fits_seq ? ag__min(options.max_seq, MAX_SEQ)
                                                       : DEFAULT_SEQ;
    dataset->info.reader_version = context.is_version_1 ? 1 : READER_VERSION;
    ag__dataset_builder builder;
    ag__corpus          corpus = {0};
    ag_status           status = ag__dataset_builder_start(&builder, dataset, &options, &context);
    if (status == AG_OK) status = build(&builder, &corpus, s, &options);
    ag__corpus_free(&corpus);
    ag__dataset_builder_free(&builder);
    ag_tokenizer_destroy(own);
    return status;
}

static ag_status check_options(const ag_dataset_options *options) {
    if (!(options->val_fraction >= 0 && options->val_fraction <= 1))
        return AG__FAIL(AG_ERR_INVALID, "val_fraction must be from 0 to 1");
    if (options->seq > MAX_SEQ) return AG__FAIL(AG_ERR_INVALID, "seq must be at most %d", MAX_SEQ);
    if (options->reader_version > READER_VERSION)
        return AG__FAIL(AG_ERR_UNSUPPORTED,
                        "the data is to be read by version %zu of the rules; anegrad %s has %d",
                        options->reader_version, ag_version(), READER_VERSION);
    if (options->reader_version == 1 &&
        (options->n_val_paths || options->columns || options->n_template_args))
        return AG__FAIL(AG_ERR_INVALID,
                        "a run that anegrad 0.1.0 began cannot take validation data, columns or "
                        "template arguments: start a new run for those");
    return AG_OK;
}

/* Reads the data again by the newest rules, to tell the user whether a new run would differ. */
static ag_status compare_with_newest(const ag_dataset *dataset, const source *s, ag_dataset_options options) {
    const ag__log log = {options.log, options.log_user};
    if (!log.write) return AG_OK;
    ag_dataset *newest     = calloc(1, sizeof *newest);
    options.reader_version = 0;
    options.log            = NULL;
    ag_status status       = newest ? fill(newest, s, options) : AG__NO_MEMORY();
    bool      is_same      = status == AG_OK && newest->info.fingerprint == dataset->info.fingerprint;
    ag_dataset_destroy(newest);
    if (status == AG_ERR_MEMORY || status == AG_ERR_CANCELLED) return status;
    if (!is_same)
        ag__notice(&log, "this run keeps the tokens that it began with, but a new run would read the data "
                         "differently; `anegrad data` shows how");
    return AG_OK;
}

static ag_status open_source(const source *s, const ag_dataset_options *given, ag_dataset **out) {
    *out = NULL;
    ag_dataset_options options;
    AG__TRY(ag__options_read(given, &options, sizeof options, "ag_dataset_options"));
    AG__TRY(check_options(&options));
    ag_dataset *dataset = calloc(1, sizeof *dataset);
    if (!dataset) return AG__NO_MEMORY();
    ag_status status = fill(dataset, s, options);
    if (status == AG_OK && options.reader_version == 1) status = compare_with_newest(dataset, s, options);
    if (status == AG_OK)
        *out = dataset;
    else
        ag_dataset_destroy(dataset);
    return status;
}

ag_status ag_dataset_open(const char *const *paths, size_t n_paths, const ag_dataset_options *options,
                          ag_dataset **out) {
    return open_source(&(source){n_paths > 0 ? paths[0] : "", paths, .n_paths = n_paths}, options, out);
}

ag_status ag_dataset_from_text(const char *name, const void *bytes, size_t size_bytes,
                               const ag_dataset_options *options, ag_dataset **out) {
    return open_source(&(source){name ? name : "the text", .memory = {bytes ? bytes : "", size_bytes}},
                       options, out);
}

ag_status ag_dataset_from_ids(const int32_t *ids, const uint8_t *loss_mask, size_t n_ids,
                              const size_t *lengths, size_t n_examples, const ag_dataset_options *options,
                              ag_dataset **out) {
    return open_source(&(source){"the ids", .is_ids = true, ids, loss_mask, lengths, n_ids, n_examples},
                       options, out);
}

void ag_dataset_destroy(ag_dataset *dataset) {
    if (!dataset) return;
    for (size_t part = 0; part < AG__N_PARTS; part++)
        ag__token_store_free(&dataset->parts[part]);
    ag__token_store_free(&dataset->rejected);
    ag__token_store_free(&dataset->pairs);
    ag__token_store_free(&dataset->examples);
    for (size_t i = 0; i < dataset->token_files.count; i++)
        ag__file_unmap(&dataset->token_files.items[i]);
    free(dataset->token_files.items);
    free(dataset->length_counts.items);
    free(dataset->train_source);
    free(dataset->val_source);
    free(dataset);
}

void ag_dataset_describe(const ag_dataset *dataset, ag_dataset_info *info) {
    ag__result_write(info, &dataset->info, sizeof dataset->info);
}

ag_status ag_dataset_save(const ag_dataset *dataset, const char *path) {
    AG__TRY(ag__dataset_check_files(dataset));
    return ag__token_file_write(path, dataset->parts, dataset->val_starts, dataset->tokenizer);
}
