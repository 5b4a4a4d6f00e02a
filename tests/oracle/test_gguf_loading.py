"""GGUF files that llama.cpp's own converter and llama-quantize wrote, loaded as models and as tokenizers."""

# ruff: noqa: F811
# Fixtures are imported by name.

import importlib
import json
import random
import shutil
import struct
import sys

import pytest
import torch
from llama_cpp_source import llama_cpp_source  # noqa: F401
from peft import PeftModel
from surroundings import CHATML, TOOLS, save_chat_tokenizer
from test_adapters import FP32, assert_close, load, logits_of, our_logits, random_adapter
from test_gguf import LLAMA3, LONGROPE, MODELS, PROMPT, WHOLE_HEADS, YARN, llama_cpp  # noqa: F401
from test_vocabularies import DIVIDER
from text_samples import prose, random_text
from transformers import AutoTokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PUBLISHED_LLAMA3 = LLAMA3 | {"factor": 32.0, "original_max_position_embeddings": 8192, "rope_theta": 500000.0}
GEMMA = {"num_hidden_layers": 7, "sliding_window": 5, "query_pre_attn_scalar": 14}
GEMMA |= {"final_logit_softcapping": 4.0}
GEMMA["rope_parameters"] = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 700.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
}
PHI3 = {"rope_parameters": LONGROPE, "original_max_position_embeddings": 256, "sliding_window": 5}
CONVERTED = MODELS | {
    "llama, published scaling": (
        "llama",
        {"rope_parameters": PUBLISHED_LLAMA3, "max_position_embeddings": 131072, "head_dim": 64},
    ),
    "qwen3, yarn": ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.4, "beta_fast": 8.0}}),
    "phi3": ("phi3", WHOLE_HEADS | PHI3),
    "gemma3_text": ("gemma3_text", GEMMA),
    "gpt2": ("gpt2", {"n_ctx": 512, "intermediate_size": 240}),
}
IN_BLOCKS = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_attention_heads": 4}
IN_BLOCKS |= {"num_hidden_layers": 1, "vocab_size": 512}


