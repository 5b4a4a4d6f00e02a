/* Decides which files make up a saved model, and what the small ones hold. */
#include "export/saving.h"

#include "text/generate/settings.h"
#include "text/tokenizer/tokenizer.h"

#include <stdlib.h>

static ag_status add_json(ag__folder_save *files, const char *name, const cJSON *json) {
    ag__string text = {0};
    ag__json_append(&text, json, true);
    ag__string_append(&text, "\n", 1);
    ag_status status = text.failed ? AG__NO_MEMORY() : ag__folder_save_add(files, name, text.data);
    free(text.data);
    return status;
}

static ag_status add_tokenizer(ag__folder_save *files, const ag_tokenizer *tokenizer) {
    for (size_t i = 0; i < tokenizer->files.count; i++)
        AG__TRY(ag__folder_save_add(files, tokenizer->files.items[i].name, tokenizer->files.items[i].text));
    return AG_OK;
}

/* ---- Stop ids ---- */

static ag_status add_id(cJSON *ids, double id) {
    const cJSON *item;
    cJSON_ArrayForEach (item, ids) {
        if (item->valuedouble == id) return AG_OK;
    }
    return cJSON_AddItemToArray(ids, cJSON_CreateNumber(id)) ? AG_OK : AG__NO_MEMORY();
}

/* Makes "eos_token_id" a list of what it holds, then `ids`. With no ids at all it is left alone. */
static ag_status add_stop_ids(cJSON *json, const int32_t *ids, size_t n_ids) {
    if (n_ids == 0) return AG_OK;
    const cJSON *old  = ag__json_get(json, "eos_token_id");
    cJSON       *list = cJSON_IsArray(old) ? cJSON_Duplicate(old, true) : cJSON_CreateArray();
    ag_status status = !list ? AG__NO_MEMORY() : cJSON_IsNumber(old) ? add_id(list, old->valuedouble) : AG_OK;
    for (size_t i = 0; i < n_ids && status == AG_OK; i++)
        status = add_id(list, ids[i]);
    if (status == AG_OK) return ag__json_set(json, "eos_token_id", list);
    cJSON_Delete(list);
    return status;
}

static ag_status add_turn_end(cJSON *json, const ag__save_options *options) {
    if (!options->tokenizer) return AG_OK;
    const char *format = options->prompt_format;
    if (!format) format = ag_tokenizer_prompt_format(options->tokenizer);
    int32_t id = ag_tokenizer_turn_end_id(options->tokenizer);
    return add_stop_ids(json, &id, format && strcmp(format, "chat") == 0 && id >= 0);
}

/* transformers takes its stop ids from this file alone once it exists, so it must hold them all. */
static ag_status record_prompt_format(const ag__save_options *options, cJSON *settings) {
    size_t         n_ids;
    const int32_t *ids = ag_tokenizer_stop_ids(options->tokenizer, &n_ids);
    AG__TRY(add_stop_ids(settings, ids, n_ids));
    AG__TRY(add_turn_end(settings, options));
    cJSON_DeleteItemFromObjectCaseSensitive(settings, "_from_model_config");
    return ag__json_set(settings, AG__PROMPT_FORMAT_KEY, cJSON_CreateString(options->prompt_format));
}

/* ---- The files ---- */

/* The tokenizer's goes before the model's, since its ids are the ones in use. */
static ag_status add_generation_config(ag__saving *saving) {
    const ag__save_options *options = &saving->options;
    const char             *text = options->tokenizer ? ag__generation_config_text(options->tokenizer) : NULL;
    if (!options->tokenizer || !options->prompt_format) {
        if (!text && !saving->format->is_adapter) text = saving->model->generation_config;
        return text ? ag__folder_save_add(&saving->files, AG__GENERATION_CONFIG_FILE, text) : AG_OK;
    }
    cJSON *settings;
    AG__TRY(ag__generation_config_parse(text ? text : saving->model->generation_config, &settings));
    ag_status status = record_prompt_format(options, settings);
    if (status == AG_OK) status = add_json(&saving->files, AG__GENERATION_CONFIG_FILE, settings);
    cJSON_Delete(settings);
    return status;
}

