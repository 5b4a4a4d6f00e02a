"""Quantized weights: against PyTorch on their values, against llama.cpp's bytes, and in a user's hands."""

# ruff: noqa: F811

import copy
import json
import resource
import shutil
import sys

import pytest
import torch
from llama_cpp_source import llama_cpp_source  # noqa: F401
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from test_gguf import llama_cpp  # noqa: F401
from test_gradients import Reference, compare  # noqa: F401
from text_samples import prose, save_tokenizer
from training import Job

# Rows of 256 and 512 take every format. Those of 96 take only blocks of 32, and no count of rows is round.
SHAPE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 3, "num_key_value_heads": 1}
SHAPE |= {"head_dim": 32, "tie_word_embeddings": False}


@pytest.fixture(scope="module")
def gguf(llama_cpp_source):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(llama_cpp_source / "gguf-py")
        yield pytest.importorskip("gguf")


def tensors_of(gguf, path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def with_adapter(model, folder):
    torch.manual_seed(1)
    adapted = get_peft_model(model, LoraConfig(r=3, lora_alpha=12, target_modules="all-linear"))
    for name, values in adapted.named_parameters():
        if "lora_B" in name:
            values.data.normal_(0, 0.02)
    adapted.save_pretrained(folder)
    return adapted


@pytest.fixture(scope="module")
def base(anegrad, random_model, tmp_path_factory):
    """A model, and its folder, which also has it as dense.gguf."""
    folder = tmp_path_factory.mktemp("base")
    model = random_model(
        folder, "qwen3", vocab_size=save_tokenizer("gpt2", folder).get_vocab_size() + 3, **SHAPE
    )
    anegrad("export", "--model", folder, "--format", "gguf", "--out", folder / "out/dense.gguf")
    return model, folder


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"])
def test_lora_gradients_are_those_of_the_dequantized_weights(base, gguf, llama_cpp, compare, tmp_path, kind):
    model, path = copy.deepcopy(base[0]), tmp_path / "model.gguf"
    llama_cpp.run("llama-quantize", base[1] / "out/dense.gguf", path, kind, 1)
    stored, names = tensors_of(gguf, path), gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    assert stored["blk.1.ffn_up.weight"].tensor_type.name == kind
    for name, weight in model.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=[".weight"])]
        weight.data = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
    reference = Reference(path, with_adapter(model, tmp_path / "adapter"), steps=1)
    adapter = f"adapter={tmp_path / 'adapter'}"
    compare(reference, adapter, change_bound=None)
    compare(reference, f"{adapter} precision=fp16 weights=streamed", gradient_bound=1e-2, change_bound=None)
    compare(reference, f"{adapter} recompute=1 threads=3 batch=2", change_bound=None)


@pytest.mark.parametrize(
    ("family", "dtype", "config"),
    [
        ("llama", "q4_0", {"tie_word_embeddings": True}),
        ("llama", "q8_0", {"tie_word_embeddings": False}),
        ("qwen3", "q4_0", {"tie_word_embeddings": False, "intermediate_size": 77}),
        ("gpt2", "q4_0", {"n_inner": 160, "tie_word_embeddings": True}),
    ],
)
def test_an_export_has_the_bytes_of_llama_quantize(
    anegrad, gguf, llama_cpp, random_model, tmp_path, family, dtype, config
):
    tokenizer = save_tokenizer("gpt2", tmp_path)
    shape = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16} | config
    model = random_model(tmp_path, family, vocab_size=tokenizer.get_vocab_size(), **shape)
    dense, ours, theirs = (tmp_path / "out" / name for name in ("dense.gguf", "ours.gguf", "theirs.gguf"))
    anegrad("export", "--model", tmp_path, "--format", "gguf", "--out", dense)
    done = anegrad("export", "--model", tmp_path, "--dtype", dtype, "--out", ours, "--json")
    assert ("2 matrices are stored in fp16" in done.stderr) == (family == "qwen3")
    ragged = ["--tensor-type", "ffn_down=f16"] if family == "qwen3" else []  # which it would refuse
    llama_cpp.run("llama-quantize", *ragged, dense, theirs, dtype, 1)
    ours_read, theirs_read = tensors_of(gguf, ours), tensors_of(gguf, theirs)
    assert ours_read.keys() == theirs_read.keys()
    for name, tensor in theirs_read.items():
        assert ours_read[name].tensor_type == tensor.tensor_type, name
        assert ours_read[name].data.tobytes() == tensor.data.tobytes(), name

    prompt = prose()[:150]
    with torch.no_grad():
        exact = model(torch.tensor([tokenizer.encode(prompt).ids])).logits[0, -1]
    error = ((llama_cpp.logits(ours, prompt) - exact).norm() / exact.norm()).item()
    result = json.loads(done.stdout)
    assert (result["format"], result["tokens"]) == ("gguf", 64)
    low, high = (0.02, 0.8) if dtype == "q4_0" else (0.001, 0.1)
    assert low < error < high and low**2 / 2 < result["kl_divergence"] < high**2 / 2
    assert 0 < result["same_top_tokens"] <= 64