class Converter:
    """llama.cpp's converter, in this process."""

    def __init__(self, source):
        sys.path[:0] = [str(source), str(source / "gguf-py")]
        sys.path.append(str(TOOLS / "mlx"))  # for sentencepiece
        self.gguf = importlib.import_module("gguf")
        self.conversion = importlib.import_module("conversion")

    def __call__(self, folder, out, file_type="ALL_F32", pre=None, **options):
        """It knows a split pattern only by a published tokenizer's checksum, so `pre` names it. With none,
        the file has no tokenizer."""
        architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
        converter = self.conversion.get_model_class(architecture)(
            folder, self.gguf.LlamaFileType[file_type], out, eager=True, **options
        )
        converter.get_vocab_base_pre = lambda _: pre
        converter.set_vocab = converter._set_vocab_gpt2 if pre else converter._set_vocab_none
        converter.write()
        return out

    def edit(self, path, out, values=None, tensors=None):
        """Copies a file with other metadata and tensors. None removes one."""
        reader, kinds = self.gguf.GGUFReader(path), self.gguf.GGUFValueType
        fields = {name: field.contents() for name, field in reader.fields.items() if name[:5] != "GGUF."}
        fields |= values or {}
        writer = self.gguf.GGUFWriter(out, fields.pop("general.architecture"))
        for key, value in fields.items():
            if value is not None:
                writer.add_key_value(key, value, kinds.get_type(value))
        for name, data in ({tensor.name: tensor.data for tensor in reader.tensors} | (tensors or {})).items():
            if data is not None:
                writer.add_tensor(name, data)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return out

    def dequantized(self, path, folder):
        """The Llama of that folder, with the file's weights as gguf-py reads them."""
        model, tensors = load(folder), {tensor.name: tensor for tensor in self.gguf.GGUFReader(path).tensors}
        names = self.gguf.get_tensor_name_map(self.gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
        for name, param in model.named_parameters():
            tensor = tensors[names.get_name(name, try_suffixes=[".weight"])]
            values = torch.tensor(self.gguf.dequantize(tensor.data, tensor.tensor_type))
            if "q_proj" in name or "k_proj" in name:
                values = values.view(-1, model.config.head_dim // 2, 2, param.shape[1]).transpose(1, 2)
            param.data = values.reshape(param.shape)
        return model


@pytest.fixture(scope="module")
def convert(llama_cpp_source):
    before = list(sys.path)
    yield Converter(llama_cpp_source)
    sys.path[:] = before


@pytest.fixture(scope="module")
def chat_model(convert, tmp_path_factory, random_model):
    """A folder with a Llama in `original` and in `model.gguf`."""
    folder = tmp_path_factory.mktemp("gguf")
    save_chat_tokenizer(folder / "original", CHATML, "qwen")
    n_tokens = len(AutoTokenizer.from_pretrained(folder / "original"))
    random_model(folder / "original", **IN_BLOCKS | {"vocab_size": n_tokens + 3})
    convert(folder / "original", folder / "model.gguf", pre="qwen2")
    (folder / "text").write_text(prose()[:3000])
    return folder


def ids_of(anegrad, model, text, scratch):
    (scratch / "text").write_bytes(text.encode())
    return anegrad.json("tokenize", "--model", model, "--data", scratch / "text")["ids"]


# ---- Weights ----


@pytest.mark.parametrize("name", CONVERTED)
def test_each_family_is_the_model_that_was_converted(anegrad, build, convert, tmp_path, random_model, name):
    family, config = CONVERTED[name]
    model = random_model(tmp_path / "original", family, **config)
    vocab = {"model": {"vocab": dict.fromkeys(range(261), 0)}, "added_tokens": []}
    (tmp_path / "original/tokenizer.json").write_text(json.dumps(vocab))  # Gemma's converter counts them
    gguf = convert(tmp_path / "original", tmp_path / "model.gguf")
    assert_close(our_logits(build, gguf), logits_of(model))
    if family in ("llama", "qwen2"):
        assert_close(our_logits(build, convert(tmp_path / "original", gguf, fuse_qkv=True)), logits_of(model))

    # Beside a tokenizer.json the file needs no tokenizer of its own.
    save_chat_tokenizer(tmp_path)
    anegrad("export", "--model", tmp_path, "--out", tmp_path / "back")
    back = load(tmp_path / "back")
    assert_close(logits_of(back), logits_of(model))
    assert back.config.tie_word_embeddings == model.config.tie_word_embeddings
    if "published" in name:
        assert back.config.rope_parameters == PUBLISHED_LLAMA3


@pytest.mark.parametrize("name", MODELS)
def test_our_own_exports_load(anegrad, build, tmp_path, random_model, name):
    family, config = MODELS[name]
    expected = logits_of(random_model(tmp_path, family, **config))
    anegrad("export", "--model", tmp_path, "--format", "gguf", "--out", tmp_path / "model.gguf")
    assert_close(our_logits(build, tmp_path / "model.gguf"), expected)


@pytest.mark.parametrize(
    "kind", ["F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"]
)
def test_each_type_gives_the_dequantized_weights_and_their_loss(
    anegrad, convert, llama_cpp, chat_model, tmp_path, kind
):
    gguf = tmp_path / "model.gguf"
    llama_cpp.run("llama-quantize", "--pure", chat_model / "model.gguf", gguf, kind, 1)
    assert kind in {tensor.tensor_type.name for tensor in convert.gguf.GGUFReader(gguf).tensors}
    expected = convert.dequantized(gguf, chat_model / "original")
    anegrad("export", "--model", gguf, "--out", tmp_path / "back")
    torch.testing.assert_close(load(tmp_path / "back").state_dict(), expected.state_dict(), rtol=0, atol=1e-7)

    ids = torch.tensor([ids_of(anegrad, gguf, PROMPT, tmp_path)])
    result = anegrad.json("eval", "--model", gguf, "--data", tmp_path / "text", *FP32)
    with torch.no_grad():
        assert result["loss"] == pytest.approx(expected(ids, labels=ids).loss.item(), rel=1e-3)


def test_adapters_mean_the_same_on_the_file_and_on_its_folder(anegrad, build, chat_model, tmp_path):
    gguf, original = chat_model / "model.gguf", chat_model / "original"
    theirs = random_adapter(load(original), tmp_path / "theirs", target_modules="all-linear")
    assert_close(our_logits(build, gguf, tmp_path / "theirs"), logits_of(theirs))

    flags = ["--data", chat_model / "text", "--steps", 3, "--seq", 32, "--lr", 0.01, "--warmup", 0, *FP32]
    anegrad("train", "--model", gguf, "--lora-rank", 2, "--out", tmp_path / "ours", *flags)
    expected = logits_of(PeftModel.from_pretrained(load(original), tmp_path / "ours"))
    assert (expected - logits_of(load(original))).abs().max() > 0.05
    assert_close(our_logits(build, gguf, tmp_path / "ours"), expected)


def test_full_training_saves_a_folder_with_the_files_tokenizer(anegrad, build, chat_model, tmp_path):
    flags = ["--data", chat_model / "text", "--steps", 2, "--seq", 32, *FP32]
    for name in ("model.gguf", "original"):
        anegrad("train", "--model", chat_model / name, "--out", tmp_path / name, *flags)
    assert_close(logits_of(load(tmp_path / "model.gguf")), logits_of(load(tmp_path / "original")))

    ours, theirs = (
        AutoTokenizer.from_pretrained(f) for f in (tmp_path / "model.gguf", chat_model / "original")
    )
    # GGUF cannot say that an added token swallows spaces, or matches after normalising.
    text = random_text(1, 200).replace("<left>", "").replace("cafe", "")
    chat = [{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}]
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)
    (tmp_path / "cafe.txt").write_text("Un caf\xe9 noir. " * 200)
    shown = anegrad.json("data", "--model", chat_model / "model.gguf", "--data", tmp_path / "cafe.txt")
    assert "Un caf\xe9 noir" in json.dumps(shown, ensure_ascii=False)  # an added token that is not ASCII
    assert ours.eos_token == theirs.eos_token
    stops = json.loads((tmp_path / "model.gguf/generation_config.json").read_text())["eos_token_id"]
    assert sorted(ours.convert_ids_to_tokens(stops)) == ["<|endoftext|>", "<|im_end|>"]


def test_an_export_keeps_its_generation_settings(anegrad, chat_model, tmp_path):
    settings = {"eos_token_id": [0, 2, 7], "repetition_penalty": 1.1, "anegrad_prompt_format": "raw"}
    shutil.copytree(chat_model / "original", tmp_path / "tuned")
    (tmp_path / "tuned/generation_config.json").write_text(json.dumps(settings))
    anegrad("export", "--model", tmp_path / "tuned", "--format", "gguf", "--out", tmp_path / "model.gguf")
    anegrad("export", "--model", tmp_path / "model.gguf", "--out", tmp_path / "back")
    saved = json.loads((tmp_path / "back/generation_config.json").read_text())
    assert {key: saved[key] for key in settings} == settings


def test_a_changed_config_keeps_the_files_weights(anegrad, chat_model, tmp_path):
    (tmp_path / "deeper.json").write_text('{"num_hidden_layers": 2}')
    flags = [
        "--data",
        chat_model / "text",
        "--steps",
        1,
        "--seq",
        32,
        "--lr",
        1e-9,
        "--out",
        tmp_path / "out",
    ]
    done = anegrad(
        "train", "--model", chat_model / "model.gguf", "--config", tmp_path / "deeper.json", *flags
    )
    assert "new parameters: model.layers.1." in done.stderr
    layers = [
        load(folder).model.layers[0].state_dict() for folder in (tmp_path / "out", chat_model / "original")
    ]
    torch.testing.assert_close(*layers)


def test_a_published_model_in_q4_k_m_chats_as_in_llama_cpp(anegrad, convert, llama_cpp, tmp_path, smollm2):
    whole, gguf = convert(smollm2, tmp_path / "bf16.gguf", "MOSTLY_BF16", pre="smollm"), tmp_path / "q.gguf"
    llama_cpp.run("llama-quantize", whole, gguf, "Q4_K_M")
    whole.unlink()
    text, question = prose()[:2000] + random_text(2, 500), "What is the capital of France?"
    assert ids_of(anegrad, gguf, text, tmp_path) == ids_of(anegrad, smollm2, text, tmp_path)
    reply = anegrad.json("chat", "--model", gguf, "--prompt", question, "--temperature", 0, *FP32)["text"]
    assert "Paris" in reply
    assert (
        llama_cpp.greedy(gguf, question, 99, "--jinja", "--single-turn").strip() == f"{reply} [end of text]"
    )
    gguf.unlink()


# ---- Paths ----


def test_split_files_and_folders(anegrad, build, llama_cpp, chat_model, tmp_path):
    expected = our_logits(build, chat_model / "model.gguf")
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 5, chat_model / "model.gguf", tmp_path / "m")
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    (tmp_path / "mmproj-f16.gguf").touch()
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    blob = shutil.copy(chat_model / "model.gguf", tmp_path / "sha256-0123")
    for path in (parts[0], parts[2], tmp_path, blob):
        assert torch.equal(our_logits(build, path), expected)

    def refusal(path):
        return anegrad.fails("generate", "--model", path, "--prompt", "a")

    assert "part 1 of 3" in refusal(shutil.copy(parts[0], tmp_path / "other.gguf"))
    assert f"{parts[0].name}, other.gguf" in refusal(tmp_path)
    parts[1].unlink()
    assert f"{parts[1]}: cannot open" in refusal(parts[0])


