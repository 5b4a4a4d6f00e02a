#include "text/data/builder.h"

#include <anegrad/generate.h>

#include "base/options.h"
#include "base/random.h"
#include "text/data/version_1.h"

#include <stdlib.h>

static ag_status check_vocabulary(const ag__dataset_builder *b, const ag__ids *ids) {
    for (size_t i = 0; i < ids->count; i++) {
        int32_t id = ids->items[i] & ~AG__EXAMPLE_FLAGS;
        if ((size_t)id >= b->vocab_size)
            return AG__FAIL(AG_ERR_FILE, "the %s gives the token %d, but the model's vocabulary has %zu ids",
                            b->encoder.tokenizer->is_bytes ? "text" : "tokenizer", id, b->vocab_size);
    }
    return AG_OK;
}

ag_status ag__dataset_builder_commit(ag__dataset_builder *b, size_t part, const ag__ids *ids,
                                     const ag__ids *hashed) {
    AG__TRY(check_vocabulary(b, ids));
    b->hashes[part] = ag__hash_ids(b->hashes[part], hashed->items, hashed->count);
    return ag__token_store_append(&b->dataset->parts[part], ids->items, ids->count);
}

/* ---- Running text. ---- */

/* Ends the previous document with the end-of-text token, or else with a line end. */
static ag_status separate_documents(ag__dataset_builder *b) {
    const int32_t *end = &b->encoder.tokenizer->end_of_text_id;
    if (*end != AG__NO_TOKEN) return ag__ids_append(&b->ids, end, 1);
    return b->ends_line ? AG_OK : ag__encode(&b->encoder, ag__span_of("\n"), AG__TEXT_CONTINUES, &b->ids);
}

/* Version 1 put a BOS and an EOS only between documents, and did not look for ones that the text had. */
ag_status ag__dataset_builder_add_text(ag__dataset_builder *b, ag__span text, bool is_end) {
    const ag_tokenizer *tokenizer = b->encoder.tokenizer;
    bool is_start = !b->is_in_document, is_framed = !b->is_lone_text && !b->context->is_version_1;
    if (text.length == 0 && (is_start || !is_end)) return AG_OK;
    b->ids.count = 0;
    if (is_start && b->needs_end) AG__TRY(separate_documents(b));
    if (is_start && b->needs_end && !is_framed)
        AG__TRY(ag__ids_append(&b->ids, tokenizer->before.items, tokenizer->before.count));
    size_t first = b->ids.count;
    if (text.length > 0) {
        AG__TRY(ag__encode(&b->encoder, text, is_start ? AG__TEXT_STARTS : AG__TEXT_CONTINUES, &b->ids));
        b->ends_line = text.data[text.length - 1] == '\n';
    }
    if (is_start && is_framed) AG__TRY(ag__add_bos(tokenizer, &b->ids, first));
    if (is_end && is_framed) AG__TRY(ag__add_eos(tokenizer, &b->ids, first));
    AG__TRY(ag__dataset_builder_commit(b, AG__TEXT_PART, &b->ids, &b->ids));
    b->is_in_document = !is_end;
    b->needs_end =
        (b->needs_end || b->ids.count > 0) && (!is_framed || tokenizer->end_of_text_id == AG__NO_TOKEN);
    return AG_OK;
}

static ag_status take_text(void *user, ag__span text, size_t fresh, bool is_end, size_t *taken) {
    ag__dataset_builder *b = user;
    *taken                 = is_end ? text.length : ag__last_cut(b->encoder.tokenizer, text, fresh);
    ag_status status       = ag__dataset_builder_add_text(b, ag__span_slice(text, 0, *taken), is_end);
    return status == AG_OK ? AG_OK : AG__CONTEXT(status, "%s", b->name);
}

/* ---- Examples. ---- */

/* One reply of a row, as one example or more. */
typedef struct encoded {
    const ag__ids *ids, *hashed;
    size_t         last_start; /* of the last example, which holds the reply */
} encoded;

