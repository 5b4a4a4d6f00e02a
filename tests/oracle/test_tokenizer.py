"""Token ids against the tokenizers package."""

import json
import struct

import pytest
from text_samples import STYLES, prose, random_text, save_tokenizer
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, trainers

PUBLISHED = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")


@pytest.fixture(scope="module", params=STYLES + PUBLISHED)
def folder(request, tmp_path_factory, hub_model):
    if request.param in PUBLISHED:
        return hub_model(request.param, weights=False)
    made = tmp_path_factory.mktemp(request.param)
    save_tokenizer(request.param, made)
    return made


def assert_same(ours, theirs):
    """Says where two long lists part, which pytest would take minutes to do."""
    if ours != theirs:
        at = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), -1)
        pytest.fail(f"{len(ours)} and {len(theirs)} ids part at {at}: {ours[at:][:8]}, {theirs[at:][:8]}")


def reference_ids(folder, text):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids


def check(anegrad, folder, tmp_path, text):
    (tmp_path / "text").write_bytes(text.encode())
    ours = anegrad.json("tokenize", "--model", folder, "--data", tmp_path / "text")["ids"]
    assert_same(ours, reference_ids(folder, text))


def test_ids_on_the_plays(anegrad, folder, tmp_path, reference_path):
    check(anegrad, folder, tmp_path, reference_path("data/tinyshakespeare.txt").read_text())


def test_ids_on_random_unicode(anegrad, folder, tmp_path):
    check(anegrad, folder, tmp_path, random_text(2, 40000))


@pytest.mark.parametrize("text", ["", " a", "<plan>a", "\ufeffa<plan>xb<plan>", "we'LL pay 1234567\r\n"])
@pytest.mark.parametrize("style", STYLES)
def test_ids_at_the_ends_of_a_text(anegrad, tmp_path, style, text):
    save_tokenizer(style, tmp_path)
    check(anegrad, tmp_path, tmp_path, text)


@pytest.mark.parametrize("style", ["qwen", "llama3", "smollm"])
def test_ids_on_runs_of_a_million(anegrad, tmp_path, style):
    save_tokenizer(style, tmp_path)
    check(anegrad, tmp_path, tmp_path, "z" * 10**6 + " " * 10**6 + "a" + "\u0301\u0323" * 10**4)


def test_added_tokens_take_the_space_around_them(anegrad, tmp_path):
    tokenizer = Tokenizer.from_str(save_tokenizer("llama2", tmp_path).to_str())
    tokenizer.add_tokens([AddedToken("<both>", lstrip=True, rstrip=True, normalized=False)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    check(anegrad, tmp_path, tmp_path, "a \n<both> \u3000b<both><both> <both>  <left> c<both> ")


def test_a_data_set_streams_to_the_ids_of_the_whole_text(anegrad, folder, tmp_path):
    text = prose() * 2 + "a" + random_text(3, 30000).replace("\0", "").replace("\r", "")
    (tmp_path / "text").write_bytes(text.encode("utf-16"))
    anegrad("data", "--model", folder, "--data", tmp_path / "text", "--out", tmp_path / "tokens")
    saved = (tmp_path / "tokens").read_bytes()
    version, width, _, count, _ = struct.unpack_from("<IIQQQ", saved, 8)
    assert (version, width) == (1, 2)
    assert_same(list(struct.unpack_from(f"<{count}H", saved, 40)), reference_ids(folder, text))


def test_a_trained_tokenizer_is_read_alike_and_compresses_as_well(anegrad, tmp_path):
    from transformers import AutoTokenizer

    text, out = prose(), tmp_path / "trained"
    (tmp_path / "corpus.txt").write_text(text)
    result = anegrad.json(
        "tokenizer", "train", "--data", tmp_path / "corpus.txt", "--vocab-size", 900, "--out", out
    )
    assert result["vocab_size"] == 900
    check(anegrad, out, tmp_path, text + "<|endoftext|>" + random_text(4, 2000))
    loaded = AutoTokenizer.from_pretrained(out)
    assert (len(loaded), loaded.eos_token_id) == (900, 899)
    assert loaded.decode(loaded.encode(text)) == text

    peer = Tokenizer(models.BPE())
    peer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    peer.train_from_iterator([text], trainers.BpeTrainer(vocab_size=899, initial_alphabet=alphabet))
    # The two break ties between equally common pairs in different orders.
    assert len(reference_ids(out, text)) == pytest.approx(len(peer.encode(text).ids), rel=0.005)


def test_a_new_tokenizer_never_replaces_a_models(anegrad, tmp_path):
    (tmp_path / "model.safetensors").touch()
    assert "holds a model" in anegrad.fails("tokenizer", "train", "--data", __file__, "--out", tmp_path)


def test_merges_as_strings_give_the_same_ids(anegrad, tmp_path):
    saved = json.loads(save_tokenizer("gpt2", tmp_path).to_str())
    saved["model"]["merges"] = [" ".join(pair) for pair in saved["model"]["merges"]]
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    check(anegrad, tmp_path, tmp_path, prose())
