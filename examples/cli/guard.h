/* Protects every command from the state that its process was started in. */
#ifndef CLI_GUARD_H
#define CLI_GUARD_H

/* Call it before anything opens a file. */
void cli_guard_process(void);

#endif