/* The prompt is encoded on its own, as generation will see it. */
static ag_status encode_raw(ag__dataset_builder *b, ag__span prompt, ag__span completion, encoded *out) {
    const ag_tokenizer *tokenizer = b->encoder.tokenizer;
    ag__ids            *ids       = &b->ids;
    ids->count                    = 0;
    AG__TRY(ag__encode(&b->encoder, prompt, AG__TEXT_STARTS, ids));
    size_t n_prompt = ids->count;
    AG__TRY(ag__encode(&b->encoder, completion, prompt.length ? AG__TEXT_CONTINUES : AG__TEXT_STARTS, ids));
    size_t n_completion = ids->count - n_prompt;
    AG__TRY(ag__add_bos(tokenizer, ids, 0));
    size_t first = ids->count - n_completion;
    AG__TRY(ag__add_eos(tokenizer, ids, first));
    for (size_t i = first; i < ids->count; i++)
        ids->items[i] |= AG__TRAINED;
    if (ids->count == 0) AG__TRY(ag__ids_append(ids, &(int32_t){0}, 1)); /* to be counted as dropped */
    ids->items[0] |= AG__STARTS_EXAMPLE;
    *out = (encoded){ids, ids, 0};
    return AG_OK;
}

/* Returns where the last example starts. */
static size_t mark_starts(ag__chat_examples *examples) {
    size_t last = 0;
    for (size_t i = 0, start = 0; i < examples->ends.count; start = examples->ends.items[i++]) {
        if (start == examples->ends.items[i]) continue;
        examples->ids.items[start] |= AG__STARTS_EXAMPLE;
        last = start;
    }
    return last;
}

/* Where the template prints today's date, the fingerprint takes a fixed one: a run must be able to resume the
 * next morning. */
static ag_status encode_chat(ag__dataset_builder *b, ag__conversation conversation, encoded *out) {
    conversation.defaults = b->template_args;
    AG__TRY(ag__chat_encode(&b->encoder, &conversation, &b->chat));
    *out = (encoded){&b->chat.ids, &b->chat.ids, mark_starts(&b->chat)};
    if (!b->chat.is_dated) return AG_OK;
    conversation.has_fixed_date = true;
    AG__TRY(ag__chat_encode(&b->encoder, &conversation, &b->undated_chat));
    mark_starts(&b->undated_chat);
    out->hashed = &b->undated_chat.ids;
    return AG_OK;
}

static ag_status encode_reply(ag__dataset_builder *b, const ag__row *row, size_t reply, encoded *out) {
    return row->kind == AG__CHAT_ROW ? encode_chat(b, row->chats[reply], out)
                                     : encode_raw(b, row->text, row->completions[reply], out);
}

static ag_status add_rejected(ag__dataset_builder *b, const ag__row *row, size_t chosen_start) {
    encoded e;
    AG__TRY(encode_reply(b, row, AG__REJECTED_REPLY, &e));
    AG__TRY(check_vocabulary(b, e.ids));
    ag__token_store *rejected = &b->dataset->rejected;
    size_t           length   = e.ids->count - e.last_start;
    while (length > 0 && !(e.ids->items[e.last_start + length - 1] & AG__TRAINED))
        length--;
    if (length < 2) return AG__BAD_ROW("the rejected reply has nothing to score");
    b->rejected_hash = ag__hash_ids(b->rejected_hash, e.hashed->items, e.hashed->count);
    AG__TRY(ag__example_append(&b->dataset->pairs, (ag__example){.start           = chosen_start,
                                                                 .rejected_start  = rejected->count,
                                                                 .rejected_length = (uint32_t)length}));
    return ag__token_store_append(rejected, e.ids->items + e.last_start, length);
}

