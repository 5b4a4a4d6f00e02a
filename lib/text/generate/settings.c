#include "text/generate/settings.h"

#include "text/tokenizer/tokenizer.h"

const char *ag__generation_config_text(const ag_tokenizer *tokenizer) {
    const ag__kept_file *file = ag__tokenizer_file(tokenizer, AG__GENERATION_CONFIG_FILE);
    return file ? file->text : NULL;
}

ag_status ag__generation_config_parse(const char *text, cJSON **out) {
    const ag__json_source source = {AG__GENERATION_CONFIG_FILE, .allow_nul = true};
    if (!text) text = "{}";
    AG__TRY(ag__json_parse(&source, text, strlen(text), out));
    if (cJSON_IsObject(*out)) return AG_OK;
    cJSON_Delete(*out);
    *out = NULL;
    return AG__FAIL(AG_ERR_FILE, AG__GENERATION_CONFIG_FILE ": must hold a JSON object");
}

static ag_status read_sampling(const cJSON *settings, ag_sampler_options *options) {
    if (options->repetition_penalty == 0) {
        options->repetition_penalty = 1;
        AG__TRY(ag__json_number(settings, "repetition_penalty", &options->repetition_penalty));
        if (options->repetition_penalty <= 0)
            return AG__FAIL(AG_ERR_FILE, "\"repetition_penalty\" must be above 0");
    }
    if (options->min_p == 0) {
        AG__TRY(ag__json_number(settings, "min_p", &options->min_p));
        if (options->min_p < 0 || options->min_p > 1)
            return AG__FAIL(AG_ERR_FILE, "\"min_p\" must be from 0 to 1");
    }
    return AG_OK;
}

ag_status ag__sampling_defaults(ag_sampler_options *options) {
    cJSON *settings;
    AG__TRY(ag__generation_config_parse(ag__generation_config_text(options->tokenizer), &settings));
    ag_status status = read_sampling(settings, options);
    cJSON_Delete(settings);
    return status == AG_OK ? AG_OK : AG__CONTEXT(status, AG__GENERATION_CONFIG_FILE);
}

const char *ag_tokenizer_prompt_format(const ag_tokenizer *tokenizer) {
    cJSON      *settings;
    const char *text = tokenizer ? ag__generation_config_text(tokenizer) : NULL;
    if (!text || !strstr(text, AG__PROMPT_FORMAT_KEY) ||
        ag__generation_config_parse(text, &settings) != AG_OK)
        return NULL;
    const char *record = cJSON_GetStringValue(ag__json_get(settings, AG__PROMPT_FORMAT_KEY));
    const char *format = !record                       ? NULL
                         : strcmp(record, "chat") == 0 ? "chat"
                         : strcmp(record, "raw") == 0  ? "raw"
                                                       : NULL;
    cJSON_Delete(settings);
    return format;
}