# ---- Refusals ----

ONES = torch.ones(4).numpy()


@pytest.mark.parametrize(
    ("values", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, '"mamba" is not supported; the choices are gemma3, gpt2,'),
        ({"general.type": "adapter"}, {}, "not a model"),
        ({"llama.expert_count": 8}, {}, '"llama.expert_count" is 8'),
        ({"llama.attention.causal": False}, {}, '"llama.attention.causal"'),
        ({"llama.block_count": None}, {}, '"llama.block_count" is missing'),
        ({"llama.block_count": "two"}, {}, '"llama.block_count" must be'),
        ({"llama.block_count": 2}, {}, '"blk.1.attn_norm.weight" is missing'),
        ({"llama.attention.head_count_kv": [2, 4]}, {}, "from layer to layer"),
        ({"llama.attention.rope_pattern": [False]}, {}, "rope_pattern"),
        ({"llama.rope.scaling.type": "dynamic"}, {}, '"dynamic"'),
        ({"llama.feed_forward_length": 256}, {}, '"blk.0.ffn_gate.weight" has 512 values'),
        ({}, {"blk.0.ssm_a": ONES}, '"blk.0.ssm_a" has no place'),
        ({}, {"rope_freqs.weight": ONES}, "for each rotated pair"),
        (
            {"tokenizer.ggml.pre": "novel"},
            {},
            '"novel" is not supported. Put the model\'s own tokenizer.json',
        ),
        ({"tokenizer.ggml.model": "t5"}, {}, '"t5"'),
        ({"tokenizer.ggml.tokens": ["a", "a"]}, {}, 'the tokens 0 and 1 are both "a"'),
        ({"tokenizer.ggml.merges": None}, {}, '"tokenizer.ggml.merges" is missing'),
    ],
)
def test_what_cannot_be_loaded_is_named(anegrad, convert, chat_model, tmp_path, values, tensors, cause):
    gguf = convert.edit(chat_model / "model.gguf", tmp_path / "model.gguf", values, tensors)
    message = anegrad.fails("generate", "--model", gguf, "--prompt", "a")
    assert cause in message and str(gguf) in message