static ag_status take_row(void *user, const ag__row *row) {
    ag__dataset_builder *b = user;
    if (row->kind == AG__TEXT_ROW) return ag__dataset_builder_add_text(b, row->text, true);
    encoded e;
    size_t  start = b->dataset->parts[AG__EXAMPLE_PART].count;
    AG__TRY(encode_reply(b, row, AG__CHOSEN_REPLY, &e));
    AG__TRY(ag__dataset_builder_commit(b, AG__EXAMPLE_PART, e.ids, e.hashed));
    if (row->kind == AG__CHAT_ROW) {
        b->dataset->info.n_chats++;
        b->n_split_replies += b->chat.n_split_replies;
        b->n_lost_reasonings += b->chat.n_lost_reasonings;
        b->n_untrained_texts += b->chat.n_untrained_texts;
        b->n_hidden_parts += b->chat.n_hidden_parts;
    }
    return row->n_replies > 1 && e.ids->count > 0 ? add_rejected(b, row, start + e.last_start) : AG_OK;
}

/* ---- Files. ---- */

/* A token file of an earlier release may name the tokenizer as that release read it. */
static ag_status agree_on_tokenizer(ag__dataset_builder *b, uint64_t fingerprint) {
    if (b->dataset->tokenizer == 0) b->dataset->tokenizer = fingerprint;
    if (fingerprint == 0 || fingerprint == b->dataset->tokenizer) return AG_OK;
    ag_tokenizer *earlier;
    AG__TRY(ag__tokenizer_load_v1(b->encoder.tokenizer, &earlier));
    bool is_same = earlier && ag__tokenizer_fingerprint(earlier) == fingerprint;
    ag_tokenizer_destroy(earlier);
    if (is_same) return AG_OK;
    return AG__FAIL(AG_ERR_FILE,
                    "%s: its tokens come from another tokenizer than the model's or the other files'",
                    b->name);
}

static ag_status add_token_file(ag__dataset_builder *b) {
    ag__mapping *file = AG__PUSH(&b->dataset->token_files);
    if (!file) return AG__NO_MEMORY();
    AG__TRY(ag__file_map(b->name, file));
    ag__token_file contents;
    AG__TRY(ag__token_file_read(b->name, file, b->vocab_size, &b->context->caller, b->hashes, &contents));
    for (size_t part = 0; part < AG__N_PARTS; part++)
        if (contents.parts[part].count > 0)
            AG__TRY(ag__token_store_add_segment(&b->dataset->parts[part], contents.parts[part]));
    b->needs_end |= contents.parts[AG__TEXT_PART].count > 0;
    return agree_on_tokenizer(b, contents.tokenizer);
}

static void report_unread(ag__dataset_builder *b) {
    for (ag__member member = 0; member < AG__N_MEMBERS; member++) {
        size_t *count = &b->layouts.counts.n_unread[member];
        if (*count > 0)
            ag__notice(
                &b->context->caller.log,
                "%s: did not read \"%s\" in %zu row%s, where other members came first; --columns chooses "
                "among them",
                b->name, ag__member_name(member), AG__COUNTED(*count));
        *count = 0;
    }
}

static ag_status add_file(ag__dataset_builder *b, ag__data_file *file, uint64_t our_tokenizer) {
    const ag__caller *caller = &b->context->caller;
    b->name                  = ag__data_file_name(file);
    if (file->kind == AG__TOKEN_FILE) return add_token_file(b);
    AG__TRY(agree_on_tokenizer(b, our_tokenizer));
    if (file->kind == AG__TEXT_FILE) return ag__data_file_read_text(file, caller, take_text, b);
    if (b->context->is_version_1) return ag__data_file_read_objects(file, caller, ag__version_1_add_row, b);
    AG__TRY(ag__data_file_read_rows(file, caller, &b->layouts, take_row, b));
    report_unread(b);
    return AG_OK;
}

