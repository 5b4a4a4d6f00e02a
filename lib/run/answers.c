/* Did training help? The model answers the last few held-out prompts greedily, before the run and after it.
 */
#include "run/run.h"

#include <anegrad/generate.h>

#include "base/options.h"
#include "text/answer.h"
#include "text/data/dataset.h"

enum { MOST_ANSWER_TOKENS = 128 };

/* Answers a held-out example, counted from the last, as far as its first reply goes. */
static ag_status answer(ag_run *run, size_t index) {
    size_t seq = run->settings.trainer.seq, n_prompt = 1;
    AG__TRY(ag_dataset_val_windows(run->dataset, run->data.n_val_windows - 1 - index, 1, run->tokens,
                                   run->targets));
    while (n_prompt < seq && run->targets[n_prompt - 1] == AG_NO_TARGET)
        n_prompt++;
    const int32_t *expected_ids = run->targets + n_prompt - 1;
    size_t         n_expected   = ag__reply_length(run->tokenizer, expected_ids, seq - n_prompt + 1);

    ag_generator_options options = AG_INIT(ag_generator_options);
    options.max_tokens           = ag__min(n_expected + AG__SPARE_ANSWER_TOKENS, MOST_ANSWER_TOKENS);
    options.should_stop          = ag__run_should_stop;
    options.should_stop_user     = run;
    ag_generator *generator      = NULL;
    ag_generation result         = AG_INIT(ag_generation);
    char         *prompt = NULL, *expected = NULL, *text = NULL;
    ag_status     status = ag_generator_create(run->model, run->tokenizer, &options, &generator);
    if (status == AG_OK) status = ag_generator_run(generator, run->tokens, n_prompt, &result);
    if (status == AG_OK) status = ag_tokenizer_decode(run->tokenizer, run->tokens, n_prompt, &prompt, NULL);
    if (status == AG_OK)
        status = ag_tokenizer_decode(run->tokenizer, expected_ids, n_expected, &expected, NULL);
    if (status == AG_OK)
        status = ag_tokenizer_decode(run->tokenizer, result.ids,
                                     ag__reply_length(run->tokenizer, result.ids, result.n_ids), &text, NULL);
    if (status == AG_OK && !run->wants_to_stop)
        ag__metrics_add_answer(&run->metrics, run->state.step, index, prompt, expected, text);
    ag_generator_destroy(generator);
    ag_free(text);
    ag_free(expected);
    ag_free(prompt);
    return status;
}

/* Answers are optional: if they fail, the run goes on without. */
void ag__run_answer(ag_run *run) {
    size_t count = ag__min(AG__KEPT_ANSWERS, run->data.n_examples - run->dataset->n_train_examples);
    if (!run->settings.compares || run->rank || !count) return;
    ag__run_work_on(run, "answering held-out prompts");
    for (size_t i = 0; i < count && !run->wants_to_stop; i++) {
        if (answer(run, i) == AG_OK || run->wants_to_stop) continue;
        ag__notice(&run->log, "the held-out prompts were not answered: %s", ag_last_error());
        return;
    }
}

int ag_run_read_answer(const ag_run *run, size_t index, ag_run_answer *out) {
    if (!run || index >= AG__KEPT_ANSWERS || !run->metrics.answers[index].prompt) return 0;
    const ag__answer *kept = &run->metrics.answers[index];
    ag_run_answer     read = {sizeof read, kept->prompt, kept->expected, kept->before, kept->after};
    ag__result_write(out, &read, sizeof read);
    return 1;
}
