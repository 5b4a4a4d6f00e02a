/* Opening a data set: its examples, its hold-out, and the windows of both parts. */
#include "text/data/dataset.h"

#include "base/options.h"
#include "base/random.h"

#include <math.h>
#include <stdlib.h>

enum { DEFAULT_SEQ = 256, MAX_SEQ = 1 << 24, BLOCK_TOKENS = 4096, SHUFFLE_ROUNDS = 8 };

/* Where in an example its first and last targets are. Its first word is no one's target, so 0 is none. */
typedef struct example_scan {
    size_t start, first_target, last_target;
} example_scan;

static ag_status add_example(ag_dataset *dataset, example_scan scan) {
    dataset->info.longest_example = ag__max(dataset->info.longest_example, scan.last_target);
    if (scan.first_target == 0 || scan.first_target > dataset->seq) {
        dataset->info.n_dropped++;
        return AG_OK;
    }
    ag__example *example = AG__PUSH(&dataset->examples);
    if (!example) return AG__NO_MEMORY();
    *example = (ag__example){scan.start, ag__min(scan.last_target, dataset->seq) + 1};
    dataset->info.n_cut += scan.last_target > dataset->seq;
    dataset->info.n_examples++;
    return AG_OK;
}

static ag_status index_examples(ag_dataset *dataset) {
    const ag__tape *tape = &dataset->parts[AG__EXAMPLE_PART];
    example_scan    scan = {0};
    int32_t         block[BLOCK_TOKENS];
    for (size_t start = 0; start < tape->count; start += BLOCK_TOKENS) {
        size_t count = ag__min(BLOCK_TOKENS, tape->count - start);
        ag__tape_read(tape, start, count, block);
        for (size_t i = 0; i < count; i++) {
            if (block[i] & AG__STARTS_EXAMPLE && start + i > 0) {
                AG__TRY(add_example(dataset, scan));
                scan = (example_scan){.start = start + i};
            }
            if (block[i] & AG__TRAINED) scan.last_target = start + i - scan.start;
            if (scan.first_target == 0) scan.first_target = scan.last_target;
        }
    }
    return tape->count > 0 ? add_example(dataset, scan) : AG_OK;
}

/* floor(count (1 - fraction)), as in decimal arithmetic: 0.1 is a little more than a tenth in binary. */
static size_t kept_for_training(size_t count, double fraction) {
    return count - (size_t)ceil((double)count * fraction * (1 - 0x1p-50));
}

/* An epoch leaves one window's worth of text over, which gives its offset room to vary. */
static void hold_out(ag_dataset *dataset, double fraction) {
    size_t n_tokens = dataset->parts[AG__TEXT_PART].count, n_examples = dataset->examples.count,
           seq     = dataset->seq;
    size_t n_train = kept_for_training(n_tokens, fraction), n_val = n_tokens - n_train;
    dataset->n_train_tokens       = n_train;
    dataset->n_train_examples     = kept_for_training(n_examples, fraction);
    dataset->n_train_text_windows = n_train > seq ? ag__max(1, n_train / seq - 1) : 0;
    dataset->n_val_text_windows   = n_val > 1 ? ag__ceil_div(n_val - 1, seq) : 0;
    dataset->info.n_train_windows = dataset->n_train_text_windows + dataset->n_train_examples;
    dataset->info.n_val_windows   = dataset->n_val_text_windows + n_examples - dataset->n_train_examples;
}

static ag_status check_enough(const ag_dataset *dataset, double fraction) {
    const ag_dataset_info *info = &dataset->info;
    size_t n_tokens = dataset->parts[AG__TEXT_PART].count, n_val = n_tokens - dataset->n_train_tokens;
    bool   lacks_training = fraction < 1 && info->n_train_windows == 0;
    if (!lacks_training && (fraction == 0 || info->n_val_windows > 0)) return AG_OK;
    if (info->n_examples > 0)
        return AG__FAIL(AG_ERR_FILE, "too few examples: training needs 1, and all %zu are held out",
                        info->n_examples);
    if (info->n_dropped > 0)
        return AG__FAIL(AG_ERR_FILE, "none of the %zu examples has a reply within a window of %zu tokens",
                        info->n_dropped, dataset->seq);
    if (lacks_training)
        return AG__FAIL(
            AG_ERR_FILE,
            "too few tokens: training on a window of %zu needs %zu, and found %zu (%zu more are held out)",
            dataset->seq, dataset->seq + 1, dataset->n_train_tokens, n_val);
    return AG__FAIL(AG_ERR_FILE, "too few tokens: scoring the %s needs 2, and found %zu",
                    fraction < 1 ? "held-out part" : "text", n_val);
}

