#ifndef AG_MODEL_TOKENS_H
#define AG_MODEL_TOKENS_H

#include "model/model.h"

/* Kernels trust their ids, so each entry point checks them. `targets` and `n_targets` may be NULL. */
static inline ag_status ag__check_tokens(const ag_model *model, const int32_t *tokens, const int32_t *targets,
                                         size_t count, size_t *n_targets) {
    size_t vocab_size = model->graph->vocab_size, counted = 0;
    for (size_t i = 0; i < count; i++) {
        bool has_target   = targets && targets[i] != AG_NO_TARGET,
             is_bad_token = (size_t)tokens[i] >= vocab_size;
        if (is_bad_token || (has_target && (size_t)targets[i] >= vocab_size))
            return AG__FAIL(AG_ERR_INVALID, "%s %zu is %d, outside the vocabulary of %zu",
                            is_bad_token ? "token" : "target", i, is_bad_token ? tokens[i] : targets[i],
                            vocab_size);
        counted += has_target;
    }
    if (n_targets) *n_targets = counted;
    return AG_OK;
}

#endif
