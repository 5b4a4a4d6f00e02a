/* Gives the calling thread the C locale for a while, so that printf and strtod use a decimal point. */
#ifndef AG_BASE_C_LOCALE_H
#define AG_BASE_C_LOCALE_H

#include <locale.h>
#include <stdbool.h>
#ifdef __APPLE__
#include <xlocale.h>
#endif

/* False when memory runs out. Otherwise *previous goes to ag__c_locale_leave. */
static inline bool ag__c_locale_enter(locale_t *previous) {
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (plain) *previous = uselocale(plain);
    return plain != (locale_t)0;
}

static inline void ag__c_locale_leave(locale_t previous) {
    freelocale(uselocale(previous));
}

#endif
