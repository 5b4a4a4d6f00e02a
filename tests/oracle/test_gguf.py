"""GGUF exports, run by llama.cpp itself."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from llama_cpp_source import llama_cpp_source  # noqa: F401
from peft import LoraConfig, get_peft_model
from surroundings import CHATML, TOOLS, files_of, save_chat_tokenizer
from test_vocabularies import DIVIDER, our_ids, save_vocabulary
from text_samples import prose, save_tokenizer

EXACT = ("--device", "cpu", "--precision", "fp32")
IN_FP32 = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", 256, "-t", 1)  # llama.cpp's cache and attention
PROMPT = prose()[:150]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32, "rope_theta": 500.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 500.0}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.5, 2.0, 3.0],
    "long_factor": [2.0, 3.0, 5.0, 9.0],
}
LONGROPE |= {"partial_rotary_factor": 0.8, "rope_theta": 500.0}
GEMMA = {
    "num_hidden_layers": 4,
    "sliding_window": 7,
    "query_pre_attn_scalar": 5,
    "final_logit_softcapping": 4.0,
}
GEMMA |= {"layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"]}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.5,
    "logits_scaling": 2.0,
}
WHOLE_HEADS = {"head_dim": 10, "pad_token_id": None}
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3}),
    "llama, linear": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}},
    ),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", WHOLE_HEADS),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3, yarn": ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.4}}),
    "smollm3": ("smollm3", WHOLE_HEADS | {"num_hidden_layers": 5}),
    "granite": ("granite", GRANITE | WHOLE_HEADS),
    "olmo2": ("olmo2", WHOLE_HEADS | {"tie_word_embeddings": True}),
    "phi3": ("phi3", WHOLE_HEADS | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 256}),
    "gemma3_text": ("gemma3_text", GEMMA | {"tie_word_embeddings": False}),
    "gpt2": ("gpt2", {"n_inner": 77, "tie_word_embeddings": False}),
}


class LlamaCpp:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def run(self, program: str, *arguments: object, text: str = "") -> bytes:
        words = [str(word) for word in (self.folder / program, *arguments)]
        done = subprocess.run(words, input=text.encode(), capture_output=True, timeout=120, check=False)
        assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
        return done.stdout

    def ids(self, gguf: Path, text: str) -> list[int]:
        return list(
            json.loads(
                self.run(
                    "llama-tokenize",
                    "-m",
                    gguf,
                    "--stdin",
                    "--ids",
                    "--no-escape",
                    "--log-disable",
                    text=text,
                )
            )
        )

    def logits(self, gguf: Path, prompt: str) -> torch.Tensor:
        """Those of the prompt's last token."""
        self.run(
            "llama-debug",
            "-m",
            gguf,
            "-p",
            prompt,
            *IN_FP32,
            "--save-logits",
            "--logits-output-dir",
            gguf.parent,
        )
        raw = (gguf.parent / f"llamacpp-{gguf.stem}.bin").read_bytes()
        return torch.frombuffer(bytearray(raw), dtype=torch.float32)

    def greedy(self, gguf: Path, prompt: str, count: int, *more: object) -> str:
        """It may exit before its printing thread is done, so output that lacks its end is asked for again."""
        flags = [
            "-m",
            gguf,
            "-p",
            prompt,
            "-n",
            count,
            "--temp",
            0,
            "--no-display-prompt",
            "--no-warmup",
            *IN_FP32,
        ]
        outputs = (self.run("llama-completion", *flags, *(more or ["-no-cnv"])).decode() for _ in range(20))
        return next(text for text in outputs if text.endswith("\n\n")).removesuffix("\n\n")


@pytest.fixture(scope="module")
def llama_cpp():
    folder = os.environ.get("ANEGRAD_LLAMA_CPP", TOOLS / "llama-bin/bin")
    program = shutil.which("llama-completion", path=folder) or shutil.which("llama-completion")
    if not program:
        pytest.skip("llama.cpp is not installed: see tests/run.sh tools")
    return LlamaCpp(Path(program).parent)


def export(anegrad, folder, *flags):
    out = folder / "out/model.gguf"
    result = anegrad.json("export", "--model", folder, "--format", "gguf", "--out", out, *flags)
    return out, result


def keep_to_words(model, folder, decode):
    """Saves the model with no wish for tokens other than letters, which both programs print alike."""
    rows = model.get_output_embeddings().weight.data
    for token in range(len(rows)):
        if not re.fullmatch(" ?[a-z]+", decode(token)):
            rows[token] *= 0.1
    model.save_pretrained(folder)


def our_greedy(anegrad, folder, *flags):
    flags = ["--model", folder, "--prompt", PROMPT, "--max-tokens", 24, "--temperature", 0, *flags]
    result = anegrad.json("generate", *flags, *EXACT)
    assert len(result["ids"]) == 24
    return result["text"]


