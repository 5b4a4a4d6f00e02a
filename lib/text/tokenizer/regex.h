/* The tokenizers package runs its patterns with Oniguruma, and we run them with PCRE2. The two read much the
 * same syntax, but differ in what they take for a space, a letter or a possessive repeat. So a pattern is
 * rewritten, and a construct whose meaning is not known to carry over is refused. */
#ifndef AG_TEXT_REGEX_H
#define AG_TEXT_REGEX_H

#include "text/span.h"

/* Appends the PCRE2 pattern that matches what Oniguruma's does, in UTF and multiline mode. */
ag_status ag__regex_translate(ag__span pattern, ag__string *out);
/* Appends a pattern that matches just this text. */
void ag__regex_quote(ag__span text, ag__string *out);

/* Appends the inside of a character class for a general category, such as "L" or "Nd", or for a script, such
 * as "Han". False for any other name. */
bool ag__regex_property(const char *name, ag__string *out);

#endif
