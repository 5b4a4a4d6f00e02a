#ifndef AG_BASE_EXCHANGE_H
#define AG_BASE_EXCHANGE_H

#include <anegrad/exchange.h>

/* Copies and checks a caller's exchange. */
ag_status ag__exchange_read(const ag_exchange *given, ag_exchange *exchange);

#endif
