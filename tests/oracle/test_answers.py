"""`generate --data` and `eval --exact-match`, against transformers answering one prompt at a time."""

import json
import shutil

import pytest
import torch
from surroundings import save_chat_tokenizer
from training import prose

SYSTEM = prose(6, 99)


class Answers:
    """A chat model that ends its replies after a few tokens, and 37 conversations for it."""

    def __init__(self, anegrad, folder, random_model, family, **config):
        self.anegrad, self.folder, self.base = anegrad, folder, folder / "base"
        self.tokenizer = save_chat_tokenizer(self.base)
        self.model = random_model(self.base, family, vocab_size=len(self.tokenizer), **config)
        self.end = self.tokenizer.convert_tokens_to_ids("<|im_end|>")
        with torch.no_grad():
            self.model.lm_head.weight[self.end] *= 3
        self.model.save_pretrained(self.base)
        self.chats = [
            [{"role": "system", "content": SYSTEM}] * (i % 4 > 0)
            + [{"role": "user", "content": prose(1 + i % 3, i % 31)}]
            for i in range(37)
        ]

    def greedy(self, chat, most):
        """The reply's text, and whether the model ended it."""
        prompt = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        ends = [self.end, self.tokenizer.eos_token_id]
        ids = self.model.generate(
            torch.tensor([prompt]), max_new_tokens=most, do_sample=False, eos_token_id=ends, pad_token_id=0
        )[0, len(prompt) :].tolist()
        has_ended = ids[-1] in ends
        return self.tokenizer.decode(ids[:-1] if has_ended else ids), has_ended

    def write(self, name, rows):
        (self.folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return self.folder / name

    def generate(self, data, *flags):
        out = self.folder / "out.jsonl"
        out.unlink(missing_ok=True)
        common = ("--model", self.base, "--precision", "fp32", "--threads", 1, "--max-tokens", 12)
        result = self.anegrad.json("generate", *common, "--data", data, "--out", out, *flags)
        return result, [json.loads(line) for line in out.read_bytes().splitlines()]


@pytest.fixture
def answers(anegrad, tmp_path, random_model):
    return Answers(anegrad, tmp_path, random_model, "llama")


@pytest.mark.parametrize(("family", "config"), [("llama", {}), ("mistral", {"sliding_window": 21})])
def test_many_at_once_give_the_answers_of_one_at_a_time(anegrad, tmp_path, random_model, family, config):
    answers = Answers(anegrad, tmp_path, random_model, family, **config)
    rows = [{"id": 2**63 + i, "messages": chat} for i, chat in enumerate(answers.chats)]
    data = answers.write("rows.jsonl", rows)
    replies = [answers.greedy(chat, 12) for chat in answers.chats]
    expected = [row | {"generated": text} for row, (text, _) in zip(rows, replies, strict=True)]
    for batch in (1, 5, 16):
        result, written = answers.generate(data, "--temperature", 0, "--batch", batch)
        assert written == expected and (result["examples"], result["batch"]) == (37, batch)
        assert 0 < result["cut"] == sum(not has_ended for _, has_ended in replies) < 37
        assert config or result["reused_tokens"] > result["prompt_tokens"] / 3


def test_a_sampled_answer_does_not_depend_on_the_batch(answers):
    data = answers.write("rows.jsonl", [{"messages": answers.chats[0]}] * 9)
    _, written = answers.generate(data, "--seed", 5)
    assert written == answers.generate(data, "--seed", 5, "--batch", 2)[1]
    assert len({row["generated"] for row in written}) > 5


def test_prompts_are_read_as_training_rows_are(answers):
    questions = ['Why "this"?', "And, then?"]
    expected = [answers.greedy([{"role": "user", "content": text}], 12)[0] for text in questions]
    (answers.folder / "lines.txt").write_bytes(b'Why "this"?\r\n\r\nAnd, then?')
    (answers.folder / "table.csv").write_text('question,n\n"Why ""this""?",1\n"And, then?",2\n')
    answers.write("answered.jsonl", [{"prompt": q, "completion": "old", "generated": 1} for q in questions])
    for name, *flags in (["lines.txt"], ["answered.jsonl"], ["table.csv", "--columns", "prompt=question"]):
        _, rows = answers.generate(
            answers.folder / name, "--temperature", 0, "--prompt-format", "chat", *flags
        )
        assert [row["generated"] for row in rows] == expected


def test_a_bad_row_or_output_is_refused_and_nothing_is_lost(answers):
    data = answers.write("rows.jsonl", [{"prompt": "a"}, {"question": "b"}])
    before, out = data.read_text(), answers.folder / "out.jsonl"
    words = ("generate", "--model", answers.base, "--data", data)
    message = answers.anegrad.fails(*words, "--out", out)
    assert "rows.jsonl:2" in message and "question" in message and not out.exists()
    assert "rows.jsonl" in answers.anegrad.fails(*words, "--out", data) and data.read_text() == before
    assert "--out" in answers.anegrad.fails(*words, status=2)


def test_exact_match_counts_whole_replies(answers):
    texts = answers.tokenizer.batch_decode([[i] for i in range(len(answers.tokenizer))])
    is_word = torch.tensor([text.strip().isalpha() or text == "<|im_end|>" for text in texts])
    with torch.no_grad():  # so that a reply can be written as a row
        answers.model.lm_head.weight[~is_word] = 0
    answers.model.save_pretrained(answers.base)
    replies = [(chat, *answers.greedy(chat, 12)) for chat in answers.chats]
    right = [(chat, text) for chat, text, has_ended in replies if has_ended and text]
    assert len(right) >= 3
    wrong = [(right[0][0], right[0][1] + " and more"), (right[1][0], "\x1b[2J" + prose(40, 1))]
    rows = [{"messages": [*chat, {"role": "assistant", "content": text}]} for chat, text in right + wrong]
    words = ("eval", "--model", answers.base, "--precision", "fp32", "--exact-match", "--data")
    result = answers.anegrad.json(*words, answers.write("rows.jsonl", rows))
    assert (result["examples"], result["exact_match"]) == (len(rows), pytest.approx(len(right) / len(rows)))
    assert [(miss["index"], miss["expected"], miss["answer"]) for miss in result["misses"]] == [
        (len(right) + i, wrong[i][1], right[i][1]) for i in range(2)
    ]
    shown = answers.anegrad(*words, answers.folder / "rows.jsonl").stdout
    assert f"{len(right)} of {len(rows)} replies" in shown and "\x1b" not in shown
    assert "--seq" in answers.anegrad.fails(*words, answers.folder / "rows.jsonl", "--seq", 32)
    (answers.folder / "prose.txt").write_text(prose(50, 1))
    assert "replies" in answers.anegrad.fails(*words, answers.folder / "prose.txt")


def test_an_adapter_alone_finds_its_base(answers):
    anegrad, folder = answers.anegrad, answers.folder
    answers.write("rows.jsonl", [{"prompt": f"Fact {i}?", "completion": prose(1, i)} for i in range(12)])
    training = ("finetune", "--data", "rows.jsonl", "--steps", 2, "--threads", 1)
    anegrad(*training, "--model", "base", "--out", "runs/a", cwd=folder)
    scoring = ("eval", "--adapter", folder / "runs/a", "--data", folder / "rows.jsonl")
    assert anegrad.json(*scoring) == anegrad.json(*scoring, "--model", answers.base)
    anegrad(*training, "--adapter", "runs/a", "--out", "runs/b", cwd=folder)
    anegrad("export", "--adapter", folder / "runs/b", "--out", folder / "merged")
    shutil.rmtree(answers.base)
    message = anegrad.fails(*scoring)
    assert "base" in message and "--model" in message
