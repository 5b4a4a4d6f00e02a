#include "graph/binding.h"

static const struct {
    const char *name;
    ag__dtype   dtype;
} FEEDS[AG__N_FEEDS] = {
    [AG__TOKENS]       = {"tokens", AG__I32},
    [AG__TARGETS]      = {"targets", AG__I32},
    [AG__POSITIONS]    = {"positions", AG__I32},
    [AG__COSINES]      = {"cos", AG__F32},
    [AG__SINES]        = {"sin", AG__F32},
    [AG__LAYOUT]       = {"layout", AG__I32},
    [AG__SELECTED]     = {"selected", AG__I32},
    [AG__HIDDEN]       = {"hidden", AG__F32},
    [AG__LOSS_SCALE]   = {"loss scale", AG__F32},
    [AG__RANGE_SCALES] = {"range scale", AG__F32},
    [AG__LOSSES]       = {"losses", AG__F32},
    [AG__LOGITS]       = {"logits", AG__F32},
    [AG__PEAKS]        = {"peak", AG__F32},
};

const char *ag__feed_name(ag__feed feed) {
    return FEEDS[feed].name;
}

ag__dtype ag__feed_dtype(ag__feed feed) {
    return FEEDS[feed].dtype;
}