/* With no tokenizer, a model may still learn from a token file that some tokenizer made. */
ag_status ag__dataset_builder_add_files(ag__dataset_builder *b, const ag__corpus *corpus, unsigned use) {
    uint64_t ours    = ag__tokenizer_fingerprint(b->encoder.tokenizer);
    size_t   n_files = 0;
    if (!b->encoder.tokenizer->is_bytes) b->dataset->tokenizer = ours;
    for (size_t i = 0; i < corpus->files.count; i++)
        n_files += corpus->files.items[i].use == use;
    b->dataset->info.n_files += n_files;
    for (size_t i = 0; i < corpus->files.count; i++) {
        ag__data_file *file = &corpus->files.items[i];
        b->is_lone_text     = n_files == 1 && file->kind == AG__TEXT_FILE;
        if (file->use == use) AG__TRY(add_file(b, file, ours));
    }
    return AG_OK;
}

/* ---- The start and the end. ---- */

static ag_status choose_prompt_format(ag__dataset_builder *b, const ag_dataset_options *options) {
    enum { NONE = -1, CHAT, RAW };
    static const char *const formats[] = {"chat", "raw", NULL};
    const ag_tokenizer      *tokenizer = b->encoder.tokenizer;
    int                      format    = NONE;
    AG__TRY(ag__options_choice("prompt_format", options->prompt_format, formats, &format));
    const char *record = options->recorded_prompt_format ? options->recorded_prompt_format
                                                         : ag_tokenizer_prompt_format(tokenizer);
    if (format == NONE) AG__TRY(ag__options_choice("recorded_prompt_format", record, formats, &format));
    b->is_format_default             = format == NONE;
    b->layouts.has_chat_prompts      = format == CHAT;
    b->layouts.has_chat_instructions = format == CHAT || (format == NONE && tokenizer->chat.source);
    b->layouts.turn_end              = ag__token_bytes(tokenizer, ag_tokenizer_turn_end_id(tokenizer));
    return AG_OK;
}

ag_status ag__dataset_builder_start(ag__dataset_builder *b, ag_dataset *dataset,
                                    const ag_dataset_options *options, ag__read_context *context) {
    size_t n_ids = options->tokenizer->vocab_size;
    *b           = (ag__dataset_builder){
                  dataset, context, ag__min(options->vocab_size ? options->vocab_size : n_ids, AG__STARTS_EXAMPLE),
                  .encoder = {.tokenizer = options->tokenizer}, .layouts = {.columns = &context->columns}};
    dataset->parts[AG__TEXT_PART].width    = ag__token_width(n_ids);
    dataset->parts[AG__EXAMPLE_PART].width = dataset->rejected.width = sizeof(int32_t);
    dataset->pairs.width = dataset->examples.width = sizeof(int32_t);
    AG__TRY(ag__template_args_parse(options->template_args, options->n_template_args, &b->template_args));
    return choose_prompt_format(b, options);
}

static void mark_part_ends(ag_dataset *dataset) {
    for (size_t part = 0; part < AG__N_PARTS; part++)
        dataset->val_starts[part] = dataset->parts[part].count;
}

void ag__dataset_builder_start_validation(ag__dataset_builder *b) {
    mark_part_ends(b->dataset);
    b->dataset->has_val_data = true;
    b->needs_end             = false;
    for (size_t part = 0; part < AG__N_PARTS; part++)
        b->hashes[part] = ag__hash_word(b->hashes[part], b->dataset->val_starts[part]);
}

