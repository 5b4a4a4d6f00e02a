/* Initial weights. Normal values come from the ziggurat method (Marsaglia and Tsang, 2000), which
 * needs 64 random bits and one multiplication for 97% of them. They are rounded to bf16, so that a
 * frozen matrix holds the same values in half the memory. */
#include "model/weights.h"

#include "base/random.h"

enum { N_STRIPS = 128 };

static const double tail_start = 3.442619855899, strip_area = 9.91256303526217e-3;

static double density(double x) {
    return exp(-0.5 * x * x);
}

/* Strips of equal area under the density. Strip i spans |x| < edges[i], and lies wholly under the curve
 * for |x| < edges[i + 1]. Strip 0 stands for the tail as well. */
static void find_edges(double edges[N_STRIPS + 1]) {
    edges[0] = strip_area / density(tail_start);
    edges[1] = tail_start;
    for (size_t i = 2; i < N_STRIPS; i++)
        edges[i] = sqrt(-2 * log(strip_area / edges[i - 1] + density(edges[i - 1])));
    edges[N_STRIPS] = 0;
}

static double draw_tail(uint64_t *state) {
    for (;;) {
        double beyond = -log(1 - ag__random_uniform(state)) / tail_start;
        if (-2 * log(1 - ag__random_uniform(state)) > beyond * beyond) return tail_start + beyond;
    }
}

static double draw_normal(const double *edges, uint64_t *state) {
    for (;;) {
        uint64_t bits  = ag__random(state);
        size_t   strip = bits % N_STRIPS;
        double   x     = ((double)(int64_t)(bits >> 11) * 0x1p-52 - 1) * edges[strip];
        if (fabs(x) < edges[strip + 1]) return x;
        if (strip == 0) return copysign(draw_tail(state), x);
        double low = density(edges[strip]), high = density(edges[strip + 1]);
        if (low + ag__random_uniform(state) * (high - low) < density(x)) return x;
    }
}

void ag__param_draw(const ag__param *param, uint64_t seed, float *values) {
    uint64_t state = ag__hash_bytes(seed, param->name, strlen(param->name));
    size_t   count = ag__param_size(param);
    double   scale = param->init_value, edges[N_STRIPS + 1];
    switch (param->init) {
    case AG__INIT_NORMAL:
        find_edges(edges);
        for (size_t i = 0; i < count; i++)
            values[i] = ag__bf16_to_float(ag__float_to_bf16((float)(scale * draw_normal(edges, &state))));
        break;
    case AG__INIT_UNIFORM:
        for (size_t i = 0; i < count; i++)
            values[i] = (float)(scale * (2 * ag__random_uniform(&state) - 1));
        break;
    case AG__INIT_FILL:
        for (size_t i = 0; i < count; i++)
            values[i] = param->init_value;
        break;
    }
}
