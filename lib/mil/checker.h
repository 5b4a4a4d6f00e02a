/* What check.c, which has the rules about programs, ports and types, shares with check_ops.c, which has
 * those about statements. */
#ifndef AG_MIL_CHECKER_H
#define AG_MIL_CHECKER_H

#include "mil/check.h"

typedef struct ag__blob_use {
    const char *path;
    uint64_t    offset;
    size_t      size_bytes, line;
} ag__blob_use;

typedef struct ag__checker {
    ag__mil_files *files;
    unsigned       chips;
    ag__findings  *findings;
    bool           out_of_memory;
    AG__LIST(ag__blob_use) blob_uses;
    bool *reduced; /* by variable: it is a reduction, or plain arithmetic on one */

    /* What is being looked at. */
    size_t              line;
    const char         *what, *name;
    const ag__mil_type *type; /* may be NULL */
} ag__checker;

/* Records a finding, if the rule holds for a chip that is being checked. */
void ag__checker_report(ag__checker *checker, ag__rule_id rule, const char *format, ...) AG__PRINTF(3);
/* For the worst case of a rule: an error, on every chip. */
void ag__checker_report_error(ag__checker *checker, ag__rule_id rule, const char *format, ...) AG__PRINTF(3);

void ag__check_statement(ag__checker *checker, const ag__mil_statement *statement);

#endif
