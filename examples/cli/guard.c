#include "guard.h"

#include "cli.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#if defined(__linux__) && defined(__GLIBC__)
static double process_limit(int resource) {
    struct rlimit limit;
    return getrlimit(resource, &limit) == 0 ? (double)limit.rlim_cur : (double)RLIM_INFINITY;
}

/* OpenBLAS starts a thread for each core as it is loaded. Each takes about 136 MB of address space, and
 * retries forever if `ulimit -v` refuses it, so the process can never exit. Only an environment variable
 * stops that. So this runs before any library is set up, and under a tight limit starts the command again
 * with the variable set. */
static void avoid_blas_threads(int argc, char **argv, char **environment) {
    static char setting[] = "OPENBLAS_NUM_THREADS=1";
    double      roomy     = 4 * 136e6 * (double)sysconf(_SC_NPROCESSORS_CONF);
    size_t      count     = 0;
    (void)argc;
    if (process_limit(RLIMIT_AS) >= roomy && process_limit(RLIMIT_DATA) >= roomy) return;
    for (; environment[count]; count++)
        if (strcmp(environment[count], setting) == 0) return;
    char *changed[count + 2], path[PATH_MAX] = "";
    changed[0] = setting; /* the first of a name counts */
    memcpy(changed + 1, environment, (count + 1) * sizeof *changed);
    if (readlink("/proc/self/exe", path, sizeof path - 1) > 0) execve(path, argv, changed);
}

__attribute__((section(".preinit_array"),
               used)) static void (*const before_libraries)(int, char **, char **) = avoid_blas_threads;
#endif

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

static volatile sig_atomic_t is_stopped;

static void on_stop(int number) {
    (void)number;
    is_stopped = 1;
}

void cli_catch_stop(int number, struct sigaction *before) {
    struct sigaction action = {.sa_handler = on_stop, .sa_flags = (int)(SA_RESTART | SA_RESETHAND)};
    sigemptyset(&action.sa_mask);
    is_stopped = 0;
    sigaction(number, NULL, before);
    if (number != SIGHUP || before->sa_handler != SIG_IGN)
        sigaction(number, &action, NULL); /* nohup's stays */
}

int cli_should_stop(void *unused) {
    (void)unused;
    return is_stopped;
}