static ag_status add_config(ag__saving *saving) {
    cJSON    *config;
    ag_status status = saving->format->make_config(saving, &config);
    if (status == AG_OK && !saving->format->is_adapter) status = add_turn_end(config, &saving->options);
    if (status == AG_OK) status = add_json(&saving->files, saving->format->config_name, config);
    cJSON_Delete(config);
    return status;
}

ag_status ag__saving_plan(ag__saving *saving, const char *folder) {
    const ag__save_options *options = &saving->options;
    if (!saving->model || !folder) return AG__FAIL(AG_ERR_INVALID, "the model or the folder is NULL");
    saving->files = (ag__folder_save){folder, .kinds = options->tokenizer ? AG__MODEL_FILES : 0,
                                      .overwrites = options->replaces, .sets_aside = options->replaces,
                                      .log = &saving->model->device->log};
    if (options->tokenizer) AG__TRY(add_tokenizer(&saving->files, options->tokenizer));
    AG__TRY(add_generation_config(saving));
    AG__TRY(add_config(saving));
    for (const char *const *extra = options->extra_files; extra && *extra; extra += 2)
        AG__TRY(ag__folder_save_add(&saving->files, extra[0], extra[1]));
    return ag__folder_save_add(&saving->files, saving->format->weights_name, NULL);
}

ag_status ag__saving_write(ag__saving *saving) {
    AG__TRY(ag__runtime_finish_update(saving->model->runtime));
    AG__TRY(ag__model_check_files(saving->model));
    AG__TRY(ag__folder_save_begin(&saving->files));
    const char *path = ag__folder_save_path(&saving->files, saving->format->weights_name);
    AG__TRY(path ? saving->format->write_weights(saving, path) : AG__NO_MEMORY());
    AG__TRY(ag__model_check_files(saving->model));
    return ag__folder_save_commit(&saving->files);
}

void ag__saving_end(ag__saving *saving) {
    ag__writer_discard(&saving->writer);
    ag__folder_save_end(&saving->files);
    free(saving->merged.items);
}

/* ---- The calls ---- */

static ag__saving saving_of(const ag_model *model, const ag__save_options *options) {
    bool has_adapter = model && model->graph->lora.rank;
    return (ag__saving){model, has_adapter ? &ag__peft_format : &ag__transformers_format, AG__F32,
                        .options = *options};
}

ag_status ag__save(const ag_model *model, const char *folder, const ag__save_options *options) {
    ag__saving saving = saving_of(model, options);
    ag_status  status = ag__saving_plan(&saving, folder);
    if (status == AG_OK) status = ag__saving_write(&saving);
    ag__saving_end(&saving);
    return status;
}

ag_status ag__save_check(const ag_model *model, const char *folder, const ag__save_options *options) {
    ag__saving saving = saving_of(model, options);
    ag_status  status = ag__saving_plan(&saving, folder);
    if (status == AG_OK) status = ag__folder_save_check(&saving.files);
    ag__saving_end(&saving);
    return status;
}

ag_status ag_model_save(const ag_model *model, const char *folder) {
    return ag__save(model, folder, &(ag__save_options){.replaces = true});
}

ag_status ag_tokenizer_save(const ag_tokenizer *tokenizer, const char *folder) {
    if (!tokenizer || !folder) return AG__FAIL(AG_ERR_INVALID, "the tokenizer or the folder is NULL");
    ag__folder_save files  = {folder, .kinds = AG__TOKENIZER_FILES, .overwrites = true};
    ag_status       status = add_tokenizer(&files, tokenizer);
    if (status == AG_OK) status = ag__folder_save_begin(&files);
    if (status == AG_OK) status = ag__folder_save_commit(&files);
    ag__folder_save_end(&files);
    return status;
}
