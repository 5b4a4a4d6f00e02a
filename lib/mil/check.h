/* The ANE's rules, and the checker that holds a parsed program against them. */
#ifndef AG_MIL_CHECK_H
#define AG_MIL_CHECK_H

#include "ir/ir.h"
#include "mil/blob.h"
#include "mil/chip.h"
#include "mil/patterns.h"

enum { AG__ANE_MAX_CHANNELS = 65536 };

typedef enum ag__severity {
    AG__WARNING,
    AG__ERROR,
    AG__RANGE /* depends on the values, so only the emulator can tell */
} ag__severity;

typedef enum ag__rule_id {
#define AG_RULE(id, name, severity, chips, scope, remedy, source) AG__RULE_##id,
#include "mil/rules.def"
#undef AG_RULE
    AG__N_RULES
} ag__rule_id;

typedef enum ag__rule_scope {
    AG__IN_TEXT,   /* the checker sees it */
    AG__IN_DEVICE, /* about buffers and the process: the device keeps it */
    AG__IN_VALUES  /* the emulator applies it */
} ag__rule_scope;

typedef struct ag__rule {
    const char    *name; /* "port-width" */
    ag__severity   severity;
    unsigned       chips;
    ag__rule_scope scope;
    const char    *remedy, *source;
} ag__rule;

const ag__rule *ag__rule_at(ag__rule_id id);

typedef struct ag__finding {
    ag__rule_id  rule;
    ag__severity severity;
    size_t       line;
    const char  *message; /* "<op> <variable> (<type>): <what is wrong>" */
} ag__finding;

/* Zeroed is empty. */
typedef struct ag__findings {
    AG__LIST(ag__finding) list; /* by line */
    size_t    n_errors;
    ag__arena arena;
} ag__findings;

/* Lists what breaks a rule on any of `chips`, and fails only when memory runs out. With NULL files,
 * blob records are not looked at. */
ag_status ag__mil_check(const ag__mil_program *program, ag__mil_files *files, unsigned chips,
                        ag__findings *out);
void      ag__findings_free(ag__findings *findings);

/* AG_ERR_UNSUPPORTED at the first error, as "line N: <message> [<rule>]. <remedy>". */
ag_status ag__findings_status(const ag__findings *findings);
/* Checks, and gives that status. */
ag_status ag__mil_require_rules(const ag__mil_program *program, ag__mil_files *files, unsigned chips);

/* On some chips a slice from an offset on the last axis turns values over 4094 into infinity, and no
 * seeded input would show that. It is safe only on what cannot be so large. */
ag_status ag__require_safe_slices(const ag__func *func, unsigned chips);

#endif
