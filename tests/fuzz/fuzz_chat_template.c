/* A template ends, within its budget, with an error or with text. */
#include "fuzz.h"

#include "text/jinja/template.h"

#include <stdlib.h>

enum { BUDGET = 1 << 17 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    ag__template template = {0};
    ag__jinja  jinja      = {.budget = BUDGET};
    ag__string text       = {0};
    ag__value  fields[]   = {ag__value_named("role", ag__value_string(ag__span_of("assistant"))),
                             ag__value_named("content", ag__value_string(ag__span_of(" a\n\u00E9\u3000")))};
    ag__value  message    = ag__value_collect(&jinja, AG__VALUE_OBJECT, fields, 2);
    ag__value  messages   = ag__value_named(
           "messages", ag__value_collect(&jinja, AG__VALUE_LIST, (ag__value[]){message, message}, 2));
    if (ag__template_parse((ag__span){(const char *)data, size}, &template) == AG_OK)
        ag__template_render(&template, &jinja, &messages, 1, &text);
    if (text.length > BUDGET) abort();
    free(text.data);
    ag__arena_free(&jinja.arena);
    ag__template_free(&template);
    return 0;
}
