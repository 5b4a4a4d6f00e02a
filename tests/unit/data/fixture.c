#include "fixture.h"

static ag_tokenizer *tokenizers[2];
static ag__string    shown;

__attribute__((destructor)) static void free_all(void) {
    ag_tokenizer_destroy(tokenizers[0]);
    ag_tokenizer_destroy(tokenizers[1]);
    free(shown.data);
}

const ag_tokenizer *chat_tokenizer(void) {
    static const char template[] =
        "{% if enable_thinking is defined %}think={{ enable_thinking }} {% endif %}"
        "{% for tool in tools or [] %}tool={{ tool.function.name }} {% endfor %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
        "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}"
        "{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
    if (!tokenizers[0]) tokenizers[0] = load_tokenizer(write_chat_folder("chat-model", template));
    return tokenizers[0];
}

const ag_tokenizer *bos_tokenizer(void) {
    if (tokenizers[1]) return tokenizers[1];
    char *members = ag__format(
        "'post_processor': {'type': 'TemplateProcessing', 'single': [{'SpecialToken': {'id': '<plan>'}}, "
        "{'Sequence': {'id': 'A'}}], 'special_tokens': {'<plan>': {'ids': [%d]}}},",
        PLAN);
    write_byte_level("bos-model", members, "[]");
    free(members);
    return tokenizers[1] = load_tokenizer(scratch_path("bos-model/tokenizer.json"));
}

static void show_token(int32_t id) {
    static const char *const names[] = {"lo", "low", " low", "$", "<", ">", "^", "^x"};
    if (id < LO)
        ag__string_printf(&shown, "%c", id == '\n' ? '/' : id == 0 ? '0' : id);
    else
        ag__string_printf(&shown, "%s", names[id - LO]);
}

static void show_window(const int32_t *tokens, const int32_t *targets, size_t seq) {
    size_t end = seq;
    while (end > 0 && targets[end - 1] == AG_NO_TARGET)
        end--;
    if (end > 0) show_token(tokens[0]);
    for (size_t i = 0; i < end; i++) {
        bool is_trained = targets[i] != AG_NO_TARGET, was_trained = i > 0 && targets[i - 1] != AG_NO_TARGET;
        if (is_trained != was_trained) ag__string_printf(&shown, is_trained ? "[" : "]");
        show_token(is_trained ? targets[i] : tokens[i + 1]);
    }
    if (end > 0) ag__string_printf(&shown, "]");
}

typedef ag_status (*window_fn)(const ag_dataset *, size_t first, size_t n_windows, int32_t *, int32_t *);

static const char *show(const ag_dataset *dataset, window_fn read, size_t n_windows) {
    shown.length = 0;
    ag__string_append(&shown, "", 0);
    for (size_t window = 0; window < n_windows; window++) {
        int32_t tokens[SHOWN_SEQ] = {0}, targets[SHOWN_SEQ];
        for (size_t i = 0; i < SHOWN_SEQ; i++)
            targets[i] = AG_NO_TARGET;
        assert_ok(read(dataset, window, 1, tokens, targets));
        if (window > 0) ag__string_printf(&shown, " | ");
        show_window(tokens, targets, SHOWN_SEQ);
    }
    return shown.data;
}

const char *show_held_out(const ag_dataset *dataset) {
    return show(dataset, ag_dataset_val_windows, describe(dataset).n_val_windows);
}

const char *show_rejected(const ag_dataset *dataset) {
    return show(dataset, ag_dataset_val_rejected, describe(dataset).n_val_windows);
}

static ag_status first_epoch(const ag_dataset *dataset, size_t first, size_t n_windows, int32_t *tokens,
                             int32_t *targets) {
    return ag_dataset_train_windows(dataset, 0, first, n_windows, tokens, targets);
}

const char *show_training(const ag_dataset *dataset) {
    return show(dataset, first_epoch, describe(dataset).n_train_windows);
}

const char *show_path(const char *path, ag_dataset_options options) {
    ag_dataset *dataset;
    options.seq          = SHOWN_SEQ;
    options.val_fraction = 1;
    assert_ok(open_data(path, options, &dataset));
    const char *text = show_held_out(dataset);
    ag_dataset_destroy(dataset);
    return text;
}

ag_status refusal(const char *path, ag_dataset_options options) {
    ag_dataset *dataset;
    options.val_fraction = 1;
    ag_status status     = open_data(path, options, &dataset);
    ag_dataset_destroy(dataset);
    return status;
}
