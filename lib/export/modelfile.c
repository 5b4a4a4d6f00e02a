/* The Modelfile from which Ollama imports a GGUF file. Ollama's templates are Go's and not Jinja, so one is
 * made here from what the model's template prints around the messages of two trial conversations. */
#include "export/gguf.h"

#include "text/generate/settings.h"
#include "text/tokenizer/chat_render.h"
#include "text/tokenizer/tokenizer.h"

#include <stdlib.h>

#define SYSTEM "ANEGRADSYSTEM"
#define QUESTION "ANEGRADQUESTION"
#define REPLY "ANEGRADREPLY"
#define LAST_QUESTION "ANEGRADLAST"

static ag_status render(const ag_tokenizer *tokenizer, const ag__message *messages, size_t count,
                        ag__string *text) {
    ag__chat_renderer r;
    ag_status         status = ag__chat_renderer_start(&r, tokenizer, &(ag__conversation){0});
    if (status == AG_OK)
        status = ag__chat_renderer_set_messages(&r, ag__chat_plain_messages(&r, messages, count));
    if (status == AG_OK) status = ag__chat_render_whole(&r, true, text);
    ag__jinja_free(&r.store);
    return status;
}

/* Cuts `text` at each message's content into count + 1 parts. False if one is missing. */
static bool cut(const ag__string *text, const ag__message *messages, size_t count, ag__span *parts) {
    ag__span whole = ag__span_of_string(text);
    size_t   from  = 0;
    for (size_t i = 0; i < count; i++) {
        size_t at = ag__span_find(whole, from, messages[i].content);
        if (at >= whole.length) return false;
        parts[i] = ag__span_slice(whole, from, at);
        from     = at + messages[i].content.length;
    }
    parts[count] = ag__span_slice(whole, from, whole.length);
    return true;
}

/* Whether text can stand between the Modelfile's quotes, and in a Go template, and stay text. */
static bool is_plain(ag__span text, bool may_break_lines) {
    for (size_t i = 0; i < text.length; i++) {
        unsigned char byte = (unsigned char)text.data[i];
        if (byte == '"' || (byte < ' ' && !(byte == '\n' && may_break_lines)) || byte == 0x7f) return false;
    }
    return true;
}

/* Text with quotes or braces goes in as a Go string. */
static void append_literal(ag__string *out, ag__span text) {
    if (is_plain(text, true) && !memchr(text.data, '{', text.length)) {
        ag__span_append(out, text);
        return;
    }
    ag__string_printf(out, "{{ \"");
    for (size_t i = 0; i < text.length; i++) {
        bool is_safe = is_plain(ag__span_slice(text, i, i + 1), false) && text.data[i] != '\\';
        ag__string_printf(out, is_safe ? "%c" : "\\x%02x", (unsigned char)text.data[i]);
    }
    ag__string_printf(out, "\" }}");
}

/* Ollama adds the BOS itself where the tokenizer has one. */
static ag__span without_bos(const ag_tokenizer *tokenizer, ag__span text) {
    ag__span bos =
        tokenizer->before.count ? ag__token_bytes(tokenizer, tokenizer->before.items[0]) : ag__span_of("");
    return ag__span_starts_with(text, bos) ? ag__span_slice(text, bos.length, text.length) : text;
}

/* `turns` is the text before, between and after a question, a reply and a question. `system` is the same for
 * a system message and a question, or NULL if the template takes none. */
static void append_template(ag__string *out, const ag_tokenizer *tokenizer, const ag__span turns[4],
                            const ag__span *system) {
    ag__string_printf(out, "TEMPLATE \"\"\"");
    if (system) {
        ag__string_printf(out, "{{ if .System }}");
        append_literal(out, without_bos(tokenizer, system[0]));
        ag__string_printf(out, "{{ .System }}");
        append_literal(out, system[1]);
        ag__string_printf(out, "{{ else }}");
    }
    append_literal(out, without_bos(tokenizer, turns[0]));
    ag__string_printf(
        out,
        "%s{{ range .Messages }}{{ if eq .Role \"user\" }}{{ .Content }}{{ else if eq .Role \"assistant\" }}",
        system ? "{{ end }}" : "");
    append_literal(out, turns[1]);
    ag__string_printf(out, "{{ .Content }}");
    append_literal(out, turns[2]);
    ag__string_printf(out, "{{ end }}{{ end }}");
    append_literal(out, turns[3]);
    ag__string_printf(out, "\"\"\"\n");
}

