#include "run/chart.h"

#include "base/units.h"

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
static frame fit_frame(const ag__chart *chart) {
    frame f = {fmax(chart->steps, 1), chart->height, chart->from_zero ? 0 : INFINITY, 0, false};
    ag__curve_range(chart->line, &f.low, &f.high);
    if (chart->dots) ag__curve_range(chart->dots, &f.low, &f.high);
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

static void write_level(ag__string *page, const frame *f, double value) {
    double y = y_of(f, value);
    ag__string_printf(page, "<path class='grid' d='M%d %.1fH%d'/>", LEFT, y, WIDTH - RIGHT);
    ag__string_printf(page, "<text x='%d' y='%.1f' text-anchor='end'>%.4g</text>\n", LEFT - 8, y + 4, value);
}

static void write_levels(ag__string *page, const frame *f) {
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

static void write_steps(ag__string *page, const frame *f) {
    double gap = round_number(fmax(f->steps / 8, 1));
    for (int i = 0; i * gap <= f->steps; i++)
        ag__string_printf(page, "<text x='%.1f' y='%.0f' text-anchor='middle'>%s</text>\n", x_of(f, i * gap),
                          f->height - 8, ag__count_text(i * gap).text);
}

static void write_line(ag__string *page, const frame *f, const ag__curve *curve, const char *style) {
    ag__string_printf(page, "<polyline class='%s' points='", style);
    size_t count = curve->count + (curve->count == 1); /* a lone point is drawn twice, as a dot */
    for (size_t i = 0; i < count; i++) {
        const ag__curve_point *point = &curve->points[i % curve->count];
        ag__string_printf(page, "%.1f,%.1f ", x_of(f, point->step), y_of(f, point->value));
    }
    ag__string_printf(page, "'/>\n");
}

static void write_dots(ag__string *page, const frame *f, const ag__curve *curve) {
    for (size_t i = 0; i < curve->count; i++) {
        const ag__curve_point *point = &curve->points[i];
        ag__string_printf(page, "<circle cx='%.1f' cy='%.1f' r='3.5'><title>step %s: %s</title></circle>\n",
                          x_of(f, point->step), y_of(f, point->value), ag__count_text(point->step).text,
                          ag__loss_text(point->value).text);
    }
}

void ag__write_chart(ag__string *page, const ag__chart *chart) {
    frame f = fit_frame(chart);
    ag__string_printf(page, "<div class='wide'><svg viewBox='0 0 %d %d' role='img' aria-label='%s'>\n", WIDTH,
                      chart->height, chart->label);
    write_levels(page, &f);
    write_steps(page, &f);
    write_line(page, &f, chart->line, "first");
    if (chart->dots) {
        write_line(page, &f, chart->dots, "second");
        write_dots(page, &f, chart->dots);
    }
    ag__string_printf(page, "</svg></div>\n");
}
