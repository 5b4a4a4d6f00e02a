/* Parses a command's arguments by its table of flags, and prints its help from the same table. */
#include "cli.h"

#include <assert.h>
#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_FLAGS = 128, HELP_COLUMN = 28, HELP_WIDTH = 82 };

typedef struct parser {
    const cli_call *call;
    const cli_flag *flags;
    size_t          n_flags;
    char          **next; /* argument */
    bool            seen[MOST_FLAGS];
} parser;

/* Prints "--seq N", "--json" or "FILE", and returns its width. */
static int print_form(const cli_flag *flag) {
    return printf("%s%s%s%s", flag->name ? flag->name : "", flag->name && flag->value ? " " : "",
                  flag->value ? flag->value : "", flag->list ? "..." : "");
}

/* Breaks the text at spaces. Lines after the first start at the help's column. */
static void print_wrapped(const char *text, int indent) {
    for (; strlen(text) > HELP_WIDTH; indent = HELP_COLUMN) {
        int length = HELP_WIDTH;
        while (length > 0 && text[length] != ' ')
            length--;
        if (length == 0) break;
        printf("%*s%.*s\n", indent, "", length, text);
        text += length + 1;
    }
    printf("%*s%s\n", indent, "", text);
}

static void print_help(const parser *p) {
    printf("Usage: anegrad %s", p->call->name);
    for (const cli_flag *flag = p->flags; flag < p->flags + p->n_flags; flag++) {
        if (flag->name && !flag->required) continue;
        fputs(flag->required ? " " : " [", stdout);
        print_form(flag);
        fputs(flag->required ? "" : "]", stdout);
    }
    printf(" [FLAGS]\n\n%s.\n\n", p->call->summary);
    for (const cli_flag *flag = p->flags; flag < p->flags + p->n_flags; flag++) {
        int width = printf("  ");
        width += print_form(flag);
        if (width + 2 > HELP_COLUMN) width = printf("\n") - 1;
        print_wrapped(flag->help, HELP_COLUMN - width);
    }
}

static const char *label(const cli_flag *flag) {
    return flag->name ? flag->name : flag->value;
}

static int check_range(const parser *p, const cli_flag *flag, double number, const char *value) {
    if (number < flag->min)
        return cli_usage_error(p->call, "%s must be at least %.15g, not %s", label(flag), flag->min, value);
    if (flag->max != 0 && number > flag->max)
        return cli_usage_error(p->call, "%s must be at most %.15g, not %s", label(flag), flag->max, value);
    return CLI_DONE;
}

static int store_whole_number(const parser *p, const cli_flag *flag, const char *value) {
    char *end;
    errno                     = 0;
    unsigned long long number = strtoull(value, &end, 10);
    if (!isdigit((unsigned char)*value) || *end)
        return cli_usage_error(p->call, "%s takes a whole number, not \"%s\"", label(flag), value);
    if (errno || (flag->size && number > PTRDIFF_MAX))
        return cli_usage_error(p->call, "%s is too large: %s", label(flag), value);
    if (flag->size) *flag->size = (size_t)number;
    if (flag->seed) *flag->seed = number;
    return check_range(p, flag, (double)number, value);
}

static int store_number(const parser *p, const cli_flag *flag, const char *value) {
    char *end;
    *flag->number = strtod(value, &end);
    if (end == value || *end || !isfinite(*flag->number))
        return cli_usage_error(p->call, "%s takes a number, not \"%s\"", label(flag), value);
    return check_range(p, flag, *flag->number, value);
}

static bool is_choice(const char *choices, const char *value) {
    for (size_t length;; choices += length + 1) {
        length = strcspn(choices, "|");
        if (strlen(value) == length && strncmp(choices, value, length) == 0) return true;
        if (!choices[length]) return false;
    }
}