static void report_losses(const ag_dataset *dataset, double fraction, const ag__log *log) {
    const ag_dataset_info *info  = &dataset->info;
    size_t                 total = info->n_examples + info->n_dropped;
    if (info->n_cut > 0)
        ag__notice(log, "cut %zu of %zu examples short, at a window of %zu tokens", info->n_cut, total,
                   dataset->seq);
    if (info->n_dropped > 0)
        ag__notice(log, "dropped %zu of %zu examples, which have no reply within a window of %zu tokens",
                   info->n_dropped, total, dataset->seq);
    if (fraction < 1 && dataset->n_train_tokens > 0 && dataset->n_train_text_windows == 0)
        ag__notice(log, "left out the %zu tokens of running text, which do not fill a window",
                   dataset->n_train_tokens);
}

static ag_status fill(ag_dataset *dataset, const char *const *paths, size_t n_paths,
                      ag_dataset_options options) {
    ag_tokenizer *bytes = NULL;
    if (!options.tokenizer) {
        AG__TRY(ag_tokenizer_load(NULL, &bytes));
        options.tokenizer = bytes;
    }
    ag_status status = ag__dataset_read(dataset, paths, n_paths, &options);
    ag_tokenizer_destroy(bytes);
    AG__TRY(status);

    dataset->seq = options.seq ? options.seq : DEFAULT_SEQ;
    AG__TRY(index_examples(dataset));
    hold_out(dataset, options.val_fraction);
    status = check_enough(dataset, options.val_fraction);
    if (status != AG_OK)
        return AG__CONTEXT(status, "%s%s", paths[0], n_paths > 1 ? " and the other data" : "");
    report_losses(dataset, options.val_fraction, &(ag__log){options.log, options.log_user});
    return AG_OK;
}

ag_status ag_dataset_open(const char *const *paths, size_t n_paths, const ag_dataset_options *options,
                          ag_dataset **out) {
    *out = NULL;
    ag_dataset_options read;
    AG__TRY(ag__options_read(options, &read, sizeof read, "ag_dataset_options"));
    if (!(read.val_fraction >= 0 && read.val_fraction <= 1))
        return AG__FAIL(AG_ERR_INVALID, "val_fraction must be from 0 to 1");
    if (read.seq > MAX_SEQ) return AG__FAIL(AG_ERR_INVALID, "seq must be at most %d", MAX_SEQ);
    if (read.n_val_paths || read.columns || read.n_template_args ||
        (read.prompt_format && strcmp(read.prompt_format, "chat") == 0))
        return AG__FAIL(AG_ERR_UNSUPPORTED, "validation paths, columns, template arguments and prompts in "
                                            "the chat format are not supported");
    ag_dataset *dataset = calloc(1, sizeof *dataset);
    if (!dataset) return AG__NO_MEMORY();
    dataset->info.reader_version = 1;
    ag_status status             = fill(dataset, paths, n_paths, read);
    if (status == AG_OK)
        *out = dataset;
    else
        ag_dataset_destroy(dataset);
    return status;
}

void ag_dataset_destroy(ag_dataset *dataset) {
    if (!dataset) return;
    for (size_t part = 0; part < AG__N_PARTS; part++)
        ag__tape_free(&dataset->parts[part]);
    for (size_t i = 0; i < dataset->token_files.count; i++)
        ag__file_unmap(&dataset->token_files.items[i]);
    free(dataset->token_files.items);
    free(dataset->examples.items);
    free(dataset);
}

void ag_dataset_describe(const ag_dataset *dataset, ag_dataset_info *info) {
    ag__result_write(info, &dataset->info, sizeof dataset->info);
}

