/* Quantities as people read them, in any locale. A result lasts to the end of the expression that has the
 * call, as in puts(ag__count_text(n).text). */
#ifndef AG_BASE_UNITS_H
#define AG_BASE_UNITS_H

typedef struct ag__short_text {
    char text[40];
} ag__short_text;

ag__short_text ag__count_text(double count);      /* 12,345 */
ag__short_text ag__bytes_text(double size_bytes); /* 3.4 MB, 11.2 GB; a KB is 1,024 bytes */
ag__short_text ag__duration_text(double seconds); /* 42s, 3m 05s, 7h 59m */
ag__short_text ag__loss_text(double loss);        /* 1.6543, or "-" if it is not finite */
ag__short_text ag__number_text(double value);     /* with up to 15 digits */

#endif