@pytest.mark.parametrize("name", MODELS)
def test_each_family_gives_its_logits_and_our_greedy_text(anegrad, llama_cpp, tmp_path, random_model, name):
    (family, config), tokenizer = MODELS[name], save_tokenizer("gpt2", tmp_path)
    model = random_model(tmp_path, family, vocab_size=tokenizer.get_vocab_size() + 3, **config)
    keep_to_words(model, tmp_path, lambda token: tokenizer.decode([token]))
    gguf, result = export(anegrad, tmp_path)
    assert result["max_logit_difference"] < 1e-4
    with torch.no_grad():
        expected = model(torch.tensor([tokenizer.encode(PROMPT).ids])).logits[0, -1]
    # llama.cpp looks GELU up in a table of fp16 values.
    tolerance = 1e-2 if family in ("gemma3_text", "gpt2") else 1e-3
    torch.testing.assert_close(llama_cpp.logits(gguf, PROMPT), expected, rtol=0, atol=tolerance)
    assert llama_cpp.greedy(gguf, PROMPT, 24) == our_greedy(anegrad, tmp_path)


def test_an_adapter_is_merged_and_a_tied_head_that_it_changes_is_stored(
    anegrad, llama_cpp, tmp_path, random_model
):
    base = random_model(tmp_path, vocab_size=256, tie_word_embeddings=True)
    keep_to_words(base, tmp_path, chr)
    settings = LoraConfig(
        r=2, lora_alpha=1, target_modules=["q_proj", "k_proj", "lm_head"], init_lora_weights=False
    )
    with pytest.warns(UserWarning):
        get_peft_model(base, settings).save_pretrained(tmp_path / "adapter")
    (tmp_path / "generation_config.json").write_text('{"repetition_penalty": 1.3}')
    adapter = ["--adapter", tmp_path / "adapter"]
    gguf, _ = export(anegrad, tmp_path, *adapter)
    expected = our_greedy(anegrad, tmp_path, *adapter)
    assert expected != our_greedy(anegrad, tmp_path) and expected != our_greedy(
        anegrad, tmp_path, *adapter, "--repetition-penalty", 1
    )
    assert llama_cpp.greedy(gguf, PROMPT, 24) == expected


def add_every_merge(path):
    """SentencePiece joins any two pieces that make a token, and so does a tokenizer.json made from it."""
    saved = json.loads(path.read_text())
    vocab = saved["model"]["vocab"]
    tokens = dict.fromkeys("".join(pair) for pair in saved["model"]["merges"])
    splits = [(token[:at], token[at:]) for token in tokens for at in range(1, len(token))]
    saved["model"]["merges"] = [pair for pair in splits if pair[0] in vocab and pair[1] in vocab]
    path.write_text(json.dumps(saved))


@pytest.mark.parametrize("style", ["gpt2", "smollm", "qwen", "llama3", "llama2", None])
def test_each_tokenizer_gives_our_ids(anegrad, llama_cpp, tmp_path, random_model, style):
    tokenizer = save_tokenizer(style, tmp_path) if style else None
    if style == "llama2":
        add_every_merge(tmp_path / "tokenizer.json")
    random_model(tmp_path, vocab_size=tokenizer.get_vocab_size() if style else 256)
    gguf, _ = export(anegrad, tmp_path, "--dtype", "bf16")
    text = prose()[:1500] + "we'LL pay 1234567\r\n\n  \tna\xefve \U0001f9ed<plan>x <think>a\\n</s>b"
    text += "<|im_end|>" * (style == "qwen")
    (tmp_path / "text").write_text(text, newline="")
    bos = [tokenizer.encode("").ids[0]] if style in ("llama3", "llama2") else []
    assert (
        llama_cpp.ids(gguf, text)
        == bos + anegrad.json("tokenize", "--model", tmp_path, "--data", tmp_path / "text")["ids"]
    )


def test_llama_2s_real_vocabulary_gives_our_ids(anegrad, llama_cpp, request, tmp_path, random_model):
    name, source = "llama-spm", request.getfixturevalue("llama_cpp_source")
    vocab_size = save_vocabulary(name, source, {}, tmp_path)
    random_model(tmp_path, vocab_size=vocab_size, hidden_size=6, tie_word_embeddings=True)
    gguf, _ = export(anegrad, tmp_path, "--dtype", "bf16")
    text = (source / f"models/ggml-vocab-{name}.gguf.inp").read_bytes().decode().replace(DIVIDER, "\n")
    assert llama_cpp.ids(gguf, text) == our_ids(anegrad, tmp_path, text)


