/* anegrad data: counts a data set, shows one window with its trained tokens marked, and saves a token file.
 */
#include "data_flags.h"

#include <stdlib.h>

/* One window, with its last target after its tokens. */
typedef struct preview {
    int32_t *ids, *trained; /* trained is 1 for a token that is a target, else 0 */
    size_t   count;
    char    *text;
    size_t   length;
} preview;

/* Decodes from the start each time, because a token's text may depend on its place. */
static ag_status mark_runs(const ag_tokenizer *tokenizer, const preview *p, FILE *stream) {
    for (size_t end = 1, done = 0; end <= p->count; end++) {
        if (end < p->count && p->trained[end] == p->trained[end - 1]) continue;
        char     *text;
        size_t    length;
        ag_status status = ag_tokenizer_decode(tokenizer, p->ids, end, &text, &length);
        if (status != AG_OK) return status;
        fputs(p->trained[end - 1] ? "\u27e6" : "", stream);
        if (length > done) fwrite(text + done, 1, length - done, stream);
        fputs(p->trained[end - 1] ? "\u27e7" : "", stream);
        done = length;
        ag_free(text);
    }
    return AG_OK;
}

static int make_preview(const ag_dataset *dataset, const ag_tokenizer *tokenizer, size_t seq, size_t window,
                        preview *p) {
    p->ids     = calloc(seq + 1, sizeof *p->ids);
    p->trained = calloc(seq + 1, sizeof *p->trained);
    if (!p->ids || !p->trained) return cli_fail("out of memory");
    ag_status status = ag_dataset_val_windows(dataset, window, 1, p->ids, p->trained + 1);
    if (status != AG_OK) return cli_exit_status(status);
    for (size_t i = 1; i <= seq; i++) {
        int32_t target = p->trained[i];
        p->trained[i]  = target != AG_NO_TARGET;
        if (target == AG_NO_TARGET) continue;
        p->ids[i] = target;
        p->count  = i + 1;
    }
    FILE *stream = open_memstream(&p->text, &p->length);
    if (!stream) return cli_fail("out of memory");
    status = mark_runs(tokenizer, p, stream);
    return fclose(stream) == 0 ? cli_exit_status(status) : cli_fail("out of memory");
}

/* The spread of the examples' lengths. Each is the --seq that leaves that share of them uncut. */
static const struct {
    const char *key, *label;
    double      share;
} quantiles[] = {{"min", "shortest", 0},
                 {"p50", "median", 0.5},
                 {"p90", "90% within", 0.9},
                 {"p99", "99% within", 0.99},
                 {"max", "longest", 1}};

static void print_json(const ag_dataset *dataset, const ag_dataset_info *info, const preview *p) {
    cli_json json = cli_json_begin(stdout);
    cli_json_size(&json, "files", info->n_files);
    cli_json_size(&json, "skipped_files", info->n_skipped_files);
    cli_json_size(&json, "tokens", info->n_tokens);
    cli_json_size(&json, "windows", info->n_val_windows);
    cli_json_size(&json, "examples", info->n_examples);
    cli_json_size(&json, "cut", info->n_cut);
    cli_json_size(&json, "dropped", info->n_dropped);
    cli_json_size(&json, "left_out", info->n_left_out);
    cli_json_size(&json, "pairs", info->n_pairs);
    cli_json_string(&json, "prompt_format", info->prompt_format);
    cli_json_open(&json, "lengths", '{');
    for (size_t i = 0; i < CLI_COUNT(quantiles); i++)
        cli_json_size(&json, quantiles[i].key, ag_dataset_length_quantile(dataset, quantiles[i].share));
    cli_json_close(&json, '}');
    cli_json_text(&json, "preview", p->text, p->length);
    cli_json_ids(&json, "ids", p->ids, p->count);
    cli_json_ids(&json, "trained", p->trained, p->count);
    cli_json_end(&json);
}

static void print_counts(const ag_dataset *dataset, const ag_dataset_info *info, size_t seq) {
    printf("files     %zu read, %zu skipped\n", info->n_files, info->n_skipped_files);
    printf("tokens    %zu\n", info->n_tokens);
    printf("windows   %zu, of %zu tokens\n", info->n_val_windows, seq);
    if (info->n_examples + info->n_dropped == 0) return;
    printf("examples  %zu, of which %zu cut short; %zu more dropped\n", info->n_examples, info->n_cut,
           info->n_dropped);
    if (info->n_pairs > 0) printf("pairs     %zu, shown with the chosen reply\n", info->n_pairs);
    for (size_t i = 0; i < CLI_COUNT(quantiles); i++)
        printf("%s%s %zu", i == 0 ? "lengths   " : ", ", quantiles[i].label,
               ag_dataset_length_quantile(dataset, quantiles[i].share));
    putchar('\n');
}

