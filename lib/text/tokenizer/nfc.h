#ifndef AG_TEXT_NFC_H
#define AG_TEXT_NFC_H

#include "text/span.h"

/* Appends valid UTF-8 text in normal form C. */
void ag__append_nfc(ag__string *out, ag__span text);

#endif
