/* Agreeing among ranks. Nothing here allocates, so no rank can fall out of step for want of memory. */
#include "base/exchange.h"

#include "base/error.h"
#include "base/options.h"
#include "base/random.h"

#include <stdio.h>
#include <string.h>

/* Ranks of different releases find out through these two, so their layouts are permanent. */
typedef struct failure {
    int32_t status;
    char    message[1020];
} failure;

typedef struct setting {
    uint64_t hash;
    char     start[120];
} setting;

ag_status ag__exchange_read(const ag_exchange *given, ag_exchange *exchange) {
    AG__TRY(ag__options_read(given, exchange, sizeof *exchange, "ag_exchange"));
    if (!exchange->start_sum || !exchange->finish_sums || !exchange->combine || !exchange->broadcast)
        return AG__FAIL(AG_ERR_INVALID, "an exchange needs all four of its functions");
    if (exchange->rank >= exchange->n_ranks)
        return AG__FAIL(AG_ERR_INVALID, "there is no rank %zu among %zu", exchange->rank, exchange->n_ranks);
    return AG_OK;
}

ag_status ag_exchange_fail(ag_status status, const char *message) {
    return AG__FAIL(status, "%s", message ? message : "");
}

ag_status ag_exchange_agree(const ag_exchange *given, ag_status status) {
    if (!given) return status;
    failure first = {.status = (int32_t)status};
    if (status != AG_OK) snprintf(first.message, sizeof first.message, "%s", ag_last_error());
    ag_exchange exchange;
    AG__TRY(ag__exchange_read(given, &exchange));

    double from_end = status == AG_OK ? 0 : (double)(exchange.n_ranks - exchange.rank);
    AG__TRY(exchange.combine(exchange.user, &from_end, 1, AG_MAX));
    if (from_end == 0) return status;
    size_t rank = exchange.n_ranks - (size_t)from_end;
    AG__TRY(exchange.broadcast(exchange.user, &first, sizeof first, rank));
    return AG__FAIL((ag_status)first.status, "rank %zu: %s", rank, first.message);
}

ag_status ag_exchange_compare(const ag_exchange *given, const char *name, const char *value) {
    if (!name || !value)
        return AG__FAIL(AG_ERR_INVALID, "ag_exchange_compare: the name or the value is NULL");
    if (!given) return AG_OK;
    ag_exchange exchange;
    AG__TRY(ag__exchange_read(given, &exchange));

    setting own = {.hash = ag__hash_bytes(0, value, strlen(value))};
    snprintf(own.start, sizeof own.start, "%s", value);
    setting first = own;
    AG__TRY(exchange.broadcast(exchange.user, &first, sizeof first, 0));
    if (own.hash == first.hash) return ag_exchange_agree(&exchange, AG_OK);
    return ag_exchange_agree(
        &exchange, AG__FAIL(AG_ERR_INVALID, "%s is %s, but %s on rank 0", name, own.start, first.start));
}