/* Examples follow the windows of running text. */
static int report(const ag_dataset *dataset, const ag_dataset_options *options, size_t number, bool as_json) {
    ag_dataset_info info = AG_INIT(ag_dataset_info);
    ag_dataset_describe(dataset, &info);
    size_t count = info.n_examples ? info.n_examples : info.n_val_windows;
    if (number > count) return cli_fail("--example is %zu, but there are only %zu", number, count);
    preview p = {0};
    int     exit_status =
        make_preview(dataset, options->tokenizer, options->seq, info.n_val_windows - count + number - 1, &p);
    if (exit_status == CLI_DONE && as_json) print_json(dataset, &info, &p);
    if (exit_status == CLI_DONE && !as_json) {
        print_counts(dataset, &info, options->seq);
        printf("\n%s %zu, with the trained tokens in \u27e6 \u27e7:\n\n",
               info.n_examples ? "Example" : "Window", number);
        cli_write(stdout, p.text, p.length);
        putchar('\n');
    }
    free(p.ids);
    free(p.trained);
    free(p.text);
    return exit_status;
}

static ag_status save(const ag_dataset *dataset, const char *path) {
    ag_dataset_info info = AG_INIT(ag_dataset_info);
    ag_dataset_describe(dataset, &info);
    if (info.n_pairs > 0) cli_log(NULL, "the token file holds the chosen replies, and not the rejected ones");
    return ag_dataset_save(dataset, path);
}

int cli_data(const cli_call *call) {
    ag_dataset_options options = {sizeof options, .seq = 256, .val_fraction = 1, .log = cli_log};
    cli_data_flags     data    = {.split = "train"};
    const char        *model = NULL, *adapter = NULL, *out = NULL;
    size_t             number  = 1;
    bool               as_json = false;
    const cli_flag     flags[] = {
            CLI_DATA_FLAGS(&data, true),
            CLI_SPLIT_FLAG(&data, "train"),
            {"--model", "PATH", "The model whose tokenizer to use. Default: the adapter's base, or else bytes.",
             .text = &model},
            {"--tokenizer", "PATH", "The same, for a tokenizer.json or its folder.", .text = &model},
            {"--adapter", "DIR", "An adapter, whose tokenizer and prompt format then count.", .text = &adapter},
            {"--seq", "N", "Tokens in a window. Default: 256.", .size = &options.seq, .min = 1, .max = 1 << 24},
            {"--example", "N", "Which example or window to show. Default: 1.", .size = &number, .min = 1},
            {"--out", "FILE", "Write the tokens as one file, which opens with no tokenizing.", .text = &out},
            CLI_JSON_FLAG(&as_json),
    };
    int exit_status;
    if (!cli_parse(call, flags, CLI_COUNT(flags), &exit_status)) return exit_status;
    cli_data_flags_apply(&data, &options);

    /* An adapter may have all the tokenizer's files itself, so a base that is gone is no error. */
    char *base = NULL;
    if (adapter && !model && ag_adapter_find_base(adapter, &base) != AG_OK)
        cli_print(stderr, "anegrad: %s; without --model, only the adapter's own tokenizer files are read\n",
                  ag_last_error());
    if (base) model = base;
    if (out && (ag_output_check(out, data.paths.items, data.paths.count) != AG_OK ||
                ag_output_check(out, (const char *[]){model, adapter}, 2) != AG_OK)) {
        exit_status = cli_usage_error(call, "%s", ag_last_error());
        ag_free(base);
        return exit_status;
    }

    ag_tokenizer *tokenizer;
    ag_dataset   *dataset = NULL;
    ag_status     status  = ag_tokenizer_load_for_adapter(model, adapter, &tokenizer);
    options.tokenizer     = tokenizer;
    options.vocab_size = model || adapter ? 0 : INT32_MAX; /* with no model, a token file may hold any id */
    if (status == AG_OK) status = ag_dataset_open(data.paths.items, data.paths.count, &options, &dataset);
    if (status == AG_OK && out) status = save(dataset, out);
    exit_status = status == AG_OK ? report(dataset, &options, number, as_json) : cli_exit_status(status);
    ag_dataset_destroy(dataset);
    ag_tokenizer_destroy(tokenizer);
    ag_free(base);
    return exit_status;
}