static void report_rows(const ag__dataset_builder *b) {
    const ag__log           *log    = &b->context->caller.log;
    const ag__layout_counts *counts = &b->layouts.counts;
    if (counts->n_raw > 0 && b->is_format_default && b->encoder.tokenizer->chat.source)
        ag__notice(log,
                   "encoded %zu prompt%s raw, though the model has a chat template, so `chat` will not match "
                   "the data; choose with --prompt-format chat or --prompt-format raw",
                   AG__COUNTED(counts->n_raw));
    if (counts->n_left_out > 0)
        ag__notice(log, "left out %zu row%s whose label, train, loss or weight is false or 0",
                   AG__COUNTED(counts->n_left_out));
    if (counts->n_empty_replies > 0)
        ag__notice(log, "found %zu row%s with an empty reply", AG__COUNTED(counts->n_empty_replies));
    if (b->layouts.lists[AG__CHOSEN_REPLY].has_marked_prompt)
        ag__notice(log,
                   "some turns that are not the assistant's are marked to be trained, but only replies are");
    if (b->n_split_replies > 0)
        ag__notice(log,
                   "made %zu more example%s, because the chat template drops a reply's reasoning once the "
                   "conversation goes on",
                   AG__COUNTED(b->n_split_replies));
    if (b->n_lost_reasonings > 0)
        ag__notice(log, "dropped the reasoning of %zu turn%s, because the chat template does not show it",
                   AG__COUNTED(b->n_lost_reasonings));
    if (b->n_untrained_texts > 0)
        ag__notice(log,
                   "trained the tool calls of %zu turn%s without their text, which the chat template leaves "
                   "out or prints after the results",
                   AG__COUNTED(b->n_untrained_texts));
    if (b->n_hidden_parts > 0)
        ag__notice(log,
                   "dropped %zu part%s of the conversations, such as tools, calls or system messages, which "
                   "the chat template does not show",
                   AG__COUNTED(b->n_hidden_parts));
    for (const cJSON *arg = b->template_args ? b->template_args->child : NULL; arg; arg = arg->next)
        if (b->dataset->info.n_chats == 0 || !ag__chat_mentions(b->encoder.tokenizer, arg->string))
            ag__notice(log, "the template argument \"%s\" has no effect, because %s", arg->string,
                       b->dataset->info.n_chats ? "the chat template does not use it"
                                                : "no row uses the chat template");
}

/* Only the default makes prompts raw and Alpaca rows chats, so then nothing is recorded. */
static const char *format_to_record(const ag__dataset_builder *b) {
    const ag__layout_counts *counts = &b->layouts.counts;
    if (counts->n_raw > 0) return counts->n_chat_instructions > 0 ? NULL : "raw";
    return b->dataset->info.n_chats + counts->n_formatted > 0 ? "chat" : NULL;
}

ag_status ag__dataset_builder_finish(ag__dataset_builder *b) {
    ag_dataset      *dataset = b->dataset;
    ag_dataset_info *info    = &dataset->info;
    AG__TRY(ag__columns_check_seen(&b->context->columns));
    for (size_t part = 0; part < AG__N_PARTS; part++)
        AG__TRY(ag__token_store_finish(&dataset->parts[part]));
    AG__TRY(ag__token_store_finish(&dataset->rejected));
    AG__TRY(ag__token_store_finish(&dataset->pairs));
    if (!dataset->has_val_data) mark_part_ends(dataset);
    info->n_tokens    = dataset->parts[AG__TEXT_PART].count + dataset->parts[AG__EXAMPLE_PART].count;
    info->fingerprint = ag__hash_word(b->hashes[AG__TEXT_PART], b->hashes[AG__EXAMPLE_PART]);
    if (dataset->rejected.count > 0) info->fingerprint = ag__hash_word(info->fingerprint, b->rejected_hash);
    info->n_pairs       = b->layouts.counts.n_pairs;
    info->n_left_out    = b->layouts.counts.n_left_out;
    info->prompt_format = format_to_record(b);
    report_rows(b);
    return AG_OK;
}

void ag__dataset_builder_free(ag__dataset_builder *b) {
    ag__encoder_free(&b->encoder);
    ag__layout_reader_free(&b->layouts);
    ag__chat_examples_free(&b->chat);
    ag__chat_examples_free(&b->undated_chat);
    cJSON_Delete(b->template_args);
    free(b->ids.items);
    free(b->undated_ids.items);
}
