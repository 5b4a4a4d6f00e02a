/* Formats that anegrad does not read. Each is refused by its name, with a way to convert it. */
#ifndef AG_TEXT_FOREIGN_H
#define AG_TEXT_FOREIGN_H

#include "text/span.h"

/* Fails if `start`, the first bytes of a file, shows such a format. *is_data says whether it may hold a data
 * set. */
ag_status ag__refuse_foreign(const char *path, ag__span start, bool *is_data);

#endif