def test_other_types_and_damaged_files_are_named(anegrad, llama_cpp, chat_model, tmp_path):
    gguf, whole = tmp_path / "model.gguf", (chat_model / "model.gguf").read_bytes()
    llama_cpp.run("llama-quantize", chat_model / "model.gguf", gguf, "Q3_K_S", 1)
    assert ids_of(anegrad, gguf, PROMPT, tmp_path) == ids_of(
        anegrad, chat_model / "original", PROMPT, tmp_path
    )
    for data, cause in [
        (gguf.read_bytes(), "Q3_K, which is not supported. Use a Q4_0"),
        (whole[:-100], "cut short"),
        (whole[:100], "cut short"),
        (whole[:4] + whole[4:8][::-1] + whole[8:], "big-endian"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"", "not a GGUF file"),
    ]:
        gguf.write_bytes(data)
        assert cause in anegrad.fails("generate", "--model", gguf, "--prompt", "a")


# ---- Vocabularies ----

VOCABULARIES = ["gpt-2", "mpt", "llama-bpe", "qwen2", "qwen35", "deepseek-coder", "falcon"]
VOCABULARIES += ["starcoder", "refact", "llama-spm", "phi-3"]


@pytest.mark.parametrize("name", VOCABULARIES)
def test_a_real_vocabulary_gives_the_expected_ids(anegrad, llama_cpp_source, tmp_path, name):
    path = llama_cpp_source / "models" / f"ggml-vocab-{name}.gguf"
    separator = {"llama-bpe": "<|eot_id|>", "llama-spm": "<s>", "phi-3": "<s>"}.get(name, "<|endoftext|>")
    separator = "<|EOT|>" if name == "deepseek-coder" else separator
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(DIVIDER).split(DIVIDER)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) == len(lines) > 40
    ids = ids_of(anegrad, path, separator.join([*texts, ""]), tmp_path)
    assert ids == [id for line in lines for id in [*map(int, line.split()), ids[-1]]]


