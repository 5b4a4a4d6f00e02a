/* Trains a byte-level BPE: counts a corpus's words, learns merges and writes them as a tokenizer.json. */
#include "base/json.h"
#include "base/options.h"
#include "text/data/corpus.h"
#include "text/tokenizer/bpe_learn.h"
#include "text/tokenizer/encoder.h"

#include <stdlib.h>

#define END_OF_TEXT "<|endoftext|>"
#define BYTE_LEVEL \
    "{\"type\": \"ByteLevel\", \"add_prefix_space\": false, \"trim_offsets\": true, \"use_regex\": true}"

/* The limits on words bound the memory: past them a word is rare, or is no word. */
enum { DEFAULT_VOCAB_SIZE = 4096, MIN_VOCAB_SIZE = 257, MAX_WORD_BYTES = 256, MAX_DISTINCT_BYTES = 32 << 20 };

typedef struct counter {
    const ag_tokenizer *splitter; /* the tokenizer to be, with no merges yet */
    ag__matcher         matcher;
    ag__dictionary      words;
    size_t              distinct_bytes;
} counter;

static void append_token(ag__string *json, const ag__learned_bpe *learned, size_t id) {
    ag__string spelling = {0};
    ag__byte_level_spell(&spelling, learned->tokens.entries.items[id].text);
    ag__json_append_string(json, spelling.data, spelling.length);
    json->failed |= spelling.failed;
    free(spelling.data);
}

static ag_status write_json(const ag__learned_bpe *learned, char **text) {
    size_t     n_tokens = learned->tokens.entries.count;
    ag__string json     = {0};
    ag__string_printf(
        &json,
        "{\n  \"version\": \"1.0\",\n  \"truncation\": null,\n  \"padding\": null,\n"
        "  \"added_tokens\": [\n    {\"id\": %zu, \"content\": \"" END_OF_TEXT "\", \"single_word\": false, "
        "\"lstrip\": false, \"rstrip\": false, \"normalized\": false, \"special\": true}\n  ],\n"
        "  \"normalizer\": null,\n  \"pre_tokenizer\": " BYTE_LEVEL ",\n"
        "  \"post_processor\": null,\n  \"decoder\": " BYTE_LEVEL ",\n"
        "  \"model\": {\n    \"type\": \"BPE\",\n    \"vocab\": {\n      ",
        n_tokens);
    for (size_t id = 0; id < n_tokens; id++) {
        append_token(&json, learned, id);
        ag__string_printf(&json, ": %zu,\n      ", id);
    }
    ag__string_printf(&json, "\"" END_OF_TEXT "\": %zu\n    },\n    \"merges\": [", n_tokens);
    for (size_t i = 0; i < learned->merges.count; i += 2) {
        ag__string_printf(&json, "%s\n      [", i > 0 ? "," : "");
        append_token(&json, learned, (size_t)learned->merges.items[i]);
        ag__string_printf(&json, ", ");
        append_token(&json, learned, (size_t)learned->merges.items[i + 1]);
        ag__string_printf(&json, "]");
    }
    ag__string_printf(&json, "\n    ]\n  }\n}\n");
    return ag__string_finish(&json, text);
}

static ag_status learn_tokenizer(const ag__dictionary *words, size_t vocab_size, ag_tokenizer **out) {
    ag__learned_bpe learned = {0};
    char           *json;
    ag_status       status = ag__bpe_learn(words, vocab_size - 1, &learned);
    if (status == AG_OK) status = write_json(&learned, &json);
    ag__dictionary_free(&learned.tokens);
    free(learned.merges.items);
    AG__TRY(status);
    return ag__tokenizer_from_json("the trained tokenizer", json, out);
}

static ag_status count_word(void *user, ag__span word) {
    counter *c = user;
    if (word.length > MAX_WORD_BYTES) return AG_OK;
    bool       has_room = c->distinct_bytes < MAX_DISTINCT_BYTES;
    ag__entry *entry =
        has_room ? ag__dictionary_insert(&c->words, word) : ag__dictionary_find(&c->words, word);
    if (entry && entry->value++ == 0) c->distinct_bytes += word.length;
    return entry || !has_room ? AG_OK : AG__NO_MEMORY();
}

