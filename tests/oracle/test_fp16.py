"""Training in the ANE's arithmetic."""

from training import write_invented_language


def test_fp16_training_ends_where_fp32_does(anegrad, root, tmp_path):
    """With this recipe PyTorch reaches 0.518 and 0.528 in fp32, by two seeds. The bound is a fifth above."""
    data = tmp_path / "language.txt"
    entropy = write_invented_language(data)

    def validation_loss(precision):
        return anegrad.json(
            *("train", "--config", root / "examples/configs/tiny.json", "--out", tmp_path / precision),
            *("--data", data, "--seq", 64, "--batch", 12, "--steps", 300),
            *("--device", "cpu", "--precision", precision),
        )["val_loss"]

    exact = validation_loss("fp32")
    assert entropy < exact < 0.63
    assert abs(validation_loss("fp16") - exact) < 0.03
