/* Saving a model's files as one unit, mapped files that change, and escaping. */
#include "support/support.h"

#include "base/file.h"
#include "base/folder_save.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

/* "name=text name=text ", in order, with a subfolder as "name/ ". It lasts until the next call. */
static const char *contents(const char *folder) {
    static char     listing[1024];
    struct dirent **entries;
    int             count = scandir(scratch_path(folder), &entries, NULL, alphasort);
    REQUIRE(count >= 2);
    listing[0] = '\0';
    for (int i = 0; i < count; free(entries[i++])) {
        char   path[1024], *text = NULL;
        size_t length;
        snprintf(path, sizeof path, "%s/%s", scratch_path(folder), entries[i]->d_name);
        if (ag__is_file(path)) assert_ok(ag__file_read(path, 99, &text, &length));
        length = strlen(listing);
        if (i >= 2)
            snprintf(listing + length, sizeof listing - length, "%s%s%s ", entries[i]->d_name,
                     text ? "=" : "/", text ? text : "");
        free(text);
    }
    free(entries);
    return listing;
}

static ag_status stage(ag__folder_save *save, const char *folder, bool replaces) {
    *save = (ag__folder_save){scratch_path(folder), AG__MODEL_FILES, replaces, .sets_aside = replaces};
    AG__TRY(ag__folder_save_add(save, "config.json", "c"));
    AG__TRY(ag__folder_save_add(save, "tokenizer.json", "t"));
    AG__TRY(ag__folder_save_add(save, "model.safetensors", NULL));
    AG__TRY(ag__folder_save_begin(save));
    return ag__file_write(ag__folder_save_path(save, "model.safetensors"), "w", 1);
}

static ag_status save_into(const char *folder, bool replaces) {
    ag__folder_save save;
    ag_status       status = stage(&save, folder, replaces);
    if (status == AG_OK) status = ag__folder_save_commit(&save);
    ag__folder_save_end(&save);
    return status;
}

#define SAVED "config.json=c model.safetensors=w tokenizer.json=t "

static void other_files_and_equal_files_are_left_alone(void **state) {
    (void)state;
    scratch_text("run/checkpoints/step", "s");
    scratch_text("run/tokenizer.json", "t");
    assert_ok(save_into("run", false));
    assert_string_equal(contents("run"), "checkpoints/ " SAVED);
}

static void a_file_of_another_model_is_refused(void **state) {
    (void)state;
    scratch_text("template/chat_template.jinja", "old");
    assert_fails(save_into("template", false), AG_ERR_FILE, "template/chat_template.jinja");
    assert_string_equal(contents("template"), "chat_template.jinja=old ");
    scratch_text("config/config.json", "cc");
    assert_fails(save_into("config", false), AG_ERR_FILE, "config/config.json", "overwritten");
    assert_string_equal(contents("config"), "config.json=cc ");
}

static void replacing_sets_stale_files_aside(void **state) {
    (void)state;
    scratch_text("again/config.json", "old");
    scratch_text("again/adapter_config.json", "new");
    scratch_text("again/adapter_config.json.stale", "older");
    assert_ok(save_into("again", true));
    assert_string_equal(contents("again"),
                        "adapter_config.json.stale=older adapter_config.json.stale2=new " SAVED);
    assert_ok(ag__saved_model_remove(scratch_path("again")));
    assert_string_equal(contents("again"), "adapter_config.json.stale=older adapter_config.json.stale2=new ");
}

static void an_unfinished_save_changes_nothing_and_excludes_another(void **state) {
    (void)state;
    ag__folder_save save;
    scratch_text("kept/model.safetensors", "old");
    assert_ok(stage(&save, "kept", true));
    assert_fails(save_into("kept", true), AG_ERR_UNAVAILABLE, "another process");
    ag__folder_save_end(&save);
    assert_string_equal(contents("kept"), "model.safetensors=old ");

    assert_ok(stage(&save, "new", false));
    ag__folder_save_end(&save);
    assert_false(ag__is_folder(scratch_path("new")));

    scratch_text("killed/.anegrad-saving/chat_template.jinja", "half");
    assert_ok(save_into("killed", false));
    assert_string_equal(contents("killed"), SAVED);
}

