/* Progress on stderr: a live panel in a terminal, plain lines anywhere else. The cursor rests at the top of
 * the panel, so erasing from there down makes room for a message or for the next picture. */
#include "command.h"

#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { PLOT_ROWS = 10, MAX_COLUMNS = 100, MARGIN = 10, BAR_COLUMNS = 24, CURVE_POINTS = 512 };

#define FRAME_SECONDS 0.1
#define ERASE_BELOW "\r\033[J"

typedef enum colour { PLAIN = 0, BOLD = 1, DIM = 2, YELLOW = 33, CYAN = 36 } colour;

void train_say(const train_view *view, const char *format, ...) {
    if (view->is_silent) return;
    char    message[2 * PATH_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    if (view->is_live) fputs(ERASE_BELOW, stderr);
    cli_log(NULL, message);
}

void train_log(void *view, const char *message) {
    train_say(view, "%s", message);
}

static ag_run_info describe(const ag_run *run) {
    ag_run_info info = AG_INIT(ag_run_info);
    ag_run_describe(run, &info);
    return info;
}

static void print_line(const ag_run *run) {
    ag_run_info info         = describe(run);
    char        held_out[64] = "";
    if (!isnan(info.sample_val_loss))
        snprintf(held_out, sizeof held_out, "  held-out sample %s", CLI_FIGURE(info.sample_val_loss, "loss"));
    fprintf(stderr, "step %zu/%zu  loss %s%s  %s tokens/s  %s left\n", info.step, info.steps,
            CLI_FIGURE(info.loss, "loss"), held_out, CLI_FIGURE(info.tokens_per_s, "count"),
            CLI_FIGURE(info.seconds_left, "seconds"));
}

/* ---- The loss curve, in braille cells of 2 x 4 dots, on a logarithmic axis. ---- */

typedef struct plot {
    int           rows, columns;
    double        low, high, steps;
    unsigned char dots[PLOT_ROWS][MAX_COLUMNS];
    bool          is_marked[PLOT_ROWS][MAX_COLUMNS]; /* by a held-out loss */
} plot;

static int scale(double share, int n_dots) {
    return (int)lround(fmin(fmax(share, 0), 1) * (n_dots - 1));
}

static int dot_x(const plot *p, double step) {
    return scale(step / p->steps, 2 * p->columns);
}

static int dot_y(const plot *p, double loss) {
    return scale(log(p->high / loss) / log(p->high / p->low), 4 * p->rows);
}

static void draw_segment(plot *p, int x0, int y0, int x1, int y1) {
    static const unsigned char bits[4][2] = {{0x01, 0x08}, {0x02, 0x10}, {0x04, 0x20}, {0x40, 0x80}};
    int                        length     = abs(x1 - x0) + abs(y1 - y0) + 1;
    for (int i = 1; i <= length; i++) {
        int x = x0 + (int)lround((double)((x1 - x0) * i) / length);
        int y = y0 + (int)lround((double)((y1 - y0) * i) / length);
        p->dots[y / 4][x / 2] |= bits[y % 4][x % 2];
    }
}

typedef struct curve {
    double steps[CURVE_POINTS], values[CURVE_POINTS];
    size_t count;
} curve;

/* Widens the plot's range to hold it. */
static void read_curve(const ag_run *run, const char *name, curve *read, plot *p) {
    size_t count = ag_run_read_curve(run, name, read->steps, read->values, CURVE_POINTS);
    read->count  = count < CURVE_POINTS ? count : CURVE_POINTS;
    for (size_t i = 0; i < read->count; i++) {
        p->low  = fmin(p->low, read->values[i]);
        p->high = fmax(p->high, read->values[i]);
    }
}

/* Points that fall in one column of dots are averaged. */
static void draw_curve(plot *p, const curve *line) {
    int last_x = -1, last_y = -1;
    for (size_t i = 0; i < line->count;) {
        int    x   = dot_x(p, line->steps[i]);
        double sum = 0, count = 0;
        for (; i < line->count && dot_x(p, line->steps[i]) == x; i++, count++)
            sum += line->values[i];
        int y = dot_y(p, sum / count);
        draw_segment(p, last_x < 0 ? x : last_x, last_x < 0 ? y : last_y, x, y);
        last_x = x;
        last_y = y;
    }
}

static void fill_plot(plot *p, const ag_run *run) {
    curve loss, held_out;
    p->low  = INFINITY;
    p->high = 0;
    read_curve(run, "loss", &loss, p);
    read_curve(run, "val_loss", &held_out, p);
    if (!loss.count) p->rows = 0;
    if (!p->rows) return;
    p->low  = fmax(p->low, 1e-3);
    p->high = fmax(p->high, 1.01 * p->low);
    draw_curve(p, &loss);
    for (size_t i = 0; i < held_out.count; i++)
        p->is_marked[dot_y(p, held_out.values[i]) / 4][dot_x(p, held_out.steps[i]) / 2] = true;
}

/* ---- The panel. ---- */

typedef struct panel {
    FILE             *stream;
    const train_view *view;
} panel;

static void CLI_PRINTF(3) put(const panel *out, colour shade, const char *format, ...) {
    if (out->view->has_colour && shade) fprintf(out->stream, "\033[%dm", shade);
    va_list arguments;
    va_start(arguments, format);
    vfprintf(out->stream, format, arguments);
    va_end(arguments);
    if (out->view->has_colour && shade) fputs("\033[0m", out->stream);
}

static const char *glyph(const panel *out, const char *unicode, const char *ascii) {
    return out->view->has_unicode ? unicode : ascii;
}

static void put_cell(const panel *out, unsigned dots, bool is_marked) {
    const char braille[] = {'\xe2', (char)(0xa0 | dots >> 6), (char)(0x80 | (dots & 0x3f)),
                            '\0'}; /* U+28xx */
    if (is_marked)
        put(out, YELLOW, "%s", glyph(out, "•", "o"));
    else if (dots)
        put(out, CYAN, "%s", glyph(out, braille, dots & 0x1b ? "'" : "."));
    else
        put(out, PLAIN, " ");
}

static void put_plot(const panel *out, const plot *p) {
    for (int row = 0; row < p->rows; row++) {
        double loss = p->high * pow(p->low / p->high, (double)row / (p->rows - 1));
        if (row % 3 == 0 || row == p->rows - 1)
            put(out, DIM, "%#*.3g %s", MARGIN - 2, loss, glyph(out, "┤", "+"));
        else
            put(out, DIM, "%*s %s", MARGIN - 2, "", glyph(out, "│", "|"));
        for (int column = 0; column < p->columns; column++)
            put_cell(out, p->dots[row][column], p->is_marked[row][column]);
        put(out, PLAIN, "\n");
    }
}

static void put_progress(const panel *out, const ag_run_info *info) {
    double share = (double)info->step / (double)info->steps;
    put(out, PLAIN, "  ");
    for (int i = 0; i < BAR_COLUMNS; i++) {
        bool is_done = i < (int)(share * BAR_COLUMNS);
        put(out, is_done ? CYAN : DIM, "%s", is_done ? glyph(out, "━", "#") : glyph(out, "─", "-"));
    }
    put(out, BOLD, " %3.0f%%", floor(100 * share));
    put(out, PLAIN, "  step %s of %s", CLI_FIGURE(info->step, "count"), CLI_FIGURE(info->steps, "count"));
    if (*out->view->activity)
        put(out, YELLOW, "  %s\n", out->view->activity);
    else
        put(out, PLAIN, "  %s left\n", CLI_FIGURE(info->seconds_left, "seconds"));
}

static void put_figures(const panel *out, const ag_run_info *info) {
    put(out, DIM, "  smoothed loss ");
    put(out, CYAN, "%s", CLI_FIGURE(info->smooth_loss, "loss"));
    if (!isnan(info->sample_val_loss)) {
        put(out, DIM, "  held-out sample ");
        put(out, YELLOW, "%s", CLI_FIGURE(info->sample_val_loss, "loss"));
    }
    put(out, DIM, "  lr ");
    put(out, PLAIN, "%.1e  %s", info->learning_rate, CLI_FIGURE(info->tokens_per_s, "count"));
    put(out, DIM, " tokens/s");
    if (info->checkpoint) put(out, DIM, "  saved at %s", CLI_FIGURE(info->checkpoint_step, "count"));
    put(out, PLAIN, "\n");
}

/* Built in memory and written at once, so that it does not flicker. Long lines are clipped, not wrapped. */
static void draw_panel(const train_view *view, const ag_run *run, bool stays) {
    ag_run_info    info = describe(run);
    struct winsize size = {0};
    ioctl(STDERR_FILENO, TIOCGWINSZ, &size);
    int  width = size.ws_col ? size.ws_col : 80, height = size.ws_row ? size.ws_row : 24;
    plot p = {.rows    = height > PLOT_ROWS + 5 && width > 3 * MARGIN ? PLOT_ROWS : 0,
              .columns = (width < MAX_COLUMNS ? width : MAX_COLUMNS) - MARGIN - 2,
              .steps   = (double)info.steps};
    fill_plot(&p, run);

    char  *text = NULL;
    size_t length;
    panel  out = {open_memstream(&text, &length), view};
    if (!out.stream) return;
    fputs(ERASE_BELOW "\033[?7l\n", out.stream);
    put_plot(&out, &p);
    put_progress(&out, &info);
    put_figures(&out, &info);
    fputs("\033[?7h\n", out.stream);
    if (!stays) fprintf(out.stream, "\033[%dA", p.rows + 4);
    if (fclose(out.stream) == 0) fwrite(text, 1, length, stderr);
    free(text);
}

/* ---- When to show what. ---- */

static bool locale_is_utf8(void) {
    static const char *const names[] = {"LC_ALL", "LC_CTYPE", "LANG"};
    for (size_t i = 0; i < CLI_COUNT(names); i++) {
        const char *value = getenv(names[i]);
        if (value && *value) return strcasestr(value, "utf-8") || strcasestr(value, "utf8");
    }
    return false;
}

void train_open_view(train_view *view, const ag_device *device, const ag_run *run) {
    const char *terminal = getenv("TERM"), *no_colour = getenv("NO_COLOR");
    ag_run_info info  = describe(run);
    view->is_live     = isatty(STDERR_FILENO) && terminal && strcmp(terminal, "dumb") != 0;
    view->has_unicode = locale_is_utf8();
    view->has_colour  = !no_colour || !*no_colour;
    view->opened_at   = train_now();
    view->first_step = view->shown_step = info.step;
    train_say(view, "training %s parameters on %s tokens (%s, %s) into %s",
              CLI_FIGURE(info.estimate->n_trainable, "count"), CLI_FIGURE(info.data->n_tokens, "count"),
              ag_device_name(device), ag_device_precision(device), info.out);
}

/* Lines come more slowly as the run gets older, down to one a minute. */
static void show_step(train_view *view, const ag_run_event *event) {
    double now      = train_now();
    double pause    = view->is_live ? FRAME_SECONDS : fmin(fmax((now - view->opened_at) / 10, 2), 60);
    *view->activity = '\0';
    if (view->shown_step > view->first_step && now - view->shown_at < pause) return;
    view->shown_at   = now;
    view->shown_step = event->step;
    if (view->is_live)
        draw_panel(view, event->run, false);
    else
        print_line(event->run);
}

static void show_activity(train_view *view, const ag_run_event *event) {
    if (!view->is_live || strcmp(event->name, "training") == 0 || strcmp(event->name, view->activity) == 0)
        return;
    snprintf(view->activity, sizeof view->activity, "%s", event->name);
    draw_panel(view, event->run, false);
}

void train_show_event(train_view *view, const ag_run_event *event) {
    if (view->is_silent) return;
    if (event->kind == AG_RUN_VALIDATED && strcmp(event->name, "initial_val_loss") == 0)
        train_say(view, "the held-out loss before training is %s", CLI_FIGURE(event->value, "loss"));
    if (event->step == view->first_step) return;
    if (event->kind == AG_RUN_STEPPED) show_step(view, event);
    if (event->kind == AG_RUN_WORKING) show_activity(view, event);
}

void train_close_view(train_view *view, const ag_run *run) {
    size_t step     = describe(run).step;
    bool   has_news = !view->is_silent && step > view->first_step;
    *view->activity = '\0';
    if (has_news && view->is_live)
        draw_panel(view, run, true);
    else if (has_news && view->shown_step < step)
        print_line(run);
    view->is_live = false;
}
