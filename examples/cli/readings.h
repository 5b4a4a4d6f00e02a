/* A report from the library, as tables or as JSON. Tables appear row by row, so a crash shows where it
 * happened. JSON is held back until the end, and dropped after a failure. */
#ifndef CLI_READINGS_H
#define CLI_READINGS_H

#include "cli.h"

enum { CLI_SECTION_BYTES = 64 };

typedef struct cli_readings {
    bool     as_json;
    cli_json json;
    char    *held;
    size_t   held_bytes;
    char     section[CLI_SECTION_BYTES];
} cli_readings;

/* In JSON, opens the member `key`, which the caller closes. Returns an exit status. */
int  cli_readings_begin(cli_readings *self, const char *key, char bracket);
void cli_readings_add(cli_readings *self, const ag_reading *row);
/* Returns the exit status for `status`, whose message it prints. */
int cli_readings_end(cli_readings *self, ag_status status);

#endif