@pytest.mark.parametrize("name", ["llama-spm", "phi-3"])
def test_scores_give_the_ids_of_llama_cpp_in_us_and_in_transformers(
    anegrad, llama_cpp, llama_cpp_source, tmp_path, random_model, name
):
    path, rng = llama_cpp_source / "models" / f"ggml-vocab-{name}.gguf", random.Random(0)
    runs = (rng.choice(" .-=*a0\n") * rng.randrange(1, 40) + rng.choice(["", "the", "x"]) for _ in range(500))
    text = prose()[:3000] + "".join(runs) + "<s> a</s>  b<|end|>\n<|user|>\nc<|endoftext|> \U0001f9ed"
    expected = llama_cpp.ids(path, text)
    assert [1, *ids_of(anegrad, path, text, tmp_path)] == expected

    # Without a tokenizer.model, the converter gives all tokens one score.
    data = bytearray(path.read_bytes())
    start = data.index(b"tokenizer.ggml.scores") + len("tokenizer.ggml.scores") + 16
    data[start : start + 4 * 32000] = struct.pack("<f", -1000) * 32000
    (tmp_path / "flat.gguf").write_bytes(data)
    assert [1, *ids_of(anegrad, tmp_path / "flat.gguf", text, tmp_path)] == expected

    random_model(tmp_path / "base", vocab_size=32064, hidden_size=6, tie_word_embeddings=True)
    flags = ["--data", tmp_path / "text", "--steps", 1, "--seq", 8, "--batch", 1, "--out", tmp_path / "out"]
    anegrad("train", "--model", tmp_path / "base", "--tokenizer", path, *flags)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode(text) == expected
