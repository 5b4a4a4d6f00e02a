"""Real vocabularies with their expected ids, and published split patterns, from llama.cpp's source."""

import json
import random
import re
import struct

import pytest
from llama_cpp_source import llama_cpp_source  # noqa: F401
from text_samples import MARK, random_text
from tokenizers import Regex, Tokenizer, models
from tokenizers import pre_tokenizers as splitters

SEPARATOR = "<|next test|>"
DIVIDER = "\n__ggml_vocab_test__\n"
CONTROL, USER_DEFINED = 3, 4

# For each vocabulary, the name under which llama.cpp lists its split patterns.
BYTE_LEVEL = {"gpt-2": "GPT2", "mpt": "MPT", "llama-bpe": "LLAMA3", "qwen2": "QWEN2", "qwen35": "QWEN35"}
BYTE_LEVEL |= {"deepseek-coder": "DEEPSEEK_CODER", "deepseek-llm": "DEEPSEEK_LLM", "falcon": "FALCON"}
BYTE_LEVEL |= {"command-r": "COMMAND_R", "starcoder": "STARCODER", "refact": "REFACT"}


def read_metadata(path):
    data, at = path.read_bytes(), 24

    def read(kind):
        nonlocal at
        if kind == 8:
            at += 8 + (length := int.from_bytes(data[at : at + 8], "little"))
            return data[at - length : at].decode()
        if kind == 9:
            inner, count = read(4), read(10)
            return [read(inner) for _ in range(count)]
        form = "<" + "BbHhIif?..Qqd"[kind]
        at += (size := struct.calcsize(form))
        return struct.unpack_from(form, data, at - size)[0]

    pairs = [(read(8), read(read(4))) for _ in range(struct.unpack_from("<Q", data, 16)[0])]
    return {key.removeprefix("tokenizer.ggml."): value for key, value in pairs}


@pytest.fixture(scope="module")
def patterns(llama_cpp_source):  # noqa: F811
    """For each name, the patterns that llama.cpp runs, and the originals that its comments quote."""
    source = (llama_cpp_source / "src" / "llama-vocab.cpp").read_text()
    source = source[
        source.index("struct llm_tokenizer_bpe :") : source.index("struct llm_tokenizer_bpe_session")
    ]
    found = {}
    for block in source.split("break;"):
        lines = re.findall(r'^ *(// ?)?("(?:[^"\\\n]|\\.)+")', block, re.MULTILINE)
        used = [json.loads(text) for comment, text in lines if not comment]
        quoted = [json.loads(text) for comment, text in lines if comment and not text.startswith('"...')]
        found |= dict.fromkeys(re.findall(r"case LLAMA_VOCAB_PRE_TYPE_(\w+)", block), (used, quoted))
    return found


def split_step(pattern, behavior="Isolated", kind="Regex"):
    return {"type": "Split", "pattern": {kind: pattern}, "behavior": behavior, "invert": False}


def merges_by_score(tokens, scores):
    """SentencePiece joins the pair whose result scores best, so every way to cut a token is a merge."""
    ids = {token: i for i, token in enumerate(tokens)}
    cuts = ((token[:k], token[k:]) for token in tokens for k in range(1, len(token)))
    pairs = [pair for pair in cuts if pair[0] in ids and pair[1] in ids]
    return sorted(pairs, key=lambda pair: (-scores[ids["".join(pair)]], ids["".join(pair)]))


def layout(name, metadata, patterns):
    """The tokenizer.json in which such a vocabulary is published."""
    tokens, spaces = metadata["tokens"], {"type": "Replace", "pattern": {"String": " "}, "content": MARK}
    model = {
        "type": "BPE",
        "vocab": {token: i for i, token in enumerate(tokens)},
        "merges": metadata.get("merges"),
    }
    if name in BYTE_LEVEL:
        used, quoted = patterns[BYTE_LEVEL[name]]
        steps = [
            *map(split_step, quoted or used),
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ]
        saved = {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
        model["ignore_merges"] = name == "llama-bpe"
    elif name.startswith("gemma"):
        saved = {"normalizer": spaces, "pre_tokenizer": split_step(" ", "MergedWithPrevious", "String")}
    else:
        saved = {
            "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": MARK}, spaces]}
        }
        model["merges"] = merges_by_score(tokens, metadata["scores"])
    model["byte_fallback"] = name not in BYTE_LEVEL
    kinds = zip(tokens, metadata["token_type"], strict=True)
    added = [(token, kind == CONTROL) for token, kind in kinds if kind in (CONTROL, USER_DEFINED)]
    added = [
        {"content": text, "special": special, "normalized": False}
        for text, special in [*added, (SEPARATOR, True)]
    ]
    return saved | {"model": model, "added_tokens": added}


def save_vocabulary(name, source, patterns, folder):
    metadata = read_metadata(source / "models" / f"ggml-vocab-{name}.gguf")
    (folder / "tokenizer.json").write_text(json.dumps(layout(name, metadata, patterns)))
    return len(metadata["tokens"])


