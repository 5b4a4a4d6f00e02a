#include "chart.h"

#include "units.h"

#include <math.h>

enum { WIDTH = 920, LEFT = 60, RIGHT = 28, TOP = 12, BOTTOM = 28 };

#define SMALLEST_LOGARITHMIC 1e-4

typedef struct frame {
    double steps, height, low, high;
    bool   is_logarithmic;
} frame;

/* 1, 2 or 5 times a power of ten: the smallest that is at least `value`. */
static double round_number(double value) {
    double power = pow(10, floor(log10(value))), leading = value / power;
    return power * (leading < 1.001 ? 1 : leading < 2.001 ? 2 : leading < 5.001 ? 5 : 10);
}

static double x_of(const frame *f, double step) {
    return LEFT + (WIDTH - LEFT - RIGHT) * step / f->steps;
}

static double y_of(const frame *f, double value) {
    double share = f->is_logarithmic ? log(fmax(value, f->low) / f->low) / log(f->high / f->low)
                                     : (value - f->low) / (f->high - f->low);
    return TOP + (f->height - TOP - BOTTOM) * (1 - share);
}

/* A loss that spans more than a factor of ten would be a flat line on a linear axis. */
static frame fit_frame(const train_chart *chart) {
    frame f = {fmax(chart->steps, 1), chart->height, chart->from_zero ? 0 : INFINITY, 0, false};
    train_curve_range(chart->line, &f.low, &f.high);
    if (chart->dots) train_curve_range(chart->dots, &f.low, &f.high);
    f.is_logarithmic = !chart->from_zero && f.high > 10 * fmax(f.low, SMALLEST_LOGARITHMIC);
    if (f.is_logarithmic) {
        f.low = 0.9 * fmax(f.low, SMALLEST_LOGARITHMIC);
        f.high *= 1.1;
    } else {
        double padding = fmax(0.05 * (f.high - f.low), fmax(1e-3 * f.high, 1e-12));
        f.low          = fmax(f.low - padding, 0);
        f.high += padding;
    }
    return f;
}

static void write_level(FILE *page, const frame *f, double value) {
    double y = y_of(f, value);
    fprintf(page, "<path class='grid' d='M%d %.1fH%d'/>", LEFT, y, WIDTH - RIGHT);
    fprintf(page, "<text x='%d' y='%.1f' text-anchor='end'>%.4g</text>\n", LEFT - 8, y + 4, value);
}

static void write_levels(FILE *page, const frame *f) {
    if (f->is_logarithmic) {
        double last_y = INFINITY, value = round_number(f->low);
        while (value <= f->high) {
            if (last_y - y_of(f, value) >= 20) {
                write_level(page, f, value);
                last_y = y_of(f, value);
            }
            value = round_number(1.1 * value);
        }
        return;
    }
    double gap = round_number((f->high - f->low) * 32 / f->height);
    for (long i = lround(ceil(f->low / gap)); (double)i * gap <= f->high; i++)
        write_level(page, f, (double)i * gap);
}

static void write_steps(FILE *page, const frame *f) {
    double gap = round_number(fmax(f->steps / 8, 1));
    for (int i = 0; i * gap <= f->steps; i++)
        fprintf(page, "<text x='%.1f' y='%.0f' text-anchor='middle'>%s</text>\n", x_of(f, i * gap),
                f->height - 8, train_count(i * gap).text);
}

static void write_line(FILE *page, const frame *f, const train_curve *curve, const char *style) {
    fprintf(page, "<polyline class='%s' points='", style);
    for (size_t i = 0; i < curve->count + (curve->count == 1);
         i++) { /* a lone point is drawn twice, as a dot */
        const train_point *point = &curve->points[i % curve->count];
        fprintf(page, "%.1f,%.1f ", x_of(f, point->step), y_of(f, point->value));
    }
    fputs("'/>\n", page);
}

static void write_dots(FILE *page, const frame *f, const train_curve *curve) {
    for (size_t i = 0; i < curve->count; i++) {
        const train_point *point = &curve->points[i];
        fprintf(page, "<circle cx='%.1f' cy='%.1f' r='3.5'><title>step %s: %s</title></circle>\n",
                x_of(f, point->step), y_of(f, point->value), train_count(point->step).text,
                train_loss(point->value).text);
    }
}

void train_write_chart(FILE *page, const train_chart *chart) {
    frame f = fit_frame(chart);
    fprintf(page, "<div class='wide'><svg viewBox='0 0 %d %d' role='img' aria-label='%s'>\n", WIDTH,
            chart->height, chart->label);
    write_levels(page, &f);
    write_steps(page, &f);
    write_line(page, &f, chart->line, "first");
    if (chart->dots) {
        write_line(page, &f, chart->dots, "second");
        write_dots(page, &f, chart->dots);
    }
    fputs("</svg></div>\n", page);
}
