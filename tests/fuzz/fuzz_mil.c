/* Whatever parses reprints to a fixed point, and can be checked, imported and estimated. */
#include "fuzz.h"

#include "mil/check.h"
#include "mil/cost.h"
#include "mil/import.h"

#include <stdlib.h>

static void check_fixed_point(const ag__mil_program *program) {
    char            *once, *twice;
    ag__mil_program *again;
    if (ag__mil_print(program, &once) != AG_OK) abort();
    if (ag__mil_parse(once, strlen(once), &again) != AG_OK) abort();
    if (ag__mil_print(again, &twice) != AG_OK || strcmp(once, twice) != 0) abort();
    ag__mil_program_destroy(again);
    free(once);
    free(twice);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    ag__mil_program *program;
    if (ag__mil_parse((const char *)data, size, &program) != AG_OK) return 0;
    check_fixed_point(program);

    /* The one file is in memory, and there is no folder, so no path in the input reaches the disk. */
    static const uint16_t halves[24] = {0x3c00, 0xc000};
    ag__mil_files         files      = {0};
    ag__mil_file         *file       = ag__mil_files_add(&files, "weights/weight.bin");
    if (!file) abort();
    ag__blob_append(&file->contents, 1, halves, sizeof halves);

    ag__mil_require_rules(program, &files, AG__ALL_CHIPS);
    for (const ag__mil_function *function = program->functions; function; function = function->next) {
        ag__func *func;
        if (ag__mil_import(function, &files, &func) == AG_OK) ag__func_destroy(func);
        ag__cost cost;
        if (ag__mil_cost(function, ag__chip_of_brand("Apple M4"), &cost) == AG_OK &&
            !(ag__cost_ms(&cost, 0) >= 0))
            abort();
    }
    ag__mil_files_free(&files);
    ag__mil_program_destroy(program);
    return 0;
}
