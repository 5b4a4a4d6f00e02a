/* Opens a run's tokenizer and data, and warns where the model does not suit them. */
#include "run/run.h"

#include "model/weights.h"
#include <anegrad/generate.h>

#include "base/string.h"
#include "graph/adapter.h"
#include "text/tokenizer/tokenizer.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { WINDOWS_TO_INSPECT = 8, LONGEST_CHOSEN_SEQ = 16384 };

/* Rows this close, as a share of their length, give about the same logit whatever the layers below them
 * learn. The nearest row to <|im_end|> is at 0.014 in SmolLM2-135M, and at 0.136 in its instruct model. */
#define SAME_ROW_DISTANCE 0.05

ag_status ag__run_open_tokenizer(ag_run *run, const ag_run_options *options) {
    run->tokenizer = options->tokenizer ? NULL : options->data_options->tokenizer;
    if (run->tokenizer) return AG_OK;
    AG__TRY(options->tokenizer ? ag_tokenizer_load(options->tokenizer, &run->own_tokenizer)
                               : ag_tokenizer_load_for_adapter(run->model->folder, run->model->adapter.folder,
                                                               &run->own_tokenizer));
    run->tokenizer = run->own_tokenizer;
    size_t needed = ag_tokenizer_vocab_size(run->tokenizer), has = ag_model_vocab_size(run->model);
    if (!options->tokenizer || needed <= has) return AG_OK;
    return AG__FAIL(AG_ERR_FILE,
                    "%s has %zu tokens, but the model's vocab_size is %zu: set it to %zu in the config",
                    options->tokenizer, needed, has, needed);
}

/* ---- The data ---- */

static void pass_notice(void *user, const char *message) {
    const ag_run *run = user;
    if (run->log.write) run->log.write(run->log.user, message);
}

/* Unless a format is asked for, a run that resumes keeps the one that it began with. */
static ag_status choose_prompt_format(ag_run *run, const ag__run_origin *origin,
                                      ag_dataset_options *options) {
    const char *choice = options->recorded_prompt_format;
    if (!choice) choice = ag_tokenizer_prompt_format(run->tokenizer);
    if (!choice && run->settings.compares && run->tokenizer->chat.source) choice = "chat";
    if (origin->reader_version) choice = *origin->prompt_choice ? origin->prompt_choice : NULL;
    options->recorded_prompt_format = choice;
    if (options->prompt_format && strcmp(options->prompt_format, "auto") != 0)
        choice = options->prompt_format;
    run->settings.prompt_choice = choice ? ag__arena_string(&run->strings, choice, strlen(choice)) : NULL;
    return run->settings.prompt_choice || !choice ? AG_OK : AG__NO_MEMORY();
}

/* A run that resumes reads by the rules that it began with. */
static ag_status read_files(ag_run *run, const ag_run_options *given, const ag__run_origin *origin) {
    ag_dataset_options options = *given->data_options;
    options.size               = sizeof options;
    options.tokenizer          = run->tokenizer;
    options.vocab_size         = ag_model_vocab_size(run->model);
    options.seq                = run->settings.trainer.seq;
    options.val_fraction       = run->settings.val_fraction;
    options.log                = pass_notice;
    options.log_user           = run;
    options.is_cancelled       = ag__run_should_stop;
    if (origin->reader_version) options.reader_version = origin->reader_version;
    AG__TRY(choose_prompt_format(run, origin, &options));
    if (run->settings.compares && !given->trainer->seq) {
        options.seq = 0;
        options.max_seq =
            (size_t)fmin(ag_model_config_number(run->model, "max_position_embeddings", LONGEST_CHOSEN_SEQ),
                         LONGEST_CHOSEN_SEQ);
    }
    run->activity = "reading the data";
    AG__TRY(ag_dataset_open(given->data, given->n_data, &options, &run->own_dataset));
    run->dataset = run->own_dataset;
    return AG_OK;
}

static ag_status name_data(ag_run *run, const ag_run_options *options) {
    bool  has_more          = options->n_data > 1 || options->data_options->n_val_paths;
    char *name              = ag__format("%s%s", options->n_data ? options->data[0] : "the data set",
                            has_more ? ", with the rest of the data," : "");
    run->settings.data_name = name ? ag__arena_string(&run->strings, name, strlen(name)) : NULL;
    free(name);
    return run->settings.data_name ? AG_OK : AG__NO_MEMORY();
}