ag_status ag_dataset_save(const ag_dataset *dataset, const char *path) {
    return ag__token_file_write(path, dataset->parts, dataset->tokenizer);
}

/* The window over `length` words of a part: each but the last is a token, and has the next as its target. */
static void read_window(const ag_dataset *dataset, size_t part, size_t start, size_t length, int32_t *tokens,
                        int32_t *targets) {
    size_t count = length - 1;
    ag__tape_read(&dataset->parts[part], start, count, tokens);
    ag__tape_read(&dataset->parts[part], start + 1, count, targets);
    for (size_t i = 0; i < dataset->seq; i++) {
        bool is_trained = i < count && (part == AG__TEXT_PART || targets[i] & AG__TRAINED);
        tokens[i]       = i < count ? tokens[i] & ~AG__EXAMPLE_FLAGS : 0;
        targets[i]      = is_trained ? targets[i] & ~AG__EXAMPLE_FLAGS : AG_NO_TARGET;
    }
}

static void read_example(const ag_dataset *dataset, size_t index, int32_t *tokens, int32_t *targets) {
    const ag__example *example = &dataset->examples.items[index];
    read_window(dataset, AG__EXAMPLE_PART, example->start, example->length, tokens, targets);
}

/* A permutation of [0, count) that needs no table: a Feistel network over the next power of four,
 * applied again until its result is in range. */
static uint64_t shuffle(uint64_t index, uint64_t count, uint64_t key) {
    int half_bits = 2;
    while (half_bits < 32 && count > (uint64_t)1 << 2 * half_bits)
        half_bits++;
    uint64_t mask = ((uint64_t)1 << half_bits) - 1;
    do {
        uint64_t left = index >> half_bits, right = index & mask;
        for (uint64_t round = 0; round < SHUFFLE_ROUNDS; round++) {
            uint64_t mixed = left ^ (ag__hash_word(key + round, right) & mask);
            left           = right;
            right          = mixed;
        }
        index = left << half_bits | right;
    } while (index >= count);
    return index;
}

ag_status ag_dataset_train_windows(const ag_dataset *dataset, uint64_t seed, uint64_t first, size_t n_windows,
                                   int32_t *tokens, int32_t *targets) {
    size_t seq = dataset->seq, per_epoch = dataset->info.n_train_windows,
           n_text = dataset->n_train_text_windows;
    if (per_epoch == 0) return AG__FAIL(AG_ERR_INVALID, "all of the data set is held out");
    for (size_t i = 0; i < n_windows; i++, tokens += seq, targets += seq) {
        uint64_t epoch_key = ag__hash_word(seed, (first + i) / per_epoch);
        size_t   window    = shuffle((first + i) % per_epoch, per_epoch, epoch_key);
        if (window < n_text) {
            size_t offset = epoch_key % (dataset->n_train_tokens - n_text * seq);
            read_window(dataset, AG__TEXT_PART, offset + window * seq, seq + 1, tokens, targets);
        } else {
            read_example(dataset, window - n_text, tokens, targets);
        }
    }
    return AG_OK;
}

ag_status ag_dataset_val_windows(const ag_dataset *dataset, size_t first, size_t n_windows, int32_t *tokens,
                                 int32_t *targets) {
    size_t seq = dataset->seq, n_text = dataset->n_val_text_windows;
    if (ag__size_add(first, n_windows) > dataset->info.n_val_windows)
        return AG__FAIL(AG_ERR_INVALID, "%zu windows from %zu on pass the %zu that are held out", n_windows,
                        first, dataset->info.n_val_windows);
    for (size_t window = first; window < first + n_windows; window++, tokens += seq, targets += seq) {
        if (window < n_text) {
            size_t start  = dataset->n_train_tokens + window * seq;
            size_t length = ag__min(seq + 1, dataset->parts[AG__TEXT_PART].count - start);
            read_window(dataset, AG__TEXT_PART, start, length, tokens, targets);
        } else {
            read_example(dataset, dataset->n_train_examples + window - n_text, tokens, targets);
        }
    }
    return AG_OK;
}