static int store(parser *p, const cli_flag *flag, const char *value) {
    p->seen[flag - p->flags] = true;
    if (flag->given) *flag->given = true;
    if (flag->size || flag->seed) return store_whole_number(p, flag, value);
    if (flag->number) return store_number(p, flag, value);
    if (flag->text && strchr(flag->value, '|') && !is_choice(flag->value, value))
        return cli_usage_error(p->call, "%s takes %s, not \"%s\"", label(flag), flag->value, value);
    if (flag->list && flag->list->count == CLI_LIST_CAPACITY)
        return cli_usage_error(p->call, "%s takes at most %d values", label(flag), CLI_LIST_CAPACITY);
    if (flag->list) flag->list->items[flag->list->count++] = value;
    if (flag->text) *flag->text = value;
    if (flag->on) *flag->on = true;
    return CLI_DONE;
}

static bool is_flag(const char *argument) {
    return argument[0] == '-' && (argument[1] == '-' || isalpha((unsigned char)argument[1]));
}

/* The flag that "--name" or "--name=value" spells, or NULL. */
static const cli_flag *find(const parser *p, const char *argument) {
    size_t length = strcspn(argument, "=");
    for (const cli_flag *flag = p->flags; flag < p->flags + p->n_flags; flag++)
        if (flag->name && strlen(flag->name) == length && strncmp(flag->name, argument, length) == 0)
            return flag;
    return NULL;
}

static int refuse_unknown(const parser *p, const char *argument) {
    char name[64];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(argument, "="), argument);
    cli_suggestion suggestion = {.word = name};
    for (size_t i = 0; i < p->n_flags; i++)
        if (p->flags[i].name) cli_suggest(&suggestion, p->flags[i].name);
    if (!suggestion.best) return cli_usage_error(p->call, "unknown flag %s", name);
    return cli_usage_error(p->call, "unknown flag %s; did you mean %s?", name, suggestion.best);
}

static int take_flag(parser *p, const char *argument) {
    const cli_flag *flag   = find(p, argument);
    const char     *equals = strchr(argument, '=');
    if (!flag) return refuse_unknown(p, argument);
    if (flag->on)
        return equals ? cli_usage_error(p->call, "%s takes no value", flag->name) : store(p, flag, "");
    if (!equals && (!*p->next || find(p, *p->next)))
        return cli_usage_error(p->call, "%s needs a value: %s", flag->name, flag->value);
    int exit_status = store(p, flag, equals ? equals + 1 : *p->next++);
    while (exit_status == CLI_DONE && flag->list && *p->next && !is_flag(*p->next))
        exit_status = store(p, flag, *p->next++);
    return exit_status;
}

static int take_positional(parser *p, const char *argument) {
    for (size_t i = 0; i < p->n_flags; i++)
        if (!p->flags[i].name && (!p->seen[i] || p->flags[i].list)) return store(p, &p->flags[i], argument);
    return cli_usage_error(p->call, "unexpected argument \"%s\"", argument);
}

bool cli_parse(const cli_call *call, const cli_flag *flags, size_t n_flags, int *exit_status) {
    assert(n_flags <= MOST_FLAGS);
    parser p          = {call, flags, n_flags, .next = call->arguments};
    bool   past_flags = false;
    for (*exit_status = CLI_DONE; *p.next && *exit_status == CLI_DONE;) {
        const char *argument = *p.next++;
        if (past_flags || !is_flag(argument)) {
            *exit_status = take_positional(&p, argument);
        } else if (strcmp(argument, "--help") == 0 || strcmp(argument, "-h") == 0) {
            print_help(&p);
            return false;
        } else if (strcmp(argument, "--") == 0) {
            past_flags = true;
        } else {
            *exit_status = take_flag(&p, argument);
        }
    }
    for (size_t i = 0; i < n_flags && *exit_status == CLI_DONE; i++)
        if (flags[i].required && !p.seen[i])
            *exit_status = cli_usage_error(call, "%s is required: %s", label(&flags[i]), flags[i].help);
    return *exit_status == CLI_DONE;
}
