/* anegrad tokenizer train: learns a byte-level BPE. */
#include "cli.h"

#include <limits.h>
#include <unistd.h>

/* A model is of no use without the very tokenizer that it was trained with. */
static bool holds(const char *folder, const char *name) {
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX && access(path, F_OK) == 0;
}

int cli_tokenizer_train(const cli_call *call) {
    ag_tokenizer_train_options options = {sizeof options, .log = cli_log};
    cli_list                   data    = {0};
    const char                *out     = NULL;
    bool                       as_json = false;
    const cli_flag             flags[] = {
                    {"--data", "PATH", "Files and folders of text or rows.", .list = &data, .required = true},
                    {"--out", "DIR", "The folder to write tokenizer.json into.", .text = &out, .required = true},
                    {"--vocab-size", "N", "The number of tokens, with the 256 bytes and <|endoftext|>. Default: 4096.",
                     .size = &options.vocab_size, .min = 257, .max = 1 << 20},
                    CLI_JSON_FLAG(&as_json),
    };
    int exit_status;
    if (!cli_parse(call, flags, CLI_COUNT(flags), &exit_status)) return exit_status;
    if (holds(out, "model.safetensors") || holds(out, "model.safetensors.index.json") ||
        holds(out, "adapter_model.safetensors"))
        return cli_fail("%s holds a model, which a new tokenizer would ruin: choose another --out", out);
    if (ag_output_check(out, data.items, data.count) != AG_OK) return cli_fail("%s", ag_last_error());

    ag_tokenizer *tokenizer;
    ag_status     status = ag_tokenizer_train(data.items, data.count, &options, &tokenizer);
    if (status == AG_OK) status = ag_tokenizer_save(tokenizer, out);
    if (status == AG_OK && as_json) {
        cli_json json = cli_json_begin(stdout);
        cli_json_size(&json, "vocab_size", ag_tokenizer_vocab_size(tokenizer));
        cli_json_string(&json, "out", out);
        cli_json_end(&json);
    } else if (status == AG_OK) {
        printf("%s/tokenizer.json has %zu tokens\n", out, ag_tokenizer_vocab_size(tokenizer));
    }
    ag_tokenizer_destroy(tokenizer);
    return cli_exit_status(status);
}
