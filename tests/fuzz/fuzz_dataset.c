/* Every window of a data set that opens has a target, and only ids of the vocabulary. FILE_NAME's
 * extension chooses the reader. */
#include "fuzz.h"

#include "support/text_fixtures.h"

#include <stdio.h>
#include <stdlib.h>

enum { SEQ = 24, VOCAB_SIZE = 1000 };

/* Returns whether the window has a target. */
static bool check_window(const int32_t *tokens, const int32_t *targets) {
    bool has_target = false;
    for (size_t i = 0; i < SEQ; i++) {
        if (tokens[i] < 0 || tokens[i] >= VOCAB_SIZE || targets[i] < AG_NO_TARGET || targets[i] >= VOCAB_SIZE)
            abort();
        has_target |= targets[i] != AG_NO_TARGET;
    }
    return has_target;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static ag_tokenizer *tokenizer;
    static const char   *path;
    if (!path) {
        path      = scratch_path(FILE_NAME);
        tokenizer = HAS_TOKENIZER ? load_tokenizer(write_chat_folder("chat", CHATML)) : NULL;
    }
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(data, 1, size, file) != size || fclose(file) != 0) abort();

    ag_dataset_options options = {
        .tokenizer = tokenizer, .vocab_size = VOCAB_SIZE, .seq = SEQ, .val_fraction = 1};
    options.prompt_format = size % 2 ? "chat" : NULL;
    options.columns       = size % 7 == 0 ? "prompt=q,completion=a,label=" : NULL;
    ag_dataset *dataset;
    if (open_data(path, options, &dataset) != AG_OK) return 0;
    for (size_t window = 0; window < describe(dataset).n_val_windows; window++) {
        int32_t tokens[SEQ], targets[SEQ];
        if (ag_dataset_val_windows(dataset, window, 1, tokens, targets) != AG_OK) abort();
        if (!check_window(tokens, targets)) abort();
        if (ag_dataset_val_rejected(dataset, window, 1, tokens, targets) != AG_OK) abort();
        check_window(tokens, targets);
    }
    ag_dataset_destroy(dataset);
    return 0;
}
