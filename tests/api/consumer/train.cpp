// A C++ program that trains for a few steps. It fails unless the loss falls, and a NaN is seen for what it
// is.
#include <anegrad/anegrad.h>

#include <cstdio>
#include <limits>
#include <stdexcept>
#include <vector>

static void check(ag_status status) {
    if (status != AG_OK) throw std::runtime_error(ag_last_error());
}

int main() {
    ag_device         *device;
    ag_model          *model;
    ag_trainer        *trainer;
    ag_device_options  device_options  = AG_INIT(ag_device_options);
    ag_trainer_options trainer_options = AG_INIT(ag_trainer_options);
    device_options.name                = "cpu";
    device_options.threads             = 1;
    trainer_options.seq                = 4;
    trainer_options.warmup             = AG_ZERO;
    trainer_options.learning_rate      = 1e-2;
    check(ag_device_create(&device_options, &device));
    check(ag_model_create_from_json(device, R"({"model_type": "llama", "vocab_size": 9, "hidden_size": 16,
        "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2})",
                                    nullptr, &model));
    check(ag_trainer_create(model, &trainer_options, &trainer));

    const std::vector<int32_t> tokens = {3, 1, 4, 2, 5};
    ag_step_result             first = AG_INIT(ag_step_result), last = first, spoilt = first;
    for (int step = 0; step < 30; step++)
        check(ag_trainer_step(trainer, 1, &tokens[0], &tokens[1], step ? &last : &first));
    std::printf("anegrad %s: loss %.3f, then %.3f\n", ag_version(), first.loss, last.loss);

    const std::vector<float> gain(16, std::numeric_limits<float>::quiet_NaN());
    check(ag_model_write_param(model, "model.norm.weight", gain.data(), gain.size()));
    check(ag_trainer_step(trainer, 1, &tokens[0], &tokens[1], &spoilt));

    ag_trainer_destroy(trainer);
    ag_model_destroy(model);
    ag_device_destroy(device);
    return last.loss < first.loss / 4 && spoilt.skipped ? 0 : 1;
}
