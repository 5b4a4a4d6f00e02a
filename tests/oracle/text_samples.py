"""Awkward text, and a small tokenizer of each style, made by the tokenizers package."""

import json
import random
from functools import cache
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splitters

MARK = "\u2581"
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
LLAMA3_PATTERN = QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")

STYLES = ("gpt2", "prefix-space", "smollm", "qwen", "llama3", "llama2", "mistral", "metaspace", "unsplit")
SPECIAL_TOKENS = {
    "qwen": ["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
    "llama3": ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
}

FRAGMENTS = [
    *[
        " ",
        " ",
        "  ",
        "\n",
        "\n\n",
        "\r\n",
        "\t",
        "\x0b",
        "\x1c",
        "\x85",
        "\xa0",
        "\u180e",
        "\u2028",
        "\u3000",
    ],
    *[
        "the",
        " the",
        "'s",
        "'LL",
        "'\u017f",
        "we'LL pay 1234567\r\n",
        "12",
        "\xbd",
        "...",
        "\0",
        MARK,
        "\u3002",
    ],
    *[
        "\xf1",
        "n\u0303",
        "\u0323\u0307",
        "\u1112\u1161\u11ab",
        "\ud558\u11a7",
        "\u212b",
        "\u0958",
        "\U0001f9ed",
    ],
    *["<plan>", "<plan>x", "<pla", "<left>", "caf\xe9", "cafe\u0301", "<|im_end|>", "</s>", "<0x41>"],
]
BLOCKS = [(0x20, 0x7E), (0x1, 0x24F), (0x300, 0x36F), (0x370, 0x1FFF), (0x1100, 0x11FF), (0x2000, 0xD7FF)]
BLOCKS += [(0xE000, 0xFFFF), (0x10000, 0x1FFFF), (0x20000, 0x10FFFF)]


def random_text(seed: int, n_pieces: int) -> str:
    """Short runs from all over Unicode, among fragments that tokenizers treat specially."""
    rng = random.Random(seed)

    def piece() -> str:
        if rng.random() < 0.6:
            return rng.choice(FRAGMENTS)
        block = rng.choice(BLOCKS)
        return "".join(chr(rng.randint(*block)) for _ in range(rng.randint(1, 4)))

    return "".join(piece() for _ in range(n_pieces))


@cache
def prose() -> str:
    """About 40 KB of made-up words, a few common and many rare."""
    rng = random.Random(0)
    syllables = [
        onset + vowel for onset in ("", "b", "k", "l", "m", "n", "r", "st", "th") for vowel in "aeiou"
    ]
    words = ["".join(rng.choices(syllables, k=rng.randint(1, 4))) for _ in range(1500)]
    chosen = rng.choices(words, [1 / rank for rank in range(1, 1501)], k=6000)
    return "".join(word + rng.choice([" "] * 12 + [", ", ".\n", "'s ", " 42 "]) for word in chosen)


def train(tokenizer: Tokenizer, alphabet: list[str], special_tokens: list[str]) -> None:
    trainer = trainers.BpeTrainer(
        vocab_size=1500,
        initial_alphabet=alphabet,
        limit_alphabet=300,
        special_tokens=special_tokens,
        show_progress=False,
    )
    tokenizer.train_from_iterator((prose() + random_text(1, 8000) + "z" * 4000).splitlines(True), trainer)


def byte_level(style: str) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ignore_merges=style == "llama3"))
    pattern = {"qwen": QWEN_PATTERN, "llama3": LLAMA3_PATTERN}.get(style)
    steps = [splitters.Split(Regex(pattern), "isolated")] if pattern else []
    steps += [splitters.Digits(individual_digits=True)] if style == "smollm" else []
    steps += [splitters.ByteLevel(add_prefix_space=style == "prefix-space", use_regex=not pattern)]
    tokenizer.pre_tokenizer = splitters.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    if style == "qwen":
        tokenizer.normalizer = normalizers.NFC()
    train(tokenizer, splitters.ByteLevel.alphabet(), SPECIAL_TOKENS.get(style, ["<|endoftext|>"]))
    if style == "llama3":
        # Without its last merges, some words are tokens only because "ignore_merges" is set.
        saved = json.loads(tokenizer.to_str())
        del saved["model"]["merges"][-200:]
        tokenizer = Tokenizer.from_str(json.dumps(saved))
        add_bos(tokenizer, "<|begin_of_text|>")
    return tokenizer


def sentence_piece(style: str) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=style != "metaspace"))
    tokenizer.pre_tokenizer = splitters.Metaspace(split=style != "unsplit")
    train(tokenizer, [], ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))])
    saved = json.loads(tokenizer.to_str())
    del saved["added_tokens"][3:]
    if style == "llama2":
        saved["pre_tokenizer"] = None
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    if style == "llama2":
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend(MARK), normalizers.Replace(" ", MARK)]
        )
    if style == "mistral":
        tokenizer.pre_tokenizer = splitters.Metaspace(prepend_scheme="first", split=False)
    undo = [decoders.Replace(MARK, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(undo)
    add_bos(tokenizer, "<s>")
    return tokenizer


def add_bos(tokenizer: Tokenizer, bos: str) -> None:
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
    )


@cache
def make_tokenizer(style: str) -> Tokenizer:
    tokenizer = byte_level(style) if style in STYLES[:5] else sentence_piece(style)
    tokenizer.add_tokens(
        [AddedToken(text, normalized=False) for text in ("<plan>", "<plan>x", "<think>", "</think>")]
    )
    tokenizer.add_tokens(
        [AddedToken("<left>", lstrip=True, normalized=False), AddedToken("caf\xe9", normalized=True)]
    )
    return tokenizer


def save_tokenizer(style: str, folder: Path) -> Tokenizer:
    folder.mkdir(parents=True, exist_ok=True)
    make_tokenizer(style).save(str(folder / "tokenizer.json"))
    return make_tokenizer(style)
