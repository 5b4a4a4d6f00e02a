/* README.md, the model card of a fine-tuned model or adapter, with the metadata that the Hugging Face hub
 * reads. */
#include "run/run.h"

#include "base/file.h"
#include "base/string.h"

#include <stdlib.h>
#include <string.h>

/* An indented block, in which Markdown takes whatever the text holds as text. */
static void append_block(ag__string *card, const char *text) {
    char escaped[256];
    ag__string_printf(card, "\n    ");
    for (size_t length = strlen(text), taken; length > 0; text += taken, length -= taken) {
        taken = ag_escape(text, length, false, escaped, sizeof escaped);
        ag__string_printf(card, "%s", escaped);
    }
    ag__string_printf(card, "\n");
}

/* It names the data but quotes none of it, since a card is often published. */
static void append_card(ag__string *card, const ag_run *run) {
    const ag_model *model      = run->model;
    bool            is_adapter = model->graph->lora.rank != 0;
    ag__string_printf(card,
                      "---\nlibrary_name: %s\npipeline_tag: text-generation\ntags:\n- anegrad\n%s---\n\n",
                      is_adapter ? "peft" : "transformers", is_adapter ? "- lora\n" : "");
    if (is_adapter)
        ag__string_printf(card, "# A LoRA adapter of rank %zu\n", model->graph->lora.rank);
    else
        ag__string_printf(card, "# A fine-tuned model\n");
    if (model->folder) {
        ag__string_printf(card, "\nThe base model:\n");
        append_block(card, model->folder);
        if (is_adapter && model->graph->quantize)
            ag__string_printf(card, "\nIt was quantized on loading, with `--quantize %s`.\n",
                              ag__block_format_name(model->graph->quantize));
    }
    if (run->data.train_source) {
        ag__string_printf(card, "\nThe training data:\n");
        append_block(card, run->data.train_source);
    }
    ag__string_printf(
        card, "\n| Figure | Value |\n|---|---|\n| Training %s | %zu |\n| Steps | %zu, of %zu each |\n",
        run->data.n_examples ? "examples" : "windows", run->data.n_train_windows, run->saves.model_step,
        run->settings.step_windows);
    if (run->data.prompt_format) ag__string_printf(card, "| Prompt format | %s |\n", run->data.prompt_format);
    if (run->metrics.has_initial_loss)
        ag__string_printf(card, "| Held-out loss before | %s |\n",
                          ag__loss_text(run->metrics.initial_loss).text);
    if (run->val_tokens)
        ag__string_printf(card, "| Held-out loss after | %s |\n", ag__loss_text(run->val_loss).text);
    bool is_chat = run->data.prompt_format && strcmp(run->data.prompt_format, "chat") == 0;
    ag__string_printf(card, "\nTo try it:\n\n    anegrad %s %s\n\nIt was trained by anegrad %s%s\n",
                      is_chat ? "chat" : "generate --prompt TEXT",
                      is_adapter ? "--model BASE --adapter THIS_FOLDER" : "--model THIS_FOLDER", ag_version(),
                      run->settings.command ? ", with this command:" : ".");
    if (run->settings.command) append_block(card, run->settings.command);
}

void ag__run_write_card(ag_run *run) {
    if (!run->settings.compares || !run->saves.model_step || !ag__run_folder_is_held(&run->folder)) return;
    ag__string card = {0};
    append_card(&card, run);
    ag_status status =
        card.failed ? AG__NO_MEMORY()
                    : ag__file_write(ag__run_path(&run->folder, AG__RUN_CARD).text, card.data, card.length);
    if (status != AG_OK) ag__notice(&run->log, "%s", ag_last_error());
    free(card.data);
}
