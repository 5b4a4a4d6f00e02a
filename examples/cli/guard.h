/* Protects every command from its surroundings: limits, closed streams and signals. */
#ifndef CLI_GUARD_H
#define CLI_GUARD_H

#include <signal.h>

/* Call it before anything opens a file. */
void cli_guard_process(void);

/* From now on, that signal makes cli_should_stop true, and a second one ends the process. To undo this,
 * pass *before to sigaction. */
void cli_catch_stop(int number, struct sigaction *before);
int  cli_should_stop(void *unused); /* an ag_stop_fn */

#endif
