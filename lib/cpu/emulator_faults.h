/* The engine's own errors of arithmetic, as public projects measured them. `faults` is a set of ag__fault.
 * docs/ane-faults.md gives the sources. */
#ifndef AG_CPU_EMULATOR_FAULTS_H
#define AG_CPU_EMULATOR_FAULTS_H

#include "mil/chip.h"

#define AG__MATMUL_CEILING 32768.0f

float ag__engine_sigmoid(float x, unsigned faults);
float ag__engine_silu(float x, unsigned faults);
float ag__engine_probability(float p, unsigned faults); /* one result of a softmax */
float ag__engine_sum(const float *line, size_t count, size_t stride, unsigned faults);

/* sums[j] += a[k] b[k][j] for each k under `depth`, term by term. A sum that meets the ceiling is infinite.
 */
void ag__engine_add_row(float *sums, size_t columns, const float *a, const float *b, size_t b_pitch,
                        size_t depth, unsigned faults);

#endif
