"""Training in the ANE's arithmetic."""


def test_fp16_training_ends_where_fp32_does(anegrad, root, reference_path, tmp_path):
    def validation_loss(precision):
        return anegrad.json(
            *("train", "--config", root / "examples/configs/tiny.json", "--out", tmp_path / precision),
            *(
                "--data",
                reference_path("data/tinyshakespeare.txt"),
                "--seq",
                64,
                "--batch",
                12,
                "--steps",
                300,
            ),
            *("--device", "cpu", "--precision", precision),
        )["val_loss"]

    exact = validation_loss("fp32")
    assert exact < 2.5
    assert abs(validation_loss("fp16") - exact) < 0.03
