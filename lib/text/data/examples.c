/* Indexes a data set's examples, and divides the data into the part to train on and the held-out part. */
#include "text/data/dataset.h"

#include <math.h>
#include <stdlib.h>

enum {
    BLOCK_TOKENS       = 4096,
    EXAMPLE_INTS       = sizeof(ag__example) / sizeof(int32_t),
    MAX_COUNTED_LENGTH = 1 << 18
};

ag_status ag__example_append(ag__token_store *table, ag__example example) {
    int32_t ints[EXAMPLE_INTS];
    memcpy(ints, &example, sizeof example);
    return ag__token_store_append(table, ints, EXAMPLE_INTS);
}

ag__example ag__example_at(const ag__token_store *table, size_t index) {
    int32_t     ints[EXAMPLE_INTS];
    ag__example example;
    ag__token_store_read(table, index * EXAMPLE_INTS, EXAMPLE_INTS, ints);
    memcpy(&example, ints, sizeof example);
    return example;
}

static ag_status count_length(ag_dataset *dataset, size_t length) {
    dataset->info.longest_example = ag__max(dataset->info.longest_example, length);
    length                        = ag__min(length, MAX_COUNTED_LENGTH);
    while (dataset->length_counts.count <= length) {
        const size_t *count = AG__PUSH(&dataset->length_counts);
        if (!count) return AG__NO_MEMORY();
    }
    dataset->length_counts.items[length]++;
    return AG_OK;
}

size_t ag_dataset_length_quantile(const ag_dataset *dataset, double share) {
    size_t n_counted = dataset->info.n_examples + dataset->n_too_long, n_fitting = 0;
    for (size_t length = 0; length < ag__min(dataset->length_counts.count, MAX_COUNTED_LENGTH); length++) {
        n_fitting += dataset->length_counts.items[length];
        if (n_fitting > 0 && (double)n_fitting >= share * (double)n_counted * (1 - 0x1p-50)) return length;
    }
    return dataset->info.longest_example;
}

/* Where in an example its first and last targets are. Its first token is never a target, so 0 is none. */
typedef struct example_scan {
    size_t start, first_target, last_target;
} example_scan;

/* `next_pair` walks the table of pairs, which is in the same order as the examples. */
static ag_status add_example(ag_dataset *dataset, example_scan scan, size_t *next_pair) {
    ag__example example = {0};
    if (*next_pair * EXAMPLE_INTS < dataset->pairs.count)
        example = ag__example_at(&dataset->pairs, *next_pair);
    if (example.rejected_length > 0 && example.start == scan.start)
        ++*next_pair;
    else
        example = (ag__example){.start = scan.start};
    if (scan.first_target > 0) AG__TRY(count_length(dataset, scan.last_target));
    if (scan.first_target == 0 || scan.first_target > dataset->seq) {
        dataset->info.n_dropped++;
        dataset->n_too_long += scan.first_target > 0;
        return AG_OK;
    }
    example.length = (uint32_t)ag__min(scan.last_target, dataset->seq) + 1;
    if (example.rejected_length > 0) {
        dataset->n_paired_examples++;
        dataset->n_rejected_cut += example.rejected_length > dataset->seq + 1;
        dataset->longest_rejected = ag__max(dataset->longest_rejected, example.rejected_length - 1);
    }
    example.rejected_length = (uint32_t)ag__min(example.rejected_length, dataset->seq + 1);
    dataset->info.n_cut += scan.last_target > dataset->seq;
    dataset->info.n_examples++;
    dataset->n_train_examples += scan.start < dataset->val_starts[AG__EXAMPLE_PART];
    return ag__example_append(&dataset->examples, example);
}

static ag_status index_examples(ag_dataset *dataset, const ag__caller *caller) {
    const ag__token_store *store     = &dataset->parts[AG__EXAMPLE_PART];
    example_scan           scan      = {0};
    size_t                 next_pair = 0;
    int32_t                block[BLOCK_TOKENS];
    for (size_t start = 0; start < store->count; start += BLOCK_TOKENS) {
        size_t count = ag__min(BLOCK_TOKENS, store->count - start);
        AG__TRY(ag__check_cancelled(caller));
        ag__token_store_read(store, start, count, block);
        for (size_t i = 0; i < count; i++) {
            if (block[i] & AG__STARTS_EXAMPLE && start + i > 0) {
                AG__TRY(add_example(dataset, scan, &next_pair));
                scan = (example_scan){.start = start + i};
            }
            if (block[i] & AG__TRAINED) scan.last_target = start + i - scan.start;
            if (scan.first_target == 0) scan.first_target = scan.last_target;
        }
    }
    if (store->count > 0) AG__TRY(add_example(dataset, scan, &next_pair));
    return ag__token_store_finish(&dataset->examples);
}

