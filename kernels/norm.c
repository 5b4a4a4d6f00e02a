/* y = (offset + w) x / rms(x). The gain starts at 1, whatever the offset. */
#include "builtin.h"

#include <stdio.h>

void ag__declare_block_norm(ag_builder *b, const char *name, size_t channels) {
    char weight[256];
    snprintf(weight, sizeof weight, "%s.weight", name);
    if (*name) ag_declare_vector(b, weight, channels, 1 - ag_config_number(b, "builtin.gain_offset", 0));
}

ag_val ag__block_norm(ag_builder *b, const char *name, ag_val x) {
    ag_norm_options norm = AG_INIT(ag_norm_options);
    norm.epsilon         = ag_config_number(b, "rms_norm_eps", 1e-6);
    norm.gain_offset     = ag_config_number(b, "builtin.gain_offset", 0);
    if (norm.epsilon == 0) norm.epsilon = AG_ZERO;
    return *name ? ag_norm(b, name, x, &norm) : x;
}
