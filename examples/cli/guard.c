#include "guard.h"

#include "cli.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

/* A file that we open would otherwise take a closed stream's number, and get that stream's output. */
static void fill_closed_streams(void) {
    for (int descriptor = STDIN_FILENO; descriptor <= STDERR_FILENO; descriptor++)
        if (fcntl(descriptor, F_GETFD) < 0 && errno == EBADF && open("/dev/null", O_RDWR) < 0)
            _exit(CLI_FAILED);
}

static void write_to_stderr(const char *text) {
    if (write(STDERR_FILENO, text, strlen(text)) < 0) _exit(CLI_FAILED);
}

/* Several threads may fault at once, and the first one reports. */
static void on_bus_error(int number, siginfo_t *info, void *context) {
    static atomic_flag is_reported = ATOMIC_FLAG_INIT;
    static char        escaped[4096];
    const char        *path = ag_mapped_file_at(info->si_addr);
    (void)context;
    if (!path) {
        signal(number, SIG_DFL);
        raise(number);
        return;
    }
    while (atomic_flag_test_and_set(&is_reported))
        pause();
    ag_escape(path, strlen(path), false, escaped, sizeof escaped);
    write_to_stderr("anegrad: ");
    write_to_stderr(escaped);
    write_to_stderr(": the file was changed while it was in use, or its disk can no longer be read\n");
    _exit(CLI_FAILED);
}

void cli_guard_process(void) {
    fill_closed_streams();
    signal(SIGXFSZ, SIG_IGN); /* a write past `ulimit -f` then fails, and its file is cleaned up */
    struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO};
    sigemptyset(&action.sa_mask);
    sigaction(SIGBUS, &action, NULL);
}
