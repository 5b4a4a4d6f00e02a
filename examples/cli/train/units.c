#include "units.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

train_words train_count(double count) {
    train_words words = {0};
    char        digits[28];
    snprintf(digits, sizeof digits, "%.0f", count);
    char *end = words.text;
    for (size_t i = 0, length = strlen(digits); i < length; i++) {
        if (i && (length - i) % 3 == 0) *end++ = ',';
        *end++ = digits[i];
    }
    return words;
}

train_words train_bytes(double size_bytes) {
    static const char *const units[] = {"KB", "MB", "GB", "TB"};
    size_t                   unit    = 0;
    double                   size    = size_bytes / 1024;
    for (; size >= 1024 && unit < 3; unit++)
        size /= 1024;
    train_words words;
    snprintf(words.text, sizeof words.text, "%.*f %s", size < 100, size, units[unit]);
    return words;
}

train_words train_duration(double seconds) {
    train_words words;
    double      whole = round(fmax(seconds, 0)), minutes = floor(whole / 60);
    if (whole < 60)
        snprintf(words.text, sizeof words.text, "%.0fs", whole);
    else if (minutes < 60)
        snprintf(words.text, sizeof words.text, "%.0fm %02.0fs", minutes, fmod(whole, 60));
    else
        snprintf(words.text, sizeof words.text, "%.0fh %02.0fm", floor(minutes / 60), fmod(minutes, 60));
    return words;
}

train_words train_loss(double loss) {
    train_words words = {"-"};
    if (isfinite(loss)) snprintf(words.text, sizeof words.text, loss < 1e4 ? "%.4f" : "%.2e", loss);
    return words;
}

bool train_parse_duration(const char *text, double *seconds) {
    static const char   units[]        = "smhd";
    static const double unit_seconds[] = {1, 60, 3600, 86400};
    *seconds                           = 0;
    while (*text) {
        char       *end;
        double      amount = strtod(text, &end);
        const char *unit   = *end ? strchr(units, *end) : NULL;
        if (end == text || !unit || !(amount >= 0)) return false;
        *seconds += amount * unit_seconds[unit - units];
        text = end + 1;
    }
    return *seconds > 0 && isfinite(*seconds);
}
