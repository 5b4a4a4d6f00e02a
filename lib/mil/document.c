#include "mil/document.h"

#include "base/encoding.h"
#include "base/options.h"
#include "mil/check.h"
#include "mil/cost.h"

#include <stdlib.h>
#include <string.h>

ag_status ag__mil_locate(const ag_mil *mil, ag_status status) {
    return status != AG_OK && mil->path ? AG__CONTEXT(status, "%s", mil->path) : status;
}

static ag_status hand_over(ag_mil *mil, ag_status status, ag_mil **out) {
    mil->files.folder = mil->folder;
    if (status == AG_OK)
        *out = mil;
    else
        ag_mil_destroy(mil);
    return status;
}

static ag_status read_program(ag_mil *mil, const char *path) {
    mil->path = ag__format(ag__is_folder(path) ? "%s/model.mil" : "%s", path);
    if (!mil->path) return AG__NO_MEMORY();
    const char *slash = strrchr(mil->path, '/');
    mil->folder       = slash ? ag__format("%.*s", (int)(slash - mil->path), mil->path) : ag__format(".");
    if (!mil->folder) return AG__NO_MEMORY();
    char  *text;
    size_t length;
    AG__TRY(ag__text_read(mil->path, AG__MIL_MAX_TEXT_BYTES, &text, &length));
    ag_status status = ag__mil_parse(text, length, &mil->program);
    free(text);
    return ag__mil_locate(mil, status);
}

ag_status ag_mil_load(const char *path, ag_mil **out) {
    *out = NULL;
    if (!path) return AG__FAIL(AG_ERR_INVALID, "the MIL program's path is NULL");
    ag_mil *mil = calloc(1, sizeof *mil);
    return mil ? hand_over(mil, read_program(mil, path), out) : AG__NO_MEMORY();
}

ag_status ag_mil_parse(const char *text, const char *folder, ag_mil **out) {
    *out = NULL;
    if (!text) return AG__FAIL(AG_ERR_INVALID, "the MIL text is NULL");
    ag_mil *mil = calloc(1, sizeof *mil);
    if (!mil) return AG__NO_MEMORY();
    if (folder && !(mil->folder = ag__format("%s", folder))) return hand_over(mil, AG__NO_MEMORY(), out);
    return hand_over(mil, ag__mil_parse(text, strlen(text), &mil->program), out);
}

void ag_mil_destroy(ag_mil *mil) {
    if (!mil) return;
    ag__mil_program_destroy(mil->program);
    ag__mil_files_free(&mil->files);
    free(mil->path);
    free(mil->folder);
    free(mil);
}

ag_status ag_mil_format(const ag_mil *mil, char **text) {
    return ag__mil_print(mil->program, text);
}

ag_status ag_mil_check(ag_mil *mil, const char *chip, ag_mil_finding_fn report, void *user) {
    const ag__chip *named;
    AG__TRY(ag__chip_named(chip && strcmp(chip, "auto") != 0 ? chip : NULL, &named));
    ag__findings findings;
    AG__TRY(ag__mil_check(mil->program, &mil->files, named ? named->generation : AG__ALL_CHIPS, &findings));
    for (size_t i = 0; report && i < findings.list.count; i++) {
        const ag__finding *found = &findings.list.items[i];
        const ag__rule    *rule  = ag__rule_at(found->rule);
        report(user, &(ag_mil_finding){.size     = sizeof(ag_mil_finding),
                                       .path     = mil->path,
                                       .line     = found->line,
                                       .is_error = found->severity == AG__ERROR,
                                       .rule     = rule->name,
                                       .message  = found->message,
                                       .remedy   = rule->remedy});
    }
    ag_status status = ag__findings_status(&findings);
    ag__findings_free(&findings);
    return ag__mil_locate(mil, status);
}

ag_status ag_mil_cost(const ag_mil *mil, const char *function, const char *chip, ag_mil_estimate *out) {
    if (!mil || !chip || !out) return AG__FAIL(AG_ERR_INVALID, "a cost needs a program, a chip and a result");
    const ag__chip         *named;
    const ag__mil_function *found;
    ag__cost                cost;
    AG__TRY(ag__chip_named(chip, &named));
    AG__TRY(ag__mil_locate(mil, ag__mil_find_function(mil->program, function, &found)));
    AG__TRY(ag__mil_locate(mil, ag__mil_cost(found, named, &cost)));
    ag_mil_estimate result = {.ms          = ag__cost_ms(&cost, named->call_ms),
                              .call_ms     = named->call_ms,
                              .transfer_ms = cost.transfer_ms,
                              .matmul_ms   = cost.matmul_ms,
                              .vector_ms   = cost.vector_ms,
                              .flops       = cost.flops};
    ag__result_write(out, &result, sizeof result);
    return AG_OK;
}