def our_ids(anegrad, folder, text):
    (folder / "text").write_bytes(text.encode())
    return anegrad.json("tokenize", "--model", folder, "--data", folder / "text")["ids"]


@pytest.mark.parametrize("name", [*BYTE_LEVEL, "llama-spm", "phi-3", "gemma-4"])
def test_a_real_vocabulary_gives_the_expected_ids(anegrad, llama_cpp_source, patterns, tmp_path, name):  # noqa: F811
    separator_id = save_vocabulary(name, llama_cpp_source, patterns, tmp_path)
    path = llama_cpp_source / "models" / f"ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(DIVIDER).split(DIVIDER)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) == len(lines) > 40
    expected = [id for line in lines for id in [*map(int, line.split()), separator_id]]
    assert our_ids(anegrad, tmp_path, SEPARATOR.join([*texts, ""])) == expected


def test_llama_2_without_legacy_adds_no_space_after_a_token(anegrad, llama_cpp_source, patterns, tmp_path):  # noqa: F811
    save_vocabulary("llama-spm", llama_cpp_source, patterns, tmp_path)
    for legacy, last_id in ((True, 1404), (False, 1792)):
        config = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        assert our_ids(anegrad, tmp_path, "Hi</s>user") == [6324, 2, last_id]


def check_split(anegrad, folder, step, text):
    """Each of the reference's words is made a token, so that any other split gives other ids."""
    steps = splitters.Sequence([step, splitters.ByteLevel(add_prefix_space=False, use_regex=False)])
    words = [word for word, _ in steps.pre_tokenize_str(text)]
    vocab = {token: i for i, token in enumerate(dict.fromkeys([*splitters.ByteLevel.alphabet(), *words]))}
    tokenizer = Tokenizer(models.BPE(vocab, [], ignore_merges=True))
    tokenizer.pre_tokenizer = steps
    tokenizer.save(str(folder / "tokenizer.json"))
    tokens, ours = list(vocab), our_ids(anegrad, folder, text)
    at = next(
        (i for i, pair in enumerate(zip(ours, words, strict=False)) if tokens[pair[0]] != pair[1]), None
    )
    assert at is None, f"{step}: {[tokens[i] for i in ours[at : at + 5]]} for {words[at : at + 3]}"
    assert len(ours) == len(words)


TEXT = random_text(5, 5000) + " 1234567 12 x_1\xb2 HTTPServer's 'Ll \u4e2d\u6587\u3002\u30ab\u30fc a/\r\n/ \n"
AWKWARD_PATTERNS = [
    r"[\p{Han}]+|[\p{Lu}\p{Lo}&&[^\p{Han}]]*[\p{Ll}\p{M}&&[^\p{Han}]]+",
    r"\p{N}{1,3}+|\p{L}{2}?\s|\h{,2}?e|\p{^L}\P{N}",
    r"\w+|[^\w\s]+",
    r"^.|.$|\A\s|\s\z|\B\W",
    r"[\S&&\D][\W\d-]|[^\x20-\x{24F}[\u3000-\u30ff]]",
    r"(?i)'[a-z]|(?<=\n)\s*|(?>t|th)e{",
    r"\p{Hiragana}+|\p{Katakana}+|\p{Hangul}+|\p{Latin}+|\p{Cyrillic}+|\p{Greek}+|\p{Thai}+",
]


def test_published_and_awkward_patterns_split_as_in_the_reference(anegrad, patterns, tmp_path):
    published = {text for used, quoted in patterns.values() for text in used + quoted if "AFMoE" not in text}
    assert len(published) > 50
    for pattern in sorted(published) + AWKWARD_PATTERNS:
        check_split(anegrad, tmp_path, splitters.Split(Regex(pattern), "isolated"), TEXT)


def test_every_character_has_the_references_category(anegrad, tmp_path):
    names = "Lu Ll Lt Lm Lo Mn Mc Me Nd Nl No Pc Pd Ps Pe Pi Pf Po Sm Sc Sk So Zs Zl Zp Cc Cf Co"
    # This mark changed its category in Unicode 16, from Mn to Mc.
    codes = [code for code in range(0x32400) if not 0xD800 <= code < 0xE000 and code != 0x1171E]
    pattern = "|".join(rf"\p{{{name}}}+" for name in names.split())
    check_split(anegrad, tmp_path, splitters.Split(Regex(pattern), "isolated"), "".join(map(chr, codes)))


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize(
    "behavior", ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
)
def test_each_behavior_of_a_split(anegrad, tmp_path, behavior, invert):
    text = "-" + "".join(random.Random(0).choices("ab-. \xe9", k=300))
    for pattern in ("-", ". ", Regex("a*"), Regex(r"(?=b)|\.")):
        check_split(anegrad, tmp_path, splitters.Split(pattern, behavior, invert), text)
