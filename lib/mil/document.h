/* What the public ag_mil is: a parsed program, with the place that it came from. */
#ifndef AG_MIL_DOCUMENT_H
#define AG_MIL_DOCUMENT_H

#include <anegrad/mil.h>

#include "mil/blob.h"

struct ag_mil {
    ag__mil_program *program;
    ag__mil_files    files;
    char            *path, *folder; /* either may be NULL */
};

/* Returns `status`, and puts the program's path before the message of a failure. */
ag_status ag__mil_locate(const ag_mil *mil, ag_status status);

#endif
