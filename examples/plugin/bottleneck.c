/* A bottleneck adapter (Houlsby et al., 2019): y = Up gelu(Down RMSNorm(x)).   Down [R,D]   Up [D,R]
 * Up starts at zero, so adding the node to a pretrained model changes nothing until it is trained. */
#include <anegrad/kernel.h>

static void declare(ag_builder *b) {
    size_t dim  = ag_config_size(b, "hidden_size");
    size_t rank = ag_config_has(b, "bottleneck_size") ? ag_config_size(b, "bottleneck_size") : 32;

    ag_linear_options zero = {.size = sizeof zero, .init_std = AG_ZERO};
    ag_declare_norm(b, "bottleneck.norm", dim);
    ag_declare_linear(b, "bottleneck.down", rank, dim, 0);
    ag_declare_linear_with(b, "bottleneck.up", dim, rank, &zero);
}

static void forward(ag_builder *b) {
    ag_val n = ag_rms_norm(b, "bottleneck.norm", ag_input(b, "x"), 1e-6);
    ag_output(b, "y", ag_linear(b, "bottleneck.up", ag_gelu(b, ag_linear(b, "bottleneck.down", n))));
}

ag_status ag_plugin_register(ag_registry *registry) {
    ag_node_type node = {.size = sizeof node, .name = "bottleneck", .declare = declare, .forward = forward};
    return ag_registry_add(registry, &node);
}