static ag_status count_text(counter *c, ag__span text) {
    for (size_t start = 0, end; start < text.length; start = end + strlen(END_OF_TEXT)) {
        end = ag__min(ag__span_find(text, start, ag__span_of(END_OF_TEXT)), text.length);
        AG__TRY(ag__split_words(c->splitter->patterns, c->splitter->n_patterns, &c->matcher,
                                ag__span_slice(text, start, end), count_word, c));
    }
    return AG_OK;
}

static ag_status take_text(void *user, ag__span text, size_t fresh, bool is_end, size_t *taken) {
    counter *c = user;
    *taken     = is_end ? text.length : ag__last_cut(c->splitter, text, fresh);
    return count_text(c, ag__span_slice(text, 0, *taken));
}

static ag_status take_row(void *user, const ag__row *row) {
    AG__TRY(count_text(user, row->text));
    const cJSON *message;
    cJSON_ArrayForEach (message, row->chats[AG__CHOSEN_REPLY].messages) {
        const char *content = cJSON_GetStringValue(ag__json_get(message, "content"));
        if (content) AG__TRY(count_text(user, ag__span_of(content)));
    }
    return count_text(user, row->completions[AG__CHOSEN_REPLY]);
}

static ag_status count_corpus(counter *c, const ag__corpus *corpus, ag__read_context *context) {
    for (size_t i = 0; i < corpus->files.count; i++) {
        ag__data_file *file = &corpus->files.items[i];
        if (file->use == AG__UNUSED) continue;
        if (file->kind == AG__TOKEN_FILE)
            return AG__FAIL(AG_ERR_FILE, "%s: a tokenizer learns from text, and this is a token file",
                            file->path);
        ag__layout_reader layouts = {&context->columns, .has_chat_prompts = true,
                                     .has_chat_instructions = true};
        ag_status         status  = file->kind == AG__TEXT_FILE
                                        ? ag__data_file_read_text(file, &context->caller, take_text, c)
                                        : ag__data_file_read_rows(file, &context->caller, &layouts, take_row, c);
        ag__layout_reader_free(&layouts);
        AG__TRY(status);
    }
    if (c->words.entries.count > 0) return AG_OK;
    return AG__FAIL(AG_ERR_FILE, "%s: there are no words to learn from", corpus->files.items[0].path);
}

ag_status ag_tokenizer_train(const char *const *paths, size_t n_paths,
                             const ag_tokenizer_train_options *options, ag_tokenizer **out) {
    *out = NULL;
    ag_tokenizer_train_options read;
    AG__TRY(ag__options_read(options, &read, sizeof read, "ag_tokenizer_train_options"));
    size_t vocab_size = read.vocab_size ? read.vocab_size : DEFAULT_VOCAB_SIZE;
    if (vocab_size < MIN_VOCAB_SIZE || vocab_size > AG__MAX_VOCAB_SIZE)
        return AG__FAIL(AG_ERR_INVALID, "vocab_size must be from %d to %d", MIN_VOCAB_SIZE,
                        AG__MAX_VOCAB_SIZE);

    ag__log       log    = {read.log, read.log_user};
    ag__corpus    corpus = {0};
    counter       c      = {0};
    ag_tokenizer *splitter;
    AG__TRY(learn_tokenizer(&c.words, MIN_VOCAB_SIZE, &splitter));
    c.splitter               = splitter;
    ag__read_context context = {.caller = {.log = log}, .takes_any_text = true};
    ag_status        status =
        ag__corpus_list(&corpus, paths, n_paths, &(ag__split_choice){.split = AG__TRAIN_SPLIT}, &context);
    if (status == AG_OK) status = count_corpus(&c, &corpus, &context);
    if (status == AG_OK) status = learn_tokenizer(&c.words, vocab_size, out);
    if (*out && (*out)->vocab_size < vocab_size)
        ag__notice(&log, "the text has repeated pairs for only %zu of the %zu tokens", (*out)->vocab_size,
                   vocab_size);
    ag__corpus_free(&corpus);
    ag__matcher_free(&c.matcher);
    ag__dictionary_free(&c.words);
    ag_tokenizer_destroy(splitter);
    return status;
}
