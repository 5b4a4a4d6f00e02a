#include "base/units.h"

#include "base/c_locale.h"
#include "base/error.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static ag__short_text AG__PRINTF(1) print(const char *format, ...) {
    ag__short_text printed;
    locale_t       previous;
    bool           has_c_locale = ag__c_locale_enter(&previous);
    va_list        arguments;
    va_start(arguments, format);
    vsnprintf(printed.text, sizeof printed.text, format, arguments);
    va_end(arguments);
    if (has_c_locale) ag__c_locale_leave(previous);
    return printed;
}

ag__short_text ag__count_text(double count) {
    ag__short_text grouped = {0};
    char           digits[28];
    snprintf(digits, sizeof digits, "%.0f", count);
    char *end = grouped.text;
    for (size_t i = 0, length = strlen(digits); i < length; i++) {
        if (i && (length - i) % 3 == 0) *end++ = ',';
        *end++ = digits[i];
    }
    return grouped;
}

ag__short_text ag__bytes_text(double size_bytes) {
    static const char *const units[] = {"KB", "MB", "GB", "TB"};
    size_t                   unit    = 0;
    double                   size    = size_bytes / 1024;
    for (; size >= 1024 && unit < 3; unit++)
        size /= 1024;
    return print("%.*f %s", size < 100, size, units[unit]);
}

ag__short_text ag__duration_text(double seconds) {
    double whole = round(fmax(seconds, 0)), minutes = floor(whole / 60);
    if (whole < 60) return print("%.0fs", whole);
    if (minutes < 60) return print("%.0fm %02.0fs", minutes, fmod(whole, 60));
    return print("%.0fh %02.0fm", floor(minutes / 60), fmod(minutes, 60));
}

ag__short_text ag__loss_text(double loss) {
    return isfinite(loss) ? print(loss < 1e4 ? "%.4f" : "%.2e", loss) : (ag__short_text){"-"};
}

ag__short_text ag__number_text(double value) {
    return print("%.15g", value);
}
