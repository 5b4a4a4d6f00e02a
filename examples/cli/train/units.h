/* Quantities as people read them. A result lasts to the end of the expression: puts(train_count(n).text). */
#ifndef CLI_TRAIN_UNITS_H
#define CLI_TRAIN_UNITS_H

#include <stdbool.h>

#define TRAIN_MIB 1048576.0

typedef struct train_words {
    char text[40];
} train_words;

train_words train_count(double count);      /* 12,345 */
train_words train_bytes(double size_bytes); /* 3.4 MB, 11.2 GB */
train_words train_duration(double seconds); /* 42s, 3m 05s, 7h 59m */
train_words train_loss(double loss);        /* 1.6543, or "-" if it is not finite */

/* Reads such as "90s", "8h" or "1h30m". Each number needs its unit: s, m, h or d. */
bool train_parse_duration(const char *text, double *seconds);

#endif
