"""Losses, gradients and AdamW's updates, against PyTorch in double precision."""

import copy
import math
import subprocess

import numpy as np
import pytest
import torch
import torch.nn.functional as F

STEPS, WINDOWS, SEQ = 10, 3, 37
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"tie_word_embeddings": True},
}


class Reference:
    """What PyTorch makes of some windows: the recipe of the README, with a warm-up of 3."""

    def __init__(self, folder, model, steps=STEPS, windows=WINDOWS, seq=SEQ):
        self.folder, self.shape = folder, (steps, windows, seq)
        generator = torch.Generator().manual_seed(1)
        self.windows = torch.randint(model.config.vocab_size, (steps, 2, windows, seq), generator=generator)
        # The windows have very unequal numbers of targets, so a mean of means would show.
        self.windows[:, 1, 0, 4:] = -1

        model = copy.deepcopy(model).double()
        trained = {plain(name): p for name, p in model.named_parameters() if p.requires_grad}
        self.start = {name: p.detach().clone() for name, p in trained.items()}
        groups = [
            {"params": [p for p in trained.values() if p.dim() > 1], "weight_decay": 0.1},
            {"params": [p for p in trained.values() if p.dim() == 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
        self.losses = []
        for step, (tokens, targets) in enumerate(self.windows):
            decay = 0.1 + 0.45 * (1 + math.cos(math.pi * (step - 3) / max(1, steps - 3)))
            for group in optimizer.param_groups:
                group["lr"] = 1e-3 * ((step + 1) / 3 if step < 3 else decay)
            loss = F.cross_entropy(model(tokens).logits.flatten(0, 1), targets.flatten(), ignore_index=-1)
            loss.backward()
            self.losses.append(loss.item())
            if step == 0:
                self.gradients = {name: p.grad.clone() for name, p in trained.items()}
            torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        self.changes = {name: p.detach() - self.start[name] for name, p in trained.items()}


def plain(name):
    return name.removeprefix("base_model.model.").replace(".default", "")


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.fixture
def compare(build, tmp_path):
    def run(reference, settings, gradient_bound=1e-4, change_bound=1e-2):
        reference.windows.numpy().astype(np.int32).tofile(tmp_path / "windows")
        program = build / "tests/oracle/dump_training"
        words = [program, reference.folder, tmp_path, *reference.shape, *settings.split()]
        done = subprocess.run([str(word) for word in words], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        assert float(done.stdout.split()[0]) == pytest.approx(reference.losses[0], rel=gradient_bound)

        def read(name, kind):
            values = torch.from_numpy(np.fromfile(tmp_path / f"{name}.{kind}", np.float32))
            return values.double().view_as(reference.start[name])

        assert {path.stem for path in tmp_path.glob("*.gradient")} == set(reference.gradients)
        errors = {name: error(read(name, "gradient"), wanted) for name, wanted in reference.gradients.items()}
        print(f"gradients within {max(errors.values()):.1e}")
        assert {name: value for name, value in errors.items() if not value < gradient_bound} == {}
        if change_bound:
            changes = {name: read(name, "weights") - start for name, start in reference.start.items()}
            errors = {name: error(changes[name], wanted) for name, wanted in reference.changes.items()}
            print(f"changes within {max(errors.values()):.1e}")
            assert {name: value for name, value in errors.items() if not value < change_bound} == {}

    return run


@pytest.fixture(scope="module", params=FAMILIES)
def reference(request, random_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return Reference(folder, random_model(folder, request.param, **FAMILIES[request.param]))


@pytest.mark.parametrize(
    "settings",
    [
        "dw=device",
        "dw=cblas",
        "dw=device expand=1",
        "dw=cblas expand=1 norm=host",
        "dw=device batch=2 threads=3",
        "dw=cblas batch=1 recompute=1",
        "isa=portable threads=1",
    ],
)
def test_fp32_matches(compare, reference, settings):
    compare(reference, settings)


# bf16 has 8 bits and fp16 has 11, and a gradient has passed through some dozens of roundings.
@pytest.mark.parametrize(
    ("settings", "bound"),
    [
        ("precision=bf16", 5e-2),
        ("precision=bf16 isa=portable dw=cblas norm=host batch=2", 5e-2),
        ("precision=fp16", 1e-2),
        ("precision=fp16 dw=device norm=fused batch=2", 1e-2),
        ("precision=fp16 weights=baked recompute=1", 1e-2),
    ],
)
def test_short_floats_are_close(compare, reference, settings, bound):
    compare(reference, settings, gradient_bound=bound, change_bound=None)


@pytest.fixture(scope="module")
def adapted(random_model, tmp_path_factory):
    from peft import LoraConfig, get_peft_model

    folder = tmp_path_factory.mktemp("adapted")
    config = LoraConfig(r=3, lora_alpha=12, target_modules="all-linear")
    model = get_peft_model(random_model(folder, "qwen2"), config)
    with torch.no_grad():
        for name, values in model.named_parameters():
            if "lora_B" in name:
                values.normal_(0, 0.05)
    model.save_pretrained(folder / "adapter")
    return Reference(folder, model)


@pytest.mark.parametrize("settings", ["dw=device", "dw=cblas expand=1 batch=2"])
def test_lora_matches_peft(compare, adapted, settings):
    compare(adapted, f"adapter={adapted.folder / 'adapter'} {settings}")


@pytest.mark.parametrize("weights", ["inputs", "baked"])
def test_lora_in_fp16_is_close(compare, adapted, weights):
    settings = f"adapter={adapted.folder / 'adapter'} precision=fp16 weights={weights}"
    compare(adapted, settings, gradient_bound=1e-2, change_bound=None)


@pytest.fixture(scope="module")
def geglu(random_model, tmp_path_factory):
    """With this activation, the feed-forward block of transformers is the custom node of the example."""
    folder = tmp_path_factory.mktemp("geglu")
    nodes = {"layers": ["attention", "geglu"]}
    return Reference(folder, random_model(folder, hidden_act="gelu_pytorch_tanh", graph_nodes=nodes))


@pytest.mark.parametrize("settings", ["dw=device", "dw=cblas expand=1 recompute=1"])
def test_a_custom_node_matches(compare, geglu, settings):
    compare(geglu, settings)


@pytest.mark.parametrize(("precision", "bound"), [("bf16", 5e-2), ("fp16", 1e-2)])
def test_a_custom_node_in_short_floats_is_close(compare, geglu, precision, bound):
    compare(geglu, f"precision={precision}", gradient_bound=bound, change_bound=None)


@pytest.fixture(scope="module")
def wide_vocabulary(random_model, tmp_path_factory):
    """Too tall for one of the ANE's products, and with too many logits for one piece of the head."""
    folder = tmp_path_factory.mktemp("wide")
    sizes = {"vocab_size": 70001, "hidden_size": 24, "num_hidden_layers": 1, "tie_word_embeddings": True}
    return Reference(folder, random_model(folder, "llama", **sizes), steps=1, windows=3, seq=211)


@pytest.mark.parametrize(("settings", "bound"), [("precision=fp32", 1e-4), ("precision=fp16", 1e-2)])
def test_a_head_in_pieces_matches(compare, wide_vocabulary, settings, bound):
    compare(wide_vocabulary, settings, gradient_bound=bound, change_bound=None)