@pytest.mark.parametrize(("dtype", "bits"), [("bf16", 8), ("fp16", 11)])
def test_half_precision_files_differ_by_their_rounding(
    anegrad, llama_cpp, tmp_path, random_model, dtype, bits
):
    model = random_model(tmp_path, vocab_size=256)
    gguf, result = export(anegrad, tmp_path, "--dtype", dtype)
    with torch.no_grad():
        expected = model(torch.tensor([list(PROMPT.encode())])).logits[0, -1]
    for difference in (
        result["max_logit_difference"],
        (llama_cpp.logits(gguf, PROMPT) - expected).abs().max(),
    ):
        assert 0.5 < difference * 2**bits < 50


def test_a_published_model_chats_and_stops(anegrad, llama_cpp, tmp_path, smollm2):
    gguf, question = tmp_path / "smol.gguf", "What is the capital of France?"
    anegrad("export", "--model", smollm2, "--format", "gguf", "--out", gguf, "--dtype", "bf16")
    reply = anegrad.json("chat", "--model", smollm2, "--prompt", question, "--temperature", 0, *EXACT)["text"]
    assert (
        llama_cpp.greedy(gguf, question, 99, "--jinja", "--single-turn").strip() == f"{reply} [end of text]"
    )
    gguf.unlink()


def test_the_modelfile_has_the_template_as_text_and_nothing_is_overwritten(anegrad, tmp_path, random_model):
    template = CHATML.replace("{% for", '{{ \'{{ """ \\\\\' }}{% for')
    random_model(tmp_path, vocab_size=len(save_chat_tokenizer(tmp_path, template)))
    gguf, _ = export(anegrad, tmp_path)
    start = '{{ "{{ \\x22\\x22\\x22 \\x5c<|im_start|>'
    assert (gguf.parent / "Modelfile").read_text() == (
        "FROM ./model.gguf\n"
        f'TEMPLATE """{{{{ if .System }}}}{start}system\\x0a" }}}}{{{{ .System }}}}'
        "<|im_end|>\n<|im_start|>user\n"
        f'{{{{ else }}}}{start}user\\x0a" }}}}{{{{ end }}}}'
        '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}{{ else if eq .Role "assistant" }}'
        "<|im_end|>\n<|im_start|>assistant\n{{ .Content }}<|im_end|>\n<|im_start|>user\n{{ end }}{{ end }}"
        '<|im_end|>\n<|im_start|>assistant\n"""\n'
        'PARAMETER stop "<|im_end|>"\nPARAMETER stop "<|endoftext|>"\nPARAMETER repeat_penalty 1\n'
    )
    before = files_of(gguf.parent)
    flags = ["export", "--model", tmp_path, "--format", "gguf", "--out"]
    assert str(gguf) in anegrad.fails(*flags, gguf)
    assert "one file" in anegrad.fails(*flags, f"{tmp_path}/new/", status=2)
    assert "cannot name" in anegrad.fails(*flags, gguf.parent / "a\nSYSTEM b", status=2)
    assert files_of(gguf.parent) == before
    assert "b c.gguf.Modelfile" in anegrad(*flags, gguf.parent / "b c.gguf").stderr
    assert (gguf.parent / "b c.gguf.Modelfile").read_text().startswith('FROM "./b c.gguf"\n')
    assert (gguf.parent / "Modelfile").read_bytes() == before["Modelfile"]


@pytest.mark.parametrize(
    ("family", "config", "style", "cause"),
    [
        ("qwen2", {}, None, '"head_dim"'),
        ("qwen3", {"attention_bias": True}, None, "self_attn.q_proj.bias"),
        ("qwen3", {"rope_parameters": LLAMA3}, None, "RoPE scaling"),
        ("llama", {"hidden_act": "gelu"}, None, '"hidden_act"'),
        ("smollm3", WHOLE_HEADS | {"no_rope_layers": [0, 1]}, None, "without RoPE"),
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"]}, None, '"layer_types"'),
        ("gpt2", {"activation_function": "relu", "n_inner": 77}, None, '"activation_function"'),
        ("llama", {}, "prefix-space", '"pre_tokenizer"'),
        ("llama", {}, "metaspace", '"byte_fallback"'),
    ],
)
def test_what_llama_cpp_would_run_differently_is_refused(
    anegrad, tmp_path, random_model, family, config, style, cause
):
    random_model(
        tmp_path,
        family,
        vocab_size=save_tokenizer(style, tmp_path).get_vocab_size() if style else 256,
        **config,
    )
    assert cause in anegrad.fails(
        "export", "--model", tmp_path, "--format", "gguf", "--out", tmp_path / "out/model.gguf"
    )
    assert not (tmp_path / "out").exists()


def test_a_window_that_llama_cpp_lacks_gets_a_notice(anegrad, tmp_path, random_model):
    random_model(tmp_path, "mistral", sliding_window=9)
    assert (
        "first 9 tokens"
        in anegrad("export", "--model", tmp_path, "--format", "gguf", "--out", tmp_path / "m.gguf").stderr
    )