def test_the_damage_is_that_of_the_dequantized_weights(anegrad, base, gguf, tmp_path):
    """With --quantize, the model is the file that an export writes, so that does no further damage."""
    out = tmp_path / "model.gguf"
    first = anegrad.json("export", "--model", base[1], "--dtype", "q4_0", "--out", out)
    flags = ("--model", base[1], "--quantize", "q4_0", "--dtype", "q4_0", "--out", tmp_path / "again.gguf")
    again = anegrad.json("export", *flags)
    assert (tmp_path / "again.gguf").read_bytes() == out.read_bytes()
    assert (again["kl_divergence"], again["same_top_tokens"]) == (0, 64) and first["kl_divergence"] > 0.01
    message = anegrad.fails("export", *flags[:-1], tmp_path / "folder", "--format", "transformers", status=2)
    assert "only gguf can" in message


@pytest.fixture
def job(anegrad, base, tmp_path):
    job = Job(anegrad, tmp_path)
    job.flags |= {
        "config": None,
        "model": base[1],
        "quantize": "q4_0",
        "lora_rank": 4,
        "steps": 6,
        "lr": 3e-3,
    }
    job.flags |= {"warmup": 0, "val_windows": 2}
    return job


def test_qlora_resumes_and_its_adapter_remembers_its_base(anegrad, job, base, tmp_path):
    expected = job.unbroken()
    job.run(save_every=3)
    job.rewind(3)
    assert '--quantize is "q4_0" in the checkpoint' in job.fails(resume=True, quantize=None)
    job.run(resume=True)
    assert job.outcome() == expected

    job.data.write_text(prose()[:400])

    def loss(*flags):
        return anegrad.json("eval", "--data", job.data, *flags)["loss"]

    tuned, whole = loss("--adapter", job.out), ("--model", base[1], "--adapter", job.out)
    assert tuned == loss(*whole, "--quantize", "q4_0") != loss(*whole, "--quantize", "none")
    for form in ("transformers", "mlx-adapter"):
        anegrad("export", "--adapter", job.out, "--format", form, "--out", tmp_path / form)
    assert loss("--model", tmp_path / "transformers") == pytest.approx(tuned, rel=2e-3)
    assert loss("--adapter", tmp_path / "mlx-adapter") == pytest.approx(tuned, rel=2e-3)


def test_a_gguf_base_is_found_and_rounding_an_adapter_away_is_told(anegrad, job, base, tmp_path):
    path = tmp_path / "base.gguf"
    anegrad("export", "--model", base[1], "--dtype", "q4_0", "--out", path)
    job.run(model=path, quantize=None, lr=2e-4)
    for dtype, is_erased in (("q4_0", True), ("q8_0", False)):
        done = anegrad("export", "--adapter", job.out, "--dtype", dtype, "--out", tmp_path / f"{dtype}.gguf")
        assert ("erased much of the adapter's effect" in done.stderr) == is_erased, done.stderr


def test_four_bits_keep_an_adapter_that_is_merged_into_the_stored_base(anegrad, job, tmp_path):
    job.run(lr=1e-3)
    flags = ("export", "--adapter", job.out, "--dtype", "q4_0", "--out")
    assert "erased" not in anegrad(*flags, tmp_path / "kept.gguf").stderr
    assert "erased" in anegrad(*flags, tmp_path / "lost.gguf", "--quantize", "q4_0").stderr


def test_full_training_is_dense_and_says_so(anegrad, job, base, tmp_path):
    job.flags |= {"lora_rank": None, "steps": 1, "lr": 0}
    assert "16 matrices are trained, so --quantize leaves them" in job.notices()
    name = "model.layers.1.mlp.up_proj.weight"
    assert torch.equal(load_file(job.out / "model.safetensors")[name], base[0].get_parameter(name))

    shutil.rmtree(job.out)
    anegrad("export", "--model", base[1], "--dtype", "q8_0", "--out", tmp_path / "base.gguf")
    assert "so they are dequantized" in job.notices(model=tmp_path / "base.gguf", quantize=None)
    change = load_file(job.out / "model.safetensors")[name] - base[0].get_parameter(name)
    assert 1e-3 < change.norm() / base[0].get_parameter(name).norm() < 1e-2


@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not enforce the limit")
def test_quantizing_is_suggested_where_it_would_fit(job, root):
    def refusal(gibibytes):
        cap = (int(gibibytes * 2**30),) * 2
        words = job.words(model=None, config=root / "examples/configs/qwen3-4b.json", quantize=None, batch=1)
        return job.anegrad.fails(*words, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, cap))

    assert refusal(6).endswith("it would fit with --quantize q8_0\n")
    assert refusal(3.5).endswith("it would fit with --quantize q4_0\n")
    assert "--quantize" not in refusal(2)
    job.flags["precision"] = "fp16"
    assert refusal(5).endswith("it would fit with --quantize q4_0 and --weights streamed\n")
