/* The process itself: signals, the machine's sleep, and restarting with exec. */
#include "machine.h"
#include "run.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#ifdef __APPLE__
#include <mach-o/dyld.h>
#endif

/* Restarts in quick succession have been seen to break the ANE's compiler for the whole machine. */
#define SHORTEST_LIFE_SECONDS 1.0

/* ---- Signals. ---- */

static const int    stop_signals[] = {SIGINT, SIGTERM, SIGHUP};
static atomic_bool  is_deferring;
static atomic_llong interrupted_at_ms; /* 0 until a signal comes */

/* A second Ctrl-C gives up on the save. One that follows at once is only the first again: wrappers such
 * as `timeout` signal both the process and its group. */
static void on_signal(int number) {
    long long now = 1 + (long long)(1e3 * train_now()), first = 0; /* NOLINT(bugprone-signal-handler) */
    bool      is_first = atomic_compare_exchange_strong(&interrupted_at_ms, &first, now);
    if (!is_deferring || (!is_first && number == SIGINT && now - first > 1000)) _exit(CLI_INTERRUPTED);
}

static void block_stop_signals(int how) {
    sigset_t signals;
    sigemptyset(&signals);
    for (size_t i = 0; i < CLI_COUNT(stop_signals); i++)
        sigaddset(&signals, stop_signals[i]);
    pthread_sigmask(how, &signals, NULL);
}

void train_catch_signals(void) {
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART}, before;
    sigemptyset(&action.sa_mask);
    for (size_t i = 0; i < CLI_COUNT(stop_signals); i++) {
        sigaction(stop_signals[i], NULL, &before);
        bool is_under_nohup = stop_signals[i] == SIGHUP && before.sa_handler == SIG_IGN;
        if (!is_under_nohup) sigaction(stop_signals[i], &action, NULL);
    }
    /* A closed pipe or a capped file then fails one write, and does not end the run unsaved. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    block_stop_signals(SIG_UNBLOCK); /* a restart holds them back across exec */
}

void train_defer_signals(void) {
    is_deferring = true;
}

bool train_is_interrupted(void) {
    return interrupted_at_ms != 0;
}

/* ---- Sleep. ---- */

#ifdef __APPLE__
/* caffeinate holds the assertion until we end it or, however we die, until this process is gone. */
void train_hold_off_sleep(bool hold) {
    static pid_t child;
    if (child) {
        kill(child, SIGTERM);
        waitpid(child, NULL, 0);
        child = 0;
    }
    if (!hold) return;
    char own_id[16];
    snprintf(own_id, sizeof own_id, "%d", (int)getpid());
    char *const arguments[] = {"/usr/bin/caffeinate", "-i", "-w", own_id, NULL}, *const environment[] = {
                                                                                     NULL};
    int number = posix_spawn(&child, arguments[0], NULL, NULL, arguments, environment);
    if (number == 0) return;
    child = 0;
    cli_fail("the Mac may sleep during the run: %s: %s", arguments[0], strerror(number));
}
#else
void train_hold_off_sleep(bool hold) {
    (void)hold;
}
#endif

/* ---- Going on. ---- */

/* The command line with --out and --resume, to be freed with free(); NULL when memory runs out. */
static char **resume_arguments(const train_run *run) {
    size_t count = 0;
    while (run->call->argv[count])
        count++;
    char **arguments = calloc(count + 4, sizeof *arguments);
    if (!arguments) return NULL;
    memcpy(arguments, run->call->argv, count * sizeof *arguments);
    if (!run->options.out) {
        arguments[count++] = "--out";
        arguments[count++] = (char *)run->out;
    }
    if (!run->options.resume) arguments[count] = "--resume";
    return arguments;
}

static void print_shell_word(const char *word) {
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789+,-./:=@_";
    const char       *quote   = *word && !word[strspn(word, plain)] ? "" : "'";
    fprintf(stderr, " %s", quote);
    for (; *word; word++)
        if (*word == '\'')
            fputs("'\\''", stderr);
        else
            fputc(*word, stderr);
    fputs(quote, stderr);
}

void train_print_resume_command(const train_run *run) {
    char **arguments = run->rank ? NULL : resume_arguments(run);
    if (!arguments) return;
    fputs(run->exchange ? "To continue, with any number of ranks:\n " : "To continue:\n ", stderr);
    for (char **word = arguments; *word; word++)
        print_shell_word(*word);
    fputc('\n', stderr);
    free(arguments);
}

static void execute_self(const char *name, char **arguments) {
    char path[PATH_MAX] = "";
#ifdef __APPLE__
    uint32_t capacity = sizeof path;
    bool     is_found = _NSGetExecutablePath(path, &capacity) == 0;
#else
    bool is_found = readlink("/proc/self/exe", path, sizeof path - 1) > 0;
#endif
    if (is_found) execv(path, arguments);
    execvp(name, arguments);
}

int train_restart(train_run *run) {
    while (train_now() - run->started_at < SHORTEST_LIFE_SECONDS && !train_is_interrupted())
        nanosleep(&(struct timespec){.tv_nsec = 20000000}, NULL);
    char **arguments = resume_arguments(run);
    if (!arguments) return cli_fail("out of memory");
    block_stop_signals(SIG_BLOCK);
    if (!train_is_interrupted()) execute_self(run->call->argv[0], arguments);
    int status = train_is_interrupted() ? CLI_INTERRUPTED : cli_fail("cannot restart: %s", strerror(errno));
    free(arguments);
    train_print_resume_command(run);
    return status;
}