static ag_status add_template(const ag_tokenizer *tokenizer, const ag__log *log, ag__string *out) {
    const ag__message talk[]    = {{ag__span_of("user"), .content = ag__span_of(QUESTION)},
                                   {ag__span_of("assistant"), .content = ag__span_of(REPLY)},
                                   {ag__span_of("user"), .content = ag__span_of(LAST_QUESTION)}};
    const ag__message briefed[] = {{ag__span_of("system"), .content = ag__span_of(SYSTEM)}, talk[0]};
    ag__string        texts[2]  = {0};
    ag__span          turns[4], system[3];
    ag_status         status = ag__chat_check(tokenizer);
    if (status == AG_OK) status = render(tokenizer, talk, AG__COUNT(talk), &texts[0]);
    if (status == AG_OK && cut(&texts[0], talk, AG__COUNT(talk), turns)) {
        status = render(tokenizer, briefed, AG__COUNT(briefed), &texts[1]);
        append_template(out, tokenizer, turns,
                        status == AG_OK && cut(&texts[1], briefed, AG__COUNT(briefed), system) ? system
                                                                                               : NULL);
    } else if (status != AG_ERR_MEMORY) {
        ag__notice(log, "the chat template could not be translated for Ollama, so the Modelfile has none");
    }
    free(texts[0].data);
    free(texts[1].data);
    return status == AG_ERR_MEMORY ? status : AG_OK;
}

static void add_stop(const ag_tokenizer *tokenizer, int32_t id, ag__string *out) {
    ag__span text = ag__token_bytes(tokenizer, id);
    if (text.length && !tokenizer->is_bytes && is_plain(text, false))
        ag__string_printf(out, "PARAMETER stop \"%.*s\"\n", (int)text.length, text.data);
}

static void add_number(const char *name, double value, ag__string *out) {
    ag__string_printf(out, "PARAMETER %s ", name);
    ag__json_append_number(out, value);
    ag__string_printf(out, "\n");
}

ag_status ag__modelfile_make(const ag_tokenizer *tokenizer, const char *gguf_name, const ag__log *log,
                             ag__string *text) {
    ag_sampler_options sampling = {.size = sizeof sampling, .tokenizer = tokenizer};
    AG__TRY(ag__sampling_defaults(&sampling));
    if (!is_plain(ag__span_of(gguf_name), false))
        return AG__FAIL(AG_ERR_INVALID,
                        "%s: a Modelfile cannot name a file with a quote or a control code in its name",
                        gguf_name);
    ag__string_printf(text, strchr(gguf_name, ' ') ? "FROM \"./%s\"\n" : "FROM ./%s\n", gguf_name);
    if (tokenizer->chat.source) AG__TRY(add_template(tokenizer, log, text));

    int32_t turn_end = ag_tokenizer_turn_end_id(tokenizer);
    add_stop(tokenizer, turn_end, text);
    for (size_t i = 0; i < tokenizer->stop_ids.count; i++)
        if (tokenizer->stop_ids.items[i] != turn_end) add_stop(tokenizer, tokenizer->stop_ids.items[i], text);
    /* Ollama's own default is a penalty of 1.1, which spoils replies that must repeat their question's words.
     */
    add_number("repeat_penalty", sampling.repetition_penalty, text);
    if (sampling.repetition_penalty != 1) add_number("repeat_last_n", -1, text);
    if (sampling.min_p > 0) add_number("min_p", sampling.min_p, text);
    return text->failed ? AG__NO_MEMORY() : AG_OK;
}
