/* The windows of a data set: the shuffled order of training, and the held-out part. */
#include "base/random.h"
#include "text/data/dataset.h"

enum { SHUFFLE_ROUNDS = 8 };

typedef struct window {
    int32_t *tokens, *targets; /* [seq] */
    bool     is_rejected;      /* the rejected side of a preference pair is wanted */
} window;

/* Of `length` tokens, each but the last is an input, and has the next as its target. */
static void fill_window(const ag_dataset *dataset, const ag__token_store *store, size_t start, size_t length,
                        const window *w) {
    size_t count   = length > 0 ? length - 1 : 0;
    bool   is_text = store == &dataset->parts[AG__TEXT_PART];
    ag__token_store_read(store, start, count, w->tokens);
    ag__token_store_read(store, start + 1, count, w->targets);
    for (size_t i = 0; i < dataset->seq; i++) {
        bool is_trained = i < count && (is_text || w->targets[i] & AG__TRAINED);
        w->tokens[i]    = i < count ? w->tokens[i] & ~AG__EXAMPLE_FLAGS : 0;
        w->targets[i]   = is_trained ? w->targets[i] & ~AG__EXAMPLE_FLAGS : AG_NO_TARGET;
    }
}

static void read_text(const ag_dataset *dataset, size_t start, size_t length, const window *w) {
    fill_window(dataset, &dataset->parts[AG__TEXT_PART], start, w->is_rejected ? 0 : length, w);
}

static void read_example(const ag_dataset *dataset, size_t index, const window *w) {
    ag__example example = ag__example_at(&dataset->examples, index);
    if (w->is_rejected)
        fill_window(dataset, &dataset->rejected, example.rejected_start, example.rejected_length, w);
    else
        fill_window(dataset, &dataset->parts[AG__EXAMPLE_PART], example.start, example.length, w);
}

ag_status ag__dataset_check_files(const ag_dataset *dataset) {
    for (size_t i = 0; i < dataset->token_files.count; i++)
        AG__TRY(ag__mapping_check(&dataset->token_files.items[i]));
    return AG_OK;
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

/* The token files are checked before they are read, as a shortened one would raise SIGBUS, and again after.
 */
static ag_status read_train_windows(const ag_dataset *dataset, uint64_t seed, uint64_t first,
                                    size_t n_windows, window w) {
    size_t seq = dataset->seq, per_epoch = dataset->info.n_train_windows,
           n_text = dataset->n_train_text_windows;
    if (per_epoch == 0) return AG__FAIL(AG_ERR_INVALID, "all of the data set is held out");
    AG__TRY(ag__dataset_check_files(dataset));
    for (size_t i = 0; i < n_windows; i++, w.tokens += seq, w.targets += seq) {
        uint64_t epoch_key = ag__hash_word(seed, (first + i) / per_epoch);
        size_t   index     = shuffle((first + i) % per_epoch, per_epoch, epoch_key);
        if (index < n_text)
            read_text(dataset, epoch_key % (dataset->n_train_tokens - n_text * seq) + index * seq, seq + 1,
                      &w);
        else
            read_example(dataset, index - n_text, &w);
    }
    return ag__dataset_check_files(dataset);
}

static ag_status read_val_windows(const ag_dataset *dataset, size_t first, size_t n_windows, window w) {
    size_t seq = dataset->seq, n_text = dataset->n_val_text_windows;
    if (ag__size_add(first, n_windows) > dataset->info.n_val_windows)
        return AG__FAIL(AG_ERR_INVALID, "%zu windows from %zu on pass the %zu that are held out", n_windows,
                        first, dataset->info.n_val_windows);
    AG__TRY(ag__dataset_check_files(dataset));
    for (size_t index = first; index < first + n_windows; index++, w.tokens += seq, w.targets += seq) {
        size_t start = dataset->n_train_tokens + index * seq;
        if (index < n_text)
            read_text(dataset, start, ag__min(seq + 1, dataset->parts[AG__TEXT_PART].count - start), &w);
        else
            read_example(dataset, dataset->n_train_examples + index - n_text, &w);
    }
    return ag__dataset_check_files(dataset);
}

ag_status ag_dataset_train_windows(const ag_dataset *dataset, uint64_t seed, uint64_t first, size_t n_windows,
                                   int32_t *tokens, int32_t *targets) {
    return read_train_windows(dataset, seed, first, n_windows, (window){tokens, targets, false});
}

ag_status ag_dataset_val_windows(const ag_dataset *dataset, size_t first, size_t n_windows, int32_t *tokens,
                                 int32_t *targets) {
    return read_val_windows(dataset, first, n_windows, (window){tokens, targets, false});
}

ag_status ag_dataset_train_rejected(const ag_dataset *dataset, uint64_t seed, uint64_t first,
                                    size_t n_windows, int32_t *tokens, int32_t *targets) {
    return read_train_windows(dataset, seed, first, n_windows, (window){tokens, targets, true});
}

ag_status ag_dataset_val_rejected(const ag_dataset *dataset, size_t first, size_t n_windows, int32_t *tokens,
                                  int32_t *targets) {
    return read_val_windows(dataset, first, n_windows, (window){tokens, targets, true});
}
