"""eval, generate and chat against transformers."""

import json
import signal
import subprocess

import pytest
import torch
from surroundings import save_chat_tokenizer, wait_until_caught
from text_samples import prose, save_tokenizer
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

EXACT = ("--device", "cpu", "--precision", "fp32")


def loss_sum(model, ids, trained=None):
    """The summed loss of one window's targets."""
    window = torch.tensor(ids)
    with torch.no_grad():
        losses = torch.nn.functional.cross_entropy(
            model(window[None, :-1]).logits[0], window[1:], reduction="none"
        )
    return float((losses * torch.tensor(trained[1:]) if trained else losses).sum())


def greedy(model, ids, count):
    return model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[0, len(ids) :].tolist()


@pytest.mark.parametrize(("length", "batch"), [(2, 1), (33, 1), (34, 2), (200, 3), (200, 16)])
def test_eval_scores_every_token_but_the_first_once(anegrad, tmp_path, random_model, length, batch):
    model, text = random_model(tmp_path), prose()[:length].encode()
    (tmp_path / "text").write_bytes(text)
    flags = ["--model", tmp_path, "--data", tmp_path / "text", "--seq", 32, "--batch", batch]
    result = anegrad.json("eval", *flags, *EXACT)
    total = sum(loss_sum(model, list(text[start : start + 33])) for start in range(0, length - 1, 32))
    assert result["tokens"] == length - 1
    assert result["loss"] == pytest.approx(total / (length - 1), abs=1e-4)


def test_eval_weighs_examples_by_their_trained_tokens(anegrad, tmp_path, random_model):
    model, rows = random_model(tmp_path), [("a long prompt: ", "no"), ("p", "a much longer completion")]
    (tmp_path / "rows.jsonl").write_text(
        "\n".join(json.dumps({"prompt": p, "completion": c}) for p, c in rows)
    )
    result = anegrad.json("eval", "--model", tmp_path, "--data", tmp_path / "rows.jsonl", "--seq", 40, *EXACT)
    total = sum(loss_sum(model, list((p + c).encode()), [0] * len(p) + [1] * len(c)) for p, c in rows)
    assert result["tokens"] == 26
    assert result["loss"] == pytest.approx(total / 26, abs=1e-4)


@pytest.mark.parametrize(("family", "style"), [("llama", "llama3"), ("qwen2", "qwen"), ("qwen3", "qwen")])
def test_greedy_tokens_of_each_family(anegrad, tmp_path, random_model, family, style):
    tokenizer, prompt = save_tokenizer(style, tmp_path), prose()[:300]
    model = random_model(tmp_path, family, vocab_size=tokenizer.get_vocab_size() + 5)
    flags = ["--model", tmp_path, "--prompt", prompt, "--max-tokens", 64, "--temperature", 0]
    result = anegrad.json("generate", *flags, *EXACT)
    assert result["ids"] == greedy(model, tokenizer.encode(prompt).ids, 64)
    # The reference mistakes the accent of the added token "caf\xe9" for a byte.
    expected = tokenizer.decode(result["ids"], skip_special_tokens=False)
    assert result["text"] == expected.replace("caf\ufffd", "caf\xe9")


