"""DPO through `anegrad train`, against PyTorch and PEFT. The model has no tokenizer, so a byte is a token."""

import json
import random
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file
from test_distributed import MPIRUN

# The replies differ in length, share a start, and are one token long.
PAIRS = [
    ("Name a tree: ", "an oak", "an old boot"),
    ("2+2=", "4", "5"),
    ("Say yes. ", "Yes, gladly.", "No"),
]


def write_pairs(path, pairs):
    rows = [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in pairs]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def base(random_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    random_model(folder)
    return folder


@pytest.fixture
def flags(base, tmp_path):
    """A task that can be learnt: letters are better than digits."""
    draw = random.Random(0)

    def text(alphabet):
        return "".join(draw.choices(alphabet, k=draw.randint(2, 9)))

    data = write_pairs(
        tmp_path / "pairs.jsonl", [(text("ab?"), text("xyz"), text("123")) for _ in range(100)]
    )
    recipe = ("--seq", 32, "--batch", 3, "--lr", 3e-3, "--warmup", 2, "--val-fraction", 0.2)
    return ("train", "--model", base, "--data", data, *recipe, "--precision", "fp32", "--threads", 1)


def adapter(folder):
    return load_file(folder / "adapter_model.safetensors")


@pytest.mark.parametrize(("precision", "bound"), [("fp32", 1e-4), ("fp16", 0.05)])
def test_the_loss_and_gradients_are_pytorchs(anegrad, base, tmp_path, precision, bound):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(1)
    config = LoraConfig(r=3, lora_alpha=2, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    model.save_pretrained(tmp_path / "start")

    def log_probability(prompt, reply):
        ids = torch.tensor([list((prompt + reply).encode())])
        scores = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        return scores[len(prompt) - 1 :].sum()

    def log_ratios():
        return torch.stack([log_probability(p, good) - log_probability(p, bad) for p, good, bad in PAIRS])

    with torch.no_grad(), model.disable_adapter():
        reference = log_ratios()
    margins = 0.7 * (log_ratios() - reference)
    loss = -torch.nn.functional.logsigmoid(margins).mean()
    loss.backward()

    # With beta1 at 0 the first moment is the gradient, and with no learning rate the model stays as it is.
    data = write_pairs(tmp_path / "pairs.jsonl", PAIRS)
    result = anegrad.json(
        *("train", "--model", base, "--adapter", tmp_path / "start", "--data", data, "--val-data", data),
        *("--dpo-beta", 0.7, "--steps", 1, "--accum", 3, "--seq", 32, "--lr", 0, "--beta1", 0, "--clip", 0),
        *("--precision", precision, "--device", "cpu", "--threads", 1, "--out", tmp_path / "run"),
    )
    assert abs(loss.item() - np.log(2)) > 0.05
    assert result["loss"] == pytest.approx(loss.item(), rel=bound / 5)
    assert result["val_loss"] == pytest.approx(loss.item(), rel=bound / 5)
    assert result["preference_accuracy"] == pytest.approx((margins > 0).float().mean().item())
    (checkpoint,) = (tmp_path / "run/checkpoints").glob("*.safetensors")
    ours = load_file(checkpoint)
    trained = {name: values for name, values in model.named_parameters() if values.requires_grad}
    assert len(trained) == 28
    for name, values in trained.items():
        found = ours["adamw.first." + name.removeprefix("base_model.model.").replace(".default", "")]
        assert np.linalg.norm(found - values.grad.numpy()) < bound * values.grad.norm().item(), name


def test_a_run_raises_the_held_out_accuracy_and_resumes_exactly(anegrad, flags, tmp_path):
    flags = (*flags, "--lora-rank", 4)
    before = anegrad.json(*flags, "--steps", 0, "--out", tmp_path / "before")
    assert (before["preference_accuracy"], before["val_loss"]) == (0.5, pytest.approx(np.log(2)))

    flags = (*flags, "--steps", 20, "--save-every", 9, "--out", tmp_path / "run")
    after = anegrad.json(*flags)
    assert after["preference_accuracy"] >= 0.95
    assert after["val_loss"] < 0.4
    assert '"preference_accuracy"' in (tmp_path / "run/metrics.jsonl").read_text()
    unbroken = adapter(tmp_path / "run")
    for checkpoint in sorted((tmp_path / "run/checkpoints").glob("*.safetensors"))[1:]:
        checkpoint.unlink()
    assert "--objective was dpo" in anegrad.fails(*flags, "--resume", "--objective", "sft")
    done = anegrad(*flags, "--resume", "--json")
    assert "step 9" in done.stderr
    assert json.loads(done.stdout)["val_loss"] == after["val_loss"]
    assert all((values == unbroken[name]).all() for name, values in adapter(tmp_path / "run").items())


@pytest.mark.parametrize("batch", [3, 1])
def test_two_ranks_train_as_one_does(anegrad, build, flags, tmp_path, batch):
    if not (build / "tests/oracle/mpi_probe").exists() or not shutil.which("ompi_info"):
        pytest.skip("built without Open MPI")
    flags = (*flags, "--lora-rank", 4, "--steps", 6, "--batch", batch)
    alone = anegrad.json(*flags, "--out", tmp_path / "alone")
    mpirun = type(anegrad)(MPIRUN[0])
    together = mpirun.json(*MPIRUN[1:], "-np", 2, anegrad.path, *flags, "--out", tmp_path / "together")
    for key in ("loss", "val_loss", "preference_accuracy"):
        assert together[key] == pytest.approx(alone[key], rel=1e-4)


def test_what_dpo_cannot_take_says_what_would_work(anegrad, flags, tmp_path):
    flags = (*flags, "--steps", 1, "--out", tmp_path / "run")
    assert "give --lora-rank, or --objective sft" in anegrad.fails(*flags)
    (tmp_path / "more.jsonl").write_text('{"prompt": "a", "completion": "b"}')
    mixed = (*flags, "--lora-rank", 2, "--data", tmp_path / "more.jsonl")
    assert "DPO takes only pairs" in anegrad.fails(*mixed)
    done = anegrad(*mixed, "--objective", "sft", "--json")
    assert "the rejected one is unused" in done.stderr
    assert "preference_accuracy" not in json.loads(done.stdout)
