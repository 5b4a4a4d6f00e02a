"""Packed examples and the open step, against PyTorch run on each example alone, in double precision."""

import copy
import shutil
import subprocess

import numpy as np
import pytest
import torch
from test_distributed import MPIRUN
from test_gradients import error, plain
from training import prose

SEQ = 90


def draw_examples(vocab_size, seq):
    """(tokens, targets) with all that sharing must get right. A target of -1 is not trained."""
    generator = torch.Generator().manual_seed(2)

    def ids(count):
        return torch.randint(vocab_size, (count,), generator=generator).tolist()

    def example(tokens, n_prompt):
        return tokens[:-1], [-1] * (n_prompt - 1) + tokens[n_prompt:]

    system = ids(seq // 3)
    chat = system + ids(seq // 2)
    return [
        example(chat, seq // 2),
        example(ids(2), 1),  # one trained token, and no other
        example(system + ids(9), len(system) + 8),  # one trained token after a shared prompt
        example(chat[:-7], seq // 2),  # a prefix of another
        example(ids(seq + 1), 1),  # full
        example(chat, seq // 2),  # equal to another
        example(chat[:-12] + ids(5), 1),  # trained where the others are not, and then parting from them
        (ids(5), [-1] * 5),  # nothing to train on
        example(system[:4] + ids(20), 3),
    ]


class Reference:
    def __init__(self, folder, model, seq=SEQ):
        self.folder, self.seq = folder, seq
        examples = draw_examples(model.config.vocab_size, seq)
        self.windows = torch.zeros(2, len(examples), seq, dtype=torch.int32)
        self.windows[1] = -1
        self.weights = torch.randn(len(examples), seq, generator=torch.Generator().manual_seed(3)) * 5
        self.model = model = copy.deepcopy(model).double()
        self.outputs, losses, weights = [], [], []
        for row, (tokens, targets) in enumerate(examples):
            self.windows[:, row, : len(tokens)] = torch.tensor([tokens, targets])
            if max(targets) < 0:
                continue
            output = model(torch.tensor([tokens]), output_hidden_states=True)
            self.outputs.append(output)
            losses.append(
                torch.nn.functional.cross_entropy(
                    output.logits[0], torch.tensor(targets), ignore_index=-1, reduction="none"
                )
            )
            weights.append(self.weights[row, : len(tokens)])
        self.losses = torch.cat(losses)
        self.loss = {False: self.losses.sum(), True: (self.losses * torch.cat(weights)).sum()}
        self.n_targets = (self.windows[1] >= 0).sum().item()

    def gradients(self, is_weighted):
        trained = {plain(name): p for name, p in self.model.named_parameters() if p.requires_grad}
        found = torch.autograd.grad(
            self.loss[is_weighted] / self.n_targets, list(trained.values()), retain_graph=True
        )
        return dict(zip(trained, found, strict=True))


def read(folder, name):
    return torch.from_numpy(np.fromfile(folder / name, np.float32)).double()


def expect_gradients(folder, expected, bound):
    assert {path.stem for path in folder.glob("*.gradient")} == set(expected)
    errors = {
        name: error(read(folder, f"{name}.gradient"), wanted.flatten()) for name, wanted in expected.items()
    }
    print(f"gradients within {max(errors.values()):.1e}")
    assert {name: value for name, value in errors.items() if not value < bound} == {}


@pytest.fixture
def compare(build, tmp_path):
    def run(reference, settings, bound, program="dump_training", launcher=()):
        path, is_open = build / "tests/oracle" / program, "open=" in settings
        if not path.exists():
            pytest.skip(f"this build has no {program}")
        reference.windows.numpy().tofile(tmp_path / "windows")
        reference.weights.numpy().tofile(tmp_path / "weights")
        shape = [1, reference.windows.shape[1], reference.seq]
        words = [*launcher, path, reference.folder, tmp_path, *shape, *settings.split()]
        done = subprocess.run([str(word) for word in words], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        mean = reference.loss[False].item() / reference.n_targets
        expected = reference.loss[is_open].item() / reference.n_targets
        assert float(done.stdout.split()[0]) == pytest.approx(expected, abs=bound * mean)
        expect_gradients(tmp_path, reference.gradients(is_open), bound)

    return run


@pytest.fixture(scope="module")
def reference(random_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    return Reference(folder, random_model(folder, "qwen3", tie_word_embeddings=True))


@pytest.fixture(scope="module")
def llama(random_model, tmp_path_factory):
    """For 16 bits. Q/K norms with gains up to 2 make rounding alone reach those bounds, packed or not."""
    folder = tmp_path_factory.mktemp("llama")
    return Reference(folder, random_model(folder, mlp_bias=True))


# A batch of 9 is one pass, and a batch of 1 is several.
@pytest.mark.parametrize(
    "settings",
    ["batch=9", "batch=1 dw=cblas recompute=1 isa=portable", "batch=2 expand=1 threads=3", "batch=2 open=3"],
)
def test_packed_gradients_are_those_of_each_example_alone(compare, reference, settings):
    compare(reference, settings, 1e-4)


@pytest.mark.parametrize(
    ("settings", "bound"),
    [
        ("batch=9 precision=bf16", 5e-2),
        ("batch=9 precision=fp16", 1e-2),
        ("batch=2 precision=fp16 dw=device norm=fused weights=baked recompute=1", 1e-2),
        ("batch=2 precision=fp16 open=3", 1e-2),
    ],
)
def test_short_floats_are_close(compare, llama, settings, bound):
    compare(llama, settings, bound)


def test_on_the_stand_in(compare, llama):
    compare(llama, "batch=2 device=ane precision=fp16", 1e-2, "dump_training_standin")


@pytest.mark.parametrize(("settings", "bound"), [("batch=2", 1e-4), ("batch=2 open=2 precision=fp16", 1e-2)])
def test_on_several_ranks(compare, llama, settings, bound):
    if not shutil.which("ompi_info"):
        pytest.skip("there is no Open MPI")
    compare(llama, f"{settings} threads=1", bound, "dump_training_mpi", [*MPIRUN, "-np", 3])


@pytest.mark.parametrize(("settings", "bound"), [("precision=fp32", 1e-4), ("precision=fp16", 1e-2)])
def test_passes_of_several_blocks_of_queries(compare, random_model, tmp_path_factory, settings, bound):
    folder = tmp_path_factory.mktemp("long")
    model = random_model(folder, num_hidden_layers=1, hidden_size=24, head_dim=6)
    compare(Reference(folder, model, seq=400), f"batch=3 {settings}", bound)


def test_log_probabilities_logits_and_hidden_states(compare, reference, tmp_path):
    compare(reference, "open=1", 1e-4)
    assert error(read(tmp_path, "forward.log_probs"), -reference.losses.detach()) < 1e-5
    logits = torch.cat([output.logits[0] for output in reference.outputs]).detach()
    assert error(read(tmp_path, "forward.logits"), logits.flatten()) < 1e-5
    hidden = torch.cat([output.hidden_states[1][0] for output in reference.outputs]).detach()
    assert error(read(tmp_path, "forward.hidden"), hidden.flatten()) < 1e-5


def test_the_example_with_its_own_loss_and_schedule(build, root, random_model, tmp_path):
    assert len((root / "examples/custom_loss.c").read_text().splitlines()) < 100
    model = random_model(tmp_path / "model").double()
    lines = prose(7).splitlines(keepends=True)
    (tmp_path / "text").write_text("".join(lines))
    words = [build / "tests/oracle/dump_custom_loss", "model", "text", "out"]
    printed = subprocess.run(
        words, cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout.splitlines()

    matrices, vectors = ([p for p in model.parameters() if (p.dim() > 1) == side] for side in (True, False))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    assert len(printed) == 20
    for step, line in enumerate(printed):
        examples = [torch.tensor(list(lines[(4 * step + i) % 7].encode())) for i in range(4)]
        log_p = torch.cat(
            [model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None]) for ids in examples]
        )
        loss = (-((1 - log_p.exp()) ** 2) * log_p).mean()
        assert float(line.split()[-1]) == pytest.approx(loss.item(), rel=1e-5)
        loss.backward()
        if step == 0:
            expect_gradients(tmp_path, {name: p.grad for name, p in model.named_parameters()}, 1e-4)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = 1e-4 * (20 - step) / 20
        optimizer.step()
        optimizer.zero_grad()
