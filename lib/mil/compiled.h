/* Describing what Apple's compiler makes of a program: a folder of files, and the .hwx binary. The layout of
 * the binary is from freedomtan/coreml_to_ane_hwx and allbilly/ane. */
#ifndef AG_MIL_COMPILED_H
#define AG_MIL_COMPILED_H

#include "base/error.h"
#include "base/report.h"

/* Reports the chip and the segments. AG_ERR_FILE if the bytes are not a whole .hwx. */
ag_status ag__hwx_describe(const unsigned char *bytes, size_t size_bytes, const ag__report *report);

/* A row for each file under a folder, or for the one file, and the rows above for each .hwx. */
ag_status ag__compiled_describe(const char *path, const ag__report *report);

#endif
