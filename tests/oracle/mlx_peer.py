"""Runs mlx-lm in a process of its own, for test_mlx.py. It reads a JSON list of jobs from standard input.

A job loads "model", and either loads the adapter in "adapter" or, if it has "settings", makes a random one
there as mlx-lm's trainer does. The logits for "tokens" then go to the file "logits".

A job with "quantized" saves the model there in groups of "group_size", with the "bits" of the first name that
a layer's has in it, and with scales of "dtype". The logits are then those of the dequantized weights in fp32.
"""

import json
import sys
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters
from mlx_lm.utils import dequantize_model, load_model, quantize_model, save_config, save_model


def make_adapter(model: Any, folder: Path, settings: dict[str, Any]) -> None:
    model.freeze()
    linear_to_lora_layers(model, settings["num_layers"], settings["lora_parameters"])
    factors = {
        name: 0.05 * mx.random.normal(values.shape)
        for name, values in tree_flatten(model.trainable_parameters())
    }
    model.load_weights(list(factors.items()), strict=False)
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), factors)
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def quantize(model: Any, config: dict[str, Any], job: dict[str, Any]) -> Any:
    def settings(path: str, _: Any) -> bool | dict[str, int]:
        bits = next(bits for name, bits in job["bits"].items() if name in path)
        return bool(bits) and (bits == job["bits"][""] or {"bits": bits, "group_size": 32})

    model.set_dtype(getattr(mx, job["dtype"]))
    model, config = quantize_model(
        model, config, job["group_size"], job["bits"][""], quant_predicate=settings
    )
    save_model(job["quantized"], model)
    save_config(config, Path(job["quantized"]) / "config.json")
    model.set_dtype(mx.float32)
    return dequantize_model(model)


def run(job: dict[str, Any]) -> None:
    model, config = load_model(Path(job["model"]))
    if "quantized" in job:
        model = quantize(model, config, job)
    elif "settings" in job:
        make_adapter(model, Path(job["adapter"]), job["settings"])
    else:
        load_adapters(model, job["adapter"])
    model.eval()
    np.save(job["logits"], np.array(model(mx.array([job["tokens"]]))[0]))


if __name__ == "__main__":
    mx.random.seed(0)
    for each in json.load(sys.stdin):
        run(each)
