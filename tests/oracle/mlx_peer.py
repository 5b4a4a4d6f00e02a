"""Runs mlx-lm in a process of its own, for test_mlx.py. It reads a JSON list of jobs from standard input.

A job loads "model", and either loads the adapter in "adapter" or, if it has "settings", makes a random one
there as mlx-lm's trainer does. The logits for "tokens" then go to the file "logits".
"""

import json
import sys
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters
from mlx_lm.utils import load_model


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


def run(job: dict[str, Any]) -> None:
    model, _ = load_model(Path(job["model"]))
    if "settings" in job:
        make_adapter(model, Path(job["adapter"]), job["settings"])
    else:
        load_adapters(model, job["adapter"])
    model.eval()
    np.save(job["logits"], np.array(model(mx.array([job["tokens"]]))[0]))


if __name__ == "__main__":
    mx.random.seed(0)
    for each in json.load(sys.stdin):
        run(each)
