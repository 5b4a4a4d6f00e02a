/* The process itself: signals, the machine's sleep, and restarting with exec. */
#include "command.h"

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

static double started_at;

double train_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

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
    started_at              = train_now();
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART}, before;
    sigemptyset(&action.sa_mask);
    for (size_t i = 0; i < CLI_COUNT(stop_signals); i++) {
        sigaction(stop_signals[i], NULL, &before);
        bool is_under_nohup = stop_signals[i] == SIGHUP && before.sa_handler == SIG_IGN;
        if (!is_under_nohup) sigaction(stop_signals[i], &action, NULL);
    }
    signal(SIGPIPE, SIG_IGN); /* a closed pipe then fails one write, and does not end the run unsaved */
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
static char **resume_arguments(const cli_call *call, const train_options *options, const char *out) {
    size_t count = 0;
    while (call->argv[count])
        count++;
    char **arguments = calloc(count + 4, sizeof *arguments);
    if (!arguments) return NULL;
    memcpy(arguments, call->argv, count * sizeof *arguments);
    if (!options->run.out) {
        arguments[count++] = "--out";
        arguments[count++] = (char *)out;
    }
    if (!options->run.resume) arguments[count] = "--resume";
    return arguments;
}

static void put_shell_word(FILE *stream, const char *word) {
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789+,-./:=@_";
    bool              has_control_code = false;
    for (const char *at = word; *at; at++)
        has_control_code |= (unsigned char)*at < ' ' || *at == 0x7f;
    if (*word && !word[strspn(word, plain)]) {
        fputs(word, stream);
        return;
    }
    fputs(has_control_code ? "$'" : "'", stream); /* the first form takes escapes, in bash and zsh */
    for (; *word; word++)
        if (has_control_code && ((unsigned char)*word < ' ' || strchr("\x7f'\\", *word)))
            fprintf(stream, "\\%03o", (unsigned)*word);
        else if (*word == '\'')
            fputs("'\\''", stream);
        else
            fputc(*word, stream);
    fputc('\'', stream);
}

char *train_command_line(char *const *arguments) {
    char  *line = NULL;
    size_t length;
    FILE  *stream = open_memstream(&line, &length);
    if (!stream) return NULL;
    for (char *const *word = arguments; *word; word++) {
        if (word != arguments) fputc(' ', stream);
        put_shell_word(stream, *word);
    }
    if (fclose(stream) == 0) return line;
    free(line);
    return NULL;
}

void train_print_resume_command(const cli_call *call, const train_options *options, const char *out) {
    char **arguments = resume_arguments(call, options, out);
    char  *line      = arguments ? train_command_line(arguments) : NULL;
    if (line)
        cli_print(stderr, "To continue%s:\n  %s\n",
                  options->run.exchange                 ? ", with any number of ranks"
                  : train_reads_standard_input(options) ? ", with the same standard input"
                                                        : "",
                  line);
    free(line);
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

int train_restart(const cli_call *call, const train_options *options, const char *out) {
    while (train_now() - started_at < SHORTEST_LIFE_SECONDS && !train_is_interrupted())
        nanosleep(&(struct timespec){.tv_nsec = 20000000}, NULL);
    char **arguments = resume_arguments(call, options, out);
    if (!arguments) return cli_fail("out of memory");
    block_stop_signals(SIG_BLOCK);
    if (!train_is_interrupted()) execute_self(call->argv[0], arguments);
    int status = train_is_interrupted() ? CLI_INTERRUPTED : cli_fail("cannot restart: %s", strerror(errno));
    free(arguments);
    train_print_resume_command(call, options, out);
    return status;
}
