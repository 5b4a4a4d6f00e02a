/* The anegrad command: finds the command that was asked for, and runs it. */
#include "cli.h"
#include "guard.h"

#include <errno.h>
#include <string.h>

typedef struct command {
    const char *name;
    int (*run)(const cli_call *call);
    const char *summary;
} command;

static const command commands[] = {
#define CLI_COMMAND(name, function, summary) {name, function, summary},
#include "commands.def"
#undef CLI_COMMAND
};

static bool starts_with_word(const char *name, const char *word) {
    size_t length = strcspn(name, " ");
    return strlen(word) == length && strncmp(name, word, length) == 0;
}

/* The command that `words` start with, and how many of them its name takes; or NULL. */
static const command *find(char **words, size_t *n_words) {
    for (size_t i = 0; i < CLI_COUNT(commands); i++) {
        const char *space = strchr(commands[i].name, ' ');
        *n_words          = space ? 2 : 1;
        if (!starts_with_word(commands[i].name, words[0])) continue;
        if (!space || (words[1] && strcmp(space + 1, words[1]) == 0)) return &commands[i];
    }
    return NULL;
}

/* All commands, or those whose first word is `group`. */
static void list_commands(FILE *stream, const char *group) {
    fputs("Usage: anegrad COMMAND [FLAGS]\n\nCommands:\n", stream);
    for (size_t i = 0; i < CLI_COUNT(commands); i++)
        if (!group || starts_with_word(commands[i].name, group))
            fprintf(stream, "  %-17s%s\n", commands[i].name, commands[i].summary);
    fputs("\n\"anegrad COMMAND --help\" lists a command's flags, and \"anegrad --version\" gives the "
          "version.\n",
          stream);
}

static bool asks_for_help(const char *word) {
    return word && (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0);
}

static int answer_unknown(char **words, bool wants_help) {
    bool is_group = false;
    for (size_t i = 0; i < CLI_COUNT(commands); i++)
        is_group |= starts_with_word(commands[i].name, words[0]);
    if (is_group && (!words[1] || asks_for_help(words[1]))) {
        wants_help |= words[1] != NULL;
        list_commands(wants_help ? stdout : stderr, words[0]);
        return wants_help ? CLI_DONE : CLI_USAGE;
    }
    char two_words[128];
    snprintf(two_words, sizeof two_words, "%s %s", words[0], words[1] ? words[1] : "");
    cli_suggestion first = {.word = words[0]}, both = {.word = two_words};
    for (size_t i = 0; i < CLI_COUNT(commands); i++)
        cli_suggest(strchr(commands[i].name, ' ') ? &both : &first, commands[i].name);
    const char *typed = is_group || both.best ? two_words : words[0];
    const char *meant = is_group || both.best ? both.best : first.best;
    if (meant) return cli_usage_error(NULL, "unknown command \"%s\"; did you mean \"%s\"?", typed, meant);
    return cli_usage_error(NULL, "unknown command \"%s\"", typed);
}

int cli_help(const cli_call *call) {
    if (!call->arguments[0] || asks_for_help(call->arguments[0])) {
        puts("anegrad trains, fine-tunes and runs transformers on the Apple Neural Engine and the CPU.\n");
        list_commands(stdout, NULL);
        return CLI_DONE;
    }
    size_t         n_words;
    const command *found = find(call->arguments, &n_words);
    if (!found) return answer_unknown(call->arguments, true);
    return found->run(&(cli_call){found->name, found->summary, (char *[]){"--help", NULL}, call->argv});
}

static int dispatch(char **argv) {
    char **words = argv + 1;
    if (asks_for_help(words[0])) return cli_help(&(cli_call){.arguments = words + 1, .argv = argv});
    if (strcmp(words[0], "--version") == 0) {
        printf("anegrad %s\n", ag_version());
        return CLI_DONE;
    }
    size_t         n_words;
    const command *found = find(words, &n_words);
    if (!found) return answer_unknown(words, false);
    return found->run(&(cli_call){found->name, found->summary, words + n_words, argv});
}

int main(int argc, char **argv) {
    cli_guard_process();
    if (argc < 2) {
        list_commands(stderr, NULL);
        return CLI_USAGE;
    }
    int exit_status = dispatch(argv);
    if (exit_status == CLI_DONE && (fflush(stdout) != 0 || ferror(stdout)))
        return cli_fail("cannot write to standard output: %s", strerror(errno));
    return exit_status;
}
