/* Short ways to write MIL programs in tests. */
#ifndef TEST_MIL_PROGRAM_H
#define TEST_MIL_PROGRAM_H

#include "mil/import.h"
#include "support/support.h"

/* The inputs are on line 2, and the body starts on line 3. */
#define PROGRAM(inputs, body, outputs) \
    "program(1.3) {\nfunc main<ios18>(" inputs ") {\n" body "\n} -> (" outputs ");\n}"

#define HALF(...) "tensor<fp16, [" #__VA_ARGS__ "]>"
#define INTS(count, ...) "tensor<int32, [" #count "]>([" #__VA_ARGS__ "])"
#define BLOB(file, offset) "(BLOBFILE(path = string(\"@model_path/" file "\"), offset = uint64(" #offset ")))"

static inline ag__mil_program *parsed(const char *text) {
    ag__mil_program *program;
    assert_ok(ag__mil_parse(text, strlen(text), &program));
    return program;
}

static inline ag_status import_text(const char *text, ag__mil_files *files, ag__func **out) {
    ag__mil_program *program = parsed(text);
    ag_status        status  = ag__mil_import(program->functions, files, out);
    ag__mil_program_destroy(program);
    return status;
}

#endif
