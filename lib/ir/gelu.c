/* Both kinds of GELU are x sigmoid(u(x)) for some odd function u. The usual cubic u overflows fp16 near
 * x = 97, which pretrained models pass. So u is a polynomial in t = x / sqrt(x^2 + knee), which lies between
 * -1 and 1, and nothing overflows for any x that fp16 holds. */
#include "ir/gelu.h"

/* u = t (c0 + c1 t^2 + c2 t^4): minimax fits to the value and the slope of each kind of GELU. */
typedef struct gelu_fit {
    double knee, c[3];
} gelu_fit;

static const gelu_fit EXACT = {64, {12.760169, 44.153605, 41.976838}};
static const gelu_fit TANH  = {128, {18.056123, 112.001534, 178.077102}};

static ag__id plus(ag__func *func, ag__id x, double term) {
    return ag__add(func, x, ag__scalar(func, term));
}

static ag__id odd_polynomial(ag__func *func, ag__id t, double c0, double c1, double c2) {
    ag__id t2   = ag__mul(func, t, t);
    ag__id high = plus(func, ag__scale(func, t2, c2), c1);
    return ag__mul(func, t, plus(func, ag__mul(func, high, t2), c0));
}

/* t, with x divided by 256 inside the root so that its square fits. */
static ag__id bounded(ag__func *func, ag__id x, double knee) {
    ag__id small = ag__scale(func, x, 0x1p-8);
    ag__id root  = ag__pow(func, plus(func, ag__mul(func, small, small), knee * 0x1p-16), -0.5);
    return ag__mul(func, x, ag__scale(func, root, 0x1p-8));
}

ag__id ag__gelu_decompose(ag__func *func, ag__opcode code, ag__id x) {
    const gelu_fit *fit = code == AG__OP_GELU || code == AG__OP_GELU_SLOPE ? &EXACT : &TANH;
    const double   *c   = fit->c;
    ag__id          t   = bounded(func, x, fit->knee);
    ag__id          s   = ag__unary(func, AG__OP_SIGMOID, odd_polynomial(func, t, c[0], c[1], c[2]));
    if (code == AG__OP_GELU || code == AG__OP_GELU_TANH) return ag__mul(func, x, s);

    /* The slope is s + s (1 - s) x du/dx, and x du/dx = (1 - t^2) t du/dt. */
    ag__id one  = ag__scalar(func, 1);
    ag__id x_du = ag__sub(func, one, ag__mul(func, t, t));
    x_du        = ag__mul(func, x_du, odd_polynomial(func, t, c[0], 3 * c[1], 5 * c[2]));
    ag__id bell = ag__mul(func, s, ag__sub(func, one, s));
    return ag__add(func, s, ag__mul(func, bell, x_du));
}