def test_an_adapter_is_used_in_eval_and_generate(anegrad, tmp_path, random_model):
    from peft import LoraConfig, get_peft_model

    base, text = random_model(tmp_path / "base", vocab_size=256), prose()[:33]
    before = greedy(base, list(text.encode()), 16)
    settings = LoraConfig(r=3, lora_alpha=12, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = get_peft_model(base, settings).eval()
    model.save_pretrained(tmp_path / "adapter")
    (tmp_path / "text").write_text(text)
    flags = ["--model", tmp_path / "base", "--adapter", tmp_path / "adapter", *EXACT]
    result = anegrad.json("eval", *flags, "--data", tmp_path / "text", "--seq", 32)
    assert result["loss"] == pytest.approx(loss_sum(model, list(text.encode())) / 32, abs=1e-4)
    result = anegrad.json("generate", *flags, "--prompt", text, "--max-tokens", 16, "--temperature", 0)
    assert result["ids"] == greedy(model, list(text.encode()), 16) != before


def test_a_byte_model_samples_bytes_by_its_seed(anegrad, tmp_path, random_model):
    random_model(tmp_path, vocab_size=1000)
    flags = ["generate", "--model", tmp_path, "--max-tokens", 100, "--temperature", 1]
    first, again, other = (anegrad.json(*flags, "--seed", seed) for seed in (1, 1, 2))
    assert first["ids"] == again["ids"] != other["ids"]
    assert first["text"] == bytes(first["ids"]).decode(errors="replace")
    assert anegrad(*flags, "--seed", 1, encoding=None).stdout == first["text"].encode() + b"\n"


def test_an_interrupt_ends_generation(build, tmp_path, random_model):
    random_model(tmp_path)
    command = [build / "anegrad", "generate", "--model", tmp_path, "--max-tokens", "100000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        first = process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        text = (first + process.stdout.read()).decode()
    assert process.returncode == 130
    assert len(text) < 50000


def test_the_folders_repetition_penalty_counts_and_a_flag_overrides_it(anegrad, tmp_path, random_model):
    model, prompt = random_model(tmp_path, vocab_size=256), prose()[:40]
    flags = [
        "generate",
        "--model",
        tmp_path,
        "--prompt",
        prompt,
        "--max-tokens",
        48,
        "--temperature",
        0,
        *EXACT,
    ]
    expected = {}
    for penalty in (1.0, 1.7, 1.1):
        model.generation_config.repetition_penalty = penalty
        expected[penalty] = greedy(model, list(prompt.encode()), 48)
    model.generation_config.save_pretrained(tmp_path)
    assert anegrad.json(*flags)["ids"] == expected[1.1] != expected[1.0]
    assert anegrad.json(*flags, "--repetition-penalty", 1)["ids"] == expected[1.0]
    assert anegrad.json(*flags, "--repetition-penalty", 1.7)["ids"] == expected[1.7]
    (tmp_path / "generation_config.json").write_text('{"repetition_penalty": "high"}')
    assert 'generation_config.json: "repetition_penalty"' in anegrad.fails(*flags)


def test_the_folders_min_p_counts_and_a_flag_overrides_it(anegrad, tmp_path, random_model):
    model = random_model(tmp_path, vocab_size=256)
    flags = ["generate", "--model", tmp_path, "--prompt", "a", "--max-tokens", 60, "--temperature", 1, *EXACT]

    def shares_of_the_likeliest(ids):
        with torch.no_grad():
            chances = model(torch.tensor([[ord("a"), *ids[:-1]]])).logits[0].softmax(-1)
        return chances[range(len(ids)), ids] / chances.max(-1).values

    unfiltered = anegrad.json(*flags)["ids"]
    (tmp_path / "generation_config.json").write_text('{"min_p": 0.4}')
    assert (
        shares_of_the_likeliest(unfiltered).min()
        < 0.4
        <= shares_of_the_likeliest(anegrad.json(*flags)["ids"]).min()
        < 0.6
    )
    assert anegrad.json(*flags, "--min-p", 0)["ids"] == unfiltered


def test_a_text_ends_when_learnt_positions_run_out(anegrad, tmp_path, random_model):
    model = random_model(tmp_path, "gpt2", vocab_size=256, n_inner=77, max_position_embeddings=20)
    flags = ["generate", "--model", tmp_path, "--temperature", 0, *EXACT, "--prompt"]
    done = anegrad(*flags, "twelve bytes", "--json")
    assert json.loads(done.stdout)["ids"] == greedy(model, list(b"twelve bytes"), 9)
    assert "only 20 positions" in done.stderr and "20" in anegrad.fails(*flags, "x" * 21)


def test_an_interrupt_ends_a_long_prompt(build, tmp_path, random_model):
    random_model(tmp_path)
    command = [build / "anegrad", "generate", "--model", tmp_path, "--prompt", "x" * 12000, "--threads", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        wait_until_caught(process, signal.SIGINT)
        process.send_signal(signal.SIGINT)
        assert process.communicate() == (b"", b"")  # not even the first token came
    assert process.returncode == 130


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory, random_model):
    folder = tmp_path_factory.mktemp("chat")
    tokenizer = save_chat_tokenizer(folder)
    random_model(folder, vocab_size=len(tokenizer))
    return folder, tokenizer


def test_template_arguments_reach_the_template(anegrad, chat_model):
    folder, tokenizer = chat_model
    flags = [
        "--model",
        folder,
        "--prompt",
        "Hi",
        "--max-tokens",
        1,
        "--template-arg",
        "enable_thinking=false",
    ]
    result = anegrad.json("chat", *flags)
    expected = tokenizer.apply_chat_template(
        result["messages"][:1], add_generation_prompt=True, enable_thinking=False, return_dict=False
    )
    assert result["prompt_ids"] == expected and "</think>" in tokenizer.decode(expected)
    assert "KEY=VALUE" in anegrad.fails("chat", *flags, "novalue", status=2)


def test_a_line_that_is_not_text_is_left_out_and_the_chat_goes_on(anegrad, chat_model):
    lines = b"\xef\xbb\xbfone\r\ncaf\xe9\nnul\0led\ntwo\n"
    done = anegrad("chat", "--model", chat_model[0], "--max-tokens", 2, "--json", input=lines, encoding=None)
    assert [turn["content"] for turn in json.loads(done.stdout)["messages"][::2]] == ["one", "two"]
    assert b"line 2 " in done.stderr and b"line 3 " in done.stderr


@pytest.fixture(scope="module")
def published(smollm2):
    model = AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    return model, PreTrainedTokenizerFast.from_pretrained(smollm2)


def test_64_greedy_tokens_of_a_published_model(anegrad, smollm2, published):
    (model, tokenizer), prompt = published, "Once upon a time, in 1492,"
    flags = ["--model", smollm2, "--prompt", prompt, "--max-tokens", 64, "--temperature", 0]
    result = anegrad.json("generate", *flags, *EXACT)
    assert len(result["ids"]) == 64
    assert result["ids"] == greedy(model, tokenizer.encode(prompt), 64)


def test_a_published_model_chats_up_to_its_stop_token(anegrad, smollm2, published):
    model, tokenizer = published
    questions = "What is the capital of France?\nAnd of Italy?\n"
    result = anegrad.json("chat", "--model", smollm2, "--temperature", 0, *EXACT, input=questions)
    prompt = tokenizer.apply_chat_template(
        result["messages"][:-1], add_generation_prompt=True, return_dict=False
    )
    assert result["ids"] == greedy(model, prompt, 200)
    assert result["ids"][-1] == tokenizer.eos_token_id
    assert result["text"] == tokenizer.decode(result["ids"][:-1])
