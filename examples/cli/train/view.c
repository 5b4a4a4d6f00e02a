/* Progress on stderr: a live panel in a terminal, plain lines anywhere else. The cursor rests at the top of
 * the panel, so erasing from there down makes room for a message or for the next picture. */
#include "machine.h"
#include "run.h"
#include "units.h"

#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { PLOT_ROWS = 10, MAX_COLUMNS = 100, MARGIN = 10, BAR_COLUMNS = 24 };

#define FRAME_SECONDS 0.1
#define ERASE_BELOW "\r\033[J"

typedef enum colour { PLAIN = 0, BOLD = 1, DIM = 2, YELLOW = 33, CYAN = 36 } colour;

void train_say(const train_run *run, const char *format, ...) {
    if (run->rank) return;
    char    message[2 * PATH_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    if (run->view.is_live) fputs(ERASE_BELOW, stderr);
    cli_log(NULL, message);
}

void train_log(void *run, const char *message) {
    train_say(run, "%s", message);
}

/* ---- The figures that both forms show. ---- */

static double last_value(const train_curve *curve) {
    return curve->count ? curve->points[curve->count - 1].value : NAN;
}

/* Once there are enough steps to spread them over, validations and saves are counted in. */
static double seconds_left(const train_run *run) {
    double n_taken  = (double)(run->state.step - run->first_step);
    double pace     = n_taken > 500 ? (train_now() - run->started_at) / n_taken : run->recent_seconds;
    double by_steps = (double)(run->state.steps - run->state.step) * pace;
    double by_clock = run->options.budget_seconds - train_elapsed(run);
    bool   is_timed = run->options.budget_seconds > 0 && run->state.steps < run->options.trainer.steps;
    return is_timed && run->state.step < run->state.steps ? by_clock : by_steps;
}

static train_words speed(const train_run *run) {
    return train_count((double)train_step_tokens(run) / run->recent_seconds);
}

static void print_line(const train_run *run) {
    const train_state *state        = &run->state;
    char               held_out[64] = "";
    if (run->metrics.val_loss.count)
        snprintf(held_out, sizeof held_out, "  held-out %s",
                 train_loss(last_value(&run->metrics.val_loss)).text);
    fprintf(stderr, "step %zu/%zu  loss %s%s  %s tokens/s  %s left\n", state->step, state->steps,
            train_loss(state->loss).text, held_out, speed(run).text, train_duration(seconds_left(run)).text);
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

/* Points that fall in one column of dots are averaged. */
static void draw_curve(plot *p, const train_curve *curve) {
    int last_x = -1, last_y = -1;
    for (size_t i = 0; i < curve->count;) {
        int    x   = dot_x(p, curve->points[i].step);
        double sum = 0, count = 0;
        for (; i < curve->count && dot_x(p, curve->points[i].step) == x; i++, count++)
            sum += curve->points[i].value;
        int y = dot_y(p, sum / count);
        draw_segment(p, last_x < 0 ? x : last_x, last_x < 0 ? y : last_y, x, y);
        last_x = x;
        last_y = y;
    }
}

static void fill_plot(plot *p, const train_metrics *metrics) {
    p->low  = INFINITY;
    p->high = 0;
    train_curve_range(&metrics->loss, &p->low, &p->high);
    train_curve_range(&metrics->val_loss, &p->low, &p->high);
    p->low  = fmax(p->low, 1e-3);
    p->high = fmax(p->high, 1.01 * p->low);
    draw_curve(p, &metrics->loss);
    for (size_t i = 0; i < metrics->val_loss.count; i++) {
        const train_point *point                                            = &metrics->val_loss.points[i];
        p->is_marked[dot_y(p, point->value) / 4][dot_x(p, point->step) / 2] = true;
    }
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

static void put_progress(const panel *out, const train_run *run) {
    const train_state *state = &run->state;
    double             share = (double)state->step / (double)state->steps;
    put(out, PLAIN, "  ");
    for (int i = 0; i < BAR_COLUMNS; i++) {
        bool is_done = i < (int)(share * BAR_COLUMNS);
        put(out, is_done ? CYAN : DIM, "%s", is_done ? glyph(out, "━", "#") : glyph(out, "─", "-"));
    }
    put(out, BOLD, " %3.0f%%", floor(100 * share));
    put(out, PLAIN, "  step %s of %s", train_count((double)state->step).text,
        train_count((double)state->steps).text);
    if (run->view.activity)
        put(out, YELLOW, "  %s\n", run->view.activity);
    else
        put(out, PLAIN, "  %s left\n", train_duration(seconds_left(run)).text);
}

static void put_figures(const panel *out, const train_run *run) {
    put(out, DIM, "  loss ");
    put(out, CYAN, "%s", train_loss(run->state.smooth_loss).text);
    if (run->metrics.val_loss.count) {
        put(out, DIM, "  held-out ");
        put(out, YELLOW, "%s", train_loss(last_value(&run->metrics.val_loss)).text);
    }
    put(out, DIM, "  lr ");
    put(out, PLAIN, "%.1e  %s", last_value(&run->metrics.learning_rate), speed(run).text);
    put(out, DIM, " tokens/s");
    if (run->saved_step) put(out, DIM, "  saved at %s", train_count((double)run->saved_step).text);
    put(out, PLAIN, "\n");
}

/* Built in memory and written at once, so that it does not flicker. Long lines are clipped, not wrapped. */
static void draw_panel(const train_run *run, bool stays) {
    struct winsize size = {0};
    ioctl(STDERR_FILENO, TIOCGWINSZ, &size);
    int  width = size.ws_col ? size.ws_col : 80, height = size.ws_row ? size.ws_row : 24;
    plot p = {.rows = height > PLOT_ROWS + 5 && width > 3 * MARGIN && run->metrics.loss.count ? PLOT_ROWS : 0,
              .columns = (width < MAX_COLUMNS ? width : MAX_COLUMNS) - MARGIN - 2,
              .steps   = (double)run->state.steps};
    if (p.rows) fill_plot(&p, &run->metrics);

    char  *text = NULL;
    size_t length;
    panel  out = {open_memstream(&text, &length), &run->view};
    if (!out.stream) return;
    fputs(ERASE_BELOW "\033[?7l\n", out.stream);
    put_plot(&out, &p);
    put_progress(&out, run);
    put_figures(&out, run);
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

void train_open_view(train_run *run) {
    const char *terminal = getenv("TERM"), *no_colour = getenv("NO_COLOR");
    run->view = (train_view){
        .is_live     = isatty(STDERR_FILENO) && terminal && strcmp(terminal, "dumb") != 0,
        .has_unicode = locale_is_utf8(),
        .has_colour  = !no_colour || !*no_colour,
        .shown_step  = run->state.step,
    };
    train_say(run, "training %s parameters on %s tokens (%s, %s) into %s",
              train_count((double)run->plan.estimate.n_trainable).text,
              train_count((double)run->data.n_tokens).text, ag_device_name(run->device),
              ag_device_precision(run->device), run->out);
}

static bool has_news(const train_run *run) {
    return !run->rank && run->state.step > run->first_step;
}

/* Lines come more slowly as the run gets older, down to one a minute. */
void train_show_progress(train_run *run) {
    train_view *view     = &run->view;
    double      now      = train_now();
    double      pause    = view->is_live ? FRAME_SECONDS : fmin(fmax((now - run->started_at) / 10, 2), 60);
    bool        is_first = view->shown_step == run->first_step;
    if (!has_news(run) || (!is_first && now - view->shown_at < pause)) return;
    view->shown_at   = now;
    view->shown_step = run->state.step;
    if (view->is_live)
        draw_panel(run, false);
    else
        print_line(run);
}

void train_show_activity(train_run *run, const char *activity) {
    run->view.activity = activity;
    if (activity && run->view.is_live && has_news(run)) draw_panel(run, false);
}

void train_close_view(train_run *run) {
    if (has_news(run) && run->view.is_live)
        draw_panel(run, true);
    else if (has_news(run) && run->view.shown_step < run->state.step)
        print_line(run);
    run->view.is_live    = false;
    run->view.shown_step = run->state.step;
}
