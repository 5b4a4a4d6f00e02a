/* Checks an export by what it computes: the same few tokens go through the model, and through what was
 * written once that is loaded again. */
#ifndef AG_EXPORT_PROBE_H
#define AG_EXPORT_PROBE_H

#include "export/saving.h"

/* Zeroed is empty. */
typedef struct ag__export_probe {
    int32_t *ids;
    size_t   n_ids, vocab_size;
    /* Logits, [n_ids][vocab_size]: of the model, of the model with its adapter off, and of the export. */
    float *exact, *base, *reloaded;
} ag__export_probe;

/* Runs the model. Without an adapter, or in fp32, `base` stays NULL. */
ag_status ag__export_probe_model(ag__export_probe *probe, const ag__saving *saving);
ag_status ag__export_probe_reloaded(ag__export_probe *probe, const ag__saving *saving, ag_model *reloaded);
void      ag__export_probe_compare(const ag__export_probe *probe, ag_export_result *result);
/* The share of the adapter's effect on the logits that the export still has. 1 if there is no effect. */
double ag__export_probe_effect_kept(const ag__export_probe *probe);
void   ag__export_probe_free(ag__export_probe *probe);

#endif