/* Token files can hold ids that the tokenizer knows nothing of, so a few windows are looked at. */
static ag_status warn_of_unused_vocabulary(const ag_run *run) {
    size_t used = ag_tokenizer_vocab_size(run->tokenizer), has = ag_model_vocab_size(run->model);
    size_t seq = run->settings.trainer.seq;
    if (2 * used > has) return AG_OK;
    int32_t *tokens = calloc(2 * seq, sizeof *tokens);
    if (!tokens) return AG__NO_MEMORY();
    bool is_unused = true;
    for (size_t i = 0; is_unused && i < WINDOWS_TO_INSPECT; i++) {
        is_unused = ag_dataset_train_windows(run->dataset, 0, i, 1, tokens, tokens + seq) == AG_OK;
        for (size_t t = 0; t < seq; t++)
            is_unused &= (size_t)tokens[t] < used;
    }
    free(tokens);
    if (is_unused)
        ag__notice(&run->log, "%s %zu of the model's %zu token ids, and the others only cost time: %s",
                   run->tokenizer->is_bytes ? "with no tokenizer each byte is a token, which uses"
                                            : "the tokenizer uses",
                   used, has,
                   run->model->is_loaded ? "give the model's own tokenizer with --tokenizer"
                   : run->tokenizer->is_bytes
                       ? "learn one with \"anegrad tokenizer train\" and give it with --tokenizer, or lower "
                         "vocab_size in the config"
                       : "lower vocab_size in the config");
    return AG_OK;
}

ag_status ag__run_open_data(ag_run *run, const ag_run_options *options, const ag__run_origin *origin) {
    run->dataset = options->dataset;
    if (options->n_data) AG__TRY(read_files(run, options, origin));
    if (!run->dataset) return AG_OK;
    run->data = (ag_dataset_info)AG_INIT(ag_dataset_info);
    ag_dataset_describe(run->dataset, &run->data);
    run->settings.trainer.seq = run->data.seq;
    if (!run->data.n_train_windows) return AG__FAIL(AG_ERR_INVALID, "all of the data set is held out");
    AG__TRY(name_data(run, options));
    return warn_of_unused_vocabulary(run);
}

/* ---- A turn-end token that cannot be learnt ---- */

/* Gives up as soon as the squared distance passes `limit`, which for most rows is within the first piece. */
static bool is_near(const ag__param *matrix, size_t row, const float *wanted, double limit) {
    float  piece[32];
    double sum = 0;
    for (size_t first = 0; first < matrix->cols && sum <= limit; first += AG__COUNT(piece)) {
        size_t count = ag__min(AG__COUNT(piece), matrix->cols - first);
        ag__param_values(matrix, row * matrix->cols + first, count, piece);
        for (size_t i = 0; i < count; i++)
            sum += ((double)piece[i] - wanted[first + i]) * ((double)piece[i] - wanted[first + i]);
    }
    return sum <= limit;
}

/* Rows past the tokenizer's ids count too: they take their share of the softmax. */
static size_t count_same_rows(const ag__param *head, size_t id) {
    float *wanted = calloc(head->cols, sizeof *wanted);
    if (!wanted) return 0;
    ag__param_values(head, id * head->cols, head->cols, wanted);
    double squares = 0;
    for (size_t i = 0; i < head->cols; i++)
        squares += (double)wanted[i] * wanted[i];
    size_t count = 0;
    for (size_t row = 0; row < head->rows; row++)
        count += row != id && is_near(head, row, wanted, SAME_ROW_DISTANCE * SAME_ROW_DISTANCE * squares);
    free(wanted);
    ag__param_release(head, 0, ag__param_size(head));
    return count;
}

/* A base model has never seen its chat tokens, and their rows in the head are all alike. While the head is
 * frozen, the model cannot prefer the one that ends a turn. */
void ag__run_check_turn_end(const ag_run *run) {
    const ag__graph *graph = run->model->graph;
    const ag__param *head  = ag__tied_embedding(graph);
    int32_t          id    = ag_tokenizer_turn_end_id(run->tokenizer);
    if (!head) head = ag__graph_param(graph, AG__HEAD_MODULE ".weight");
    bool is_adapted = ag__graph_param(graph, AG__HEAD_MODULE AG__LORA_B) ||
                      ag__graph_param(graph, AG__HEAD_MODULE ".weight" AG__COPY);
    if (!run->data.n_chats || !head || !head->data || head->trainable || is_adapted) return;
    if (id < 0 || (size_t)id >= head->rows) return;
    size_t n_same = count_same_rows(head, (size_t)id);
    if (!n_same) return;
    ag__span    token     = ag__token_bytes(run->tokenizer, id);
    const char *embedding = run->model->config.family.embedding_name, *dot = strrchr(embedding, '.');
    const char *head_name = graph->lora.rank || !graph->tied_param ? "," AG__HEAD_MODULE : "";
    ag__notice(
        &run->log,
        "warning: this run cannot teach the model to end its turn, so replies will end in junk. The "
        "frozen head's row for %.*s is untrained, and the same as %zu other%s. Adapt the embedding and "
        "the head too: %s%s%s",
        (int)token.length, token.data, n_same, n_same > 1 ? "s" : "",
        graph->lora.rank ? "--lora-targets " AG__ALL_LINEAR "," : "add to --train-only ",
        dot ? dot + 1 : embedding, head_name);
}