/* floor(count (1 - fraction)), as in decimal arithmetic: 0.1 is a little more than a tenth in binary. */
static size_t kept_for_training(size_t count, double fraction) {
    return count - (size_t)ceil((double)count * fraction * (1 - 0x1p-50));
}

/* An epoch leaves one window's worth of text over, which gives its offset room to vary. */
static void hold_out(ag_dataset *dataset, double fraction) {
    size_t n_tokens = dataset->parts[AG__TEXT_PART].count, n_examples = dataset->info.n_examples,
           seq = dataset->seq;
    size_t n_train =
        dataset->has_val_data ? dataset->val_starts[AG__TEXT_PART] : kept_for_training(n_tokens, fraction);
    size_t n_val            = n_tokens - n_train;
    dataset->n_train_tokens = n_train;
    if (!dataset->has_val_data) dataset->n_train_examples = kept_for_training(n_examples, fraction);
    dataset->n_train_text_windows = n_train > seq ? ag__max(1, n_train / seq - 1) : 0;
    dataset->n_val_text_windows   = n_val > 1 ? ag__ceil_div(n_val - 1, seq) : 0;
    dataset->info.n_train_windows = dataset->n_train_text_windows + dataset->n_train_examples;
    dataset->info.n_val_windows   = dataset->n_val_text_windows + n_examples - dataset->n_train_examples;
}

static ag_status check_enough(const ag_dataset *dataset, double fraction) {
    const ag_dataset_info *info = &dataset->info;
    size_t n_tokens = dataset->parts[AG__TEXT_PART].count, n_val = n_tokens - dataset->n_train_tokens;
    bool   lacks_training = fraction < 1 && info->n_train_windows == 0;
    bool   wants_val      = fraction > 0 || dataset->has_val_data;
    if (!lacks_training && (!wants_val || info->n_val_windows > 0)) return AG_OK;
    if (!lacks_training && dataset->has_val_data)
        return AG__FAIL(AG_ERR_FILE,
                        "the validation data, %s, has nothing to score within a window of %zu tokens",
                        info->val_source, dataset->seq);
    if (info->n_examples > 0 && !dataset->has_val_data)
        return AG__FAIL(AG_ERR_FILE, "too few examples: training needs 1, and all %zu are held out",
                        info->n_examples);
    if (dataset->n_too_long > 0)
        return AG__FAIL(
            AG_ERR_FILE,
            "none of the %zu examples has a reply within a window of %zu tokens; --seq %zu fits them all",
            info->n_dropped, dataset->seq, info->longest_example);
    if (info->n_dropped > 0)
        return AG__FAIL(AG_ERR_FILE, "none of the %zu examples has a reply to train on", info->n_dropped);
    if (info->n_left_out > 0 && dataset->n_train_tokens == 0)
        return AG__FAIL(AG_ERR_FILE, "every row is marked as not to be trained");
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
        ag__notice(log, "cut %zu of %zu examples short, at a window of %zu tokens; --seq %zu fits them all",
                   info->n_cut, total, dataset->seq, info->longest_example);
    if (dataset->n_too_long > 0)
        ag__notice(
            log,
            "dropped %zu of %zu examples, which have no reply within a window of %zu tokens; --seq %zu "
            "fits them all",
            dataset->n_too_long, total, dataset->seq, info->longest_example);
    if (info->n_dropped > dataset->n_too_long)
        ag__notice(log, "dropped %zu of %zu examples, which have no reply to train on",
                   info->n_dropped - dataset->n_too_long, total);
    if (fraction < 1 && dataset->n_train_tokens > 0 && dataset->n_train_text_windows == 0)
        ag__notice(log, "left out the %zu tokens of running text, which do not fill a window",
                   dataset->n_train_tokens);
}

enum { TEXT_SEQ = 256, SEQ_MULTIPLE = 32 };

static size_t shortest_seq(const ag_dataset *dataset) {
    size_t seq = dataset->parts[AG__TEXT_PART].count ? TEXT_SEQ : 1;
    for (size_t i = 0; i < dataset->info.n_examples; i++) {
        ag__example example = ag__example_at(&dataset->examples, i);
        seq                 = ag__max(seq, ag__max(example.length, example.rejected_length) - 1);
    }
    return ag__min(ag__round_up(seq, SEQ_MULTIPLE), dataset->seq);
}

ag_status ag__dataset_divide(ag_dataset *dataset, double val_fraction, const char *name,
                             const ag__caller *caller) {
    AG__TRY(index_examples(dataset, caller));
    if (dataset->fits_seq) dataset->seq = shortest_seq(dataset);
    dataset->info.seq = dataset->seq;
    hold_out(dataset, val_fraction);
    ag_status status = check_enough(dataset, val_fraction);
    if (status != AG_OK) return AG__CONTEXT(status, "%s", name);
    report_losses(dataset, val_fraction, &caller->log);
    return AG_OK;
}