static void a_save_that_was_killed_while_moving_is_finished(void **state) {
    (void)state;
    scratch_text("moving/model.safetensors", "w");
    scratch_text("moving/tokenizer.json", "old");
    scratch_text("moving/chat_template.jinja", "old");
    scratch_text("moving/.anegrad-saved/tokenizer.json", "t");
    scratch_text("moving/.anegrad-saved/config.json", "c");
    scratch_text("moving/.anegrad-saved/chat_template.jinja.stale", "");
    ag__folder_save_recover(scratch_path("moving"));
    assert_string_equal(contents("moving"), "chat_template.jinja.stale=old " SAVED);
}

static void a_mapped_file_may_be_replaced_but_not_rewritten(void **state) {
    (void)state;
    const struct timespec long_ago[2] = {{.tv_sec = 1000}, {.tv_sec = 1000}};
    const char           *path        = scratch_text("mapped", "1234");
    ag__mapping           first, second;
    assert_ok(ag__file_map(path, &first));
    assert_ok(ag__file_write(path, "5678", 4));
    assert_ok(ag__mapping_check(&first));
    assert_int_equal(utimensat(AT_FDCWD, path, long_ago, 0), 0);
    assert_ok(ag__file_map(path, &second));
    assert_int_equal(chmod(path, 0600), 0);
    assert_ok(ag__mapping_check(&second));

    int descriptor = open(path, O_WRONLY);
    REQUIRE(descriptor >= 0 && write(descriptor, "x", 1) == 1 && close(descriptor) == 0);
    assert_fails(ag__mapping_check(&second), AG_ERR_FILE, path, "changed");
    const unsigned char *last = second.data + 3;
    assert_string_equal(ag_mapped_file_at(last), path);
    assert_null(ag_mapped_file_at(last + 1));
    ag__file_unmap(&second);
    assert_null(ag_mapped_file_at(last));
    ag__file_unmap(&first);
}

static void control_codes_are_escaped_and_characters_are_not_cut(void **state) {
    (void)state;
    static const char text[] = "\x1b[2J\0\xc2\x9b\xff\x7f\t\r\r\n\\caf\xc3\xa9";
    char              out[64];
    assert_int_equal(ag_escape(text, sizeof text - 1, false, out, sizeof out), sizeof text - 1);
    assert_string_equal(out, "\\x1b[2J\\x00\\u009b\\xff\\x7f\\t\\r\\r\\n\\caf\xc3\xa9");
    ag_escape(text, sizeof text - 1, true, out, sizeof out);
    assert_string_equal(out, "\\x1b[2J\\x00\\u009b\\xff\\x7f\t\\r\r\n\\caf\xc3\xa9");
    assert_int_equal(ag_escape("a\xc3\xa9", 3, false, out, 3), 1);
    assert_string_equal(out, "a");
    ag__set_error("%s", "a\x1b\nb");
    ag__prefix_error("%s", "\a");
    assert_string_equal(ag_last_error(), "\\x07: a\\x1b\\nb");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(other_files_and_equal_files_are_left_alone),
        cmocka_unit_test(a_file_of_another_model_is_refused),
        cmocka_unit_test(replacing_sets_stale_files_aside),
        cmocka_unit_test(an_unfinished_save_changes_nothing_and_excludes_another),
        cmocka_unit_test(a_save_that_was_killed_while_moving_is_finished),
        cmocka_unit_test(a_mapped_file_may_be_replaced_but_not_rewritten),
        cmocka_unit_test(control_codes_are_escaped_and_characters_are_not_cut),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
