"""Each example learns, at a size that takes moments."""

import numpy as np
import pytest

from examples import cnn, gpt, lstm, neural_ode, per_sample_clipping, pinn
from tests.io import idx_files


def test_cnn_tells_rows_from_columns(tmp_path):
    random = np.random.default_rng(0)
    for split, count in (("train", 400), ("t10k", 50)):
        labels = random.integers(2, size=count, dtype=np.uint8)
        images = random.integers(128, size=(count, 8, 8), dtype=np.uint8)
        for image, label in zip(images, labels, strict=True):
            (image.T if label else image)[random.integers(8)] = 255
        idx_files.write(tmp_path / f"{split}-images-idx3-ubyte.gz", images)
        idx_files.write(tmp_path / f"{split}-labels-idx1-ubyte.gz", labels)
    assert cnn.main(tmp_path, epochs=4, width=4, batch=10, int8=True) > 0.9


def test_cnn_says_where_the_data_comes_from(tmp_path):
    with pytest.raises(SystemExit, match="dataset-fashion-mnist"):
        cnn.main(tmp_path)


def test_gpt_learns_what_one_character_cannot_tell(tmp_path, capsys):
    text = tmp_path / "text.txt"
    text.write_text("aäbbäa " * 50, "utf-8")
    losses = gpt.main(text, steps=250, width=16, layers=1, heads=2, context=8, batch=8, sample=20)
    # Knowing only the last character costs 6/7 × ln 2 = 0.59.
    assert np.mean(losses[-20:]) < 0.3
    assert "aäbbäa aäbbäa" in capsys.readouterr().out


def test_lstm_remembers():
    assert np.mean(lstm.main(steps=300, width=8, length=4, batch=32)[-20:]) < 0.03


def test_pinn_finds_the_solution():
    assert pinn.main(steps=300, width=8, points=32, frequency=4.0) < 0.05


@pytest.mark.slow
def test_neural_ode_learns_the_spiral():
    assert neural_ode.main(steps=300, width=8, solver_steps=8, batch=16) < 0.005


@pytest.mark.slow
def test_per_sample_clipping_learns_through_the_noise():
    assert per_sample_clipping.main(steps=200, width=16, batch=64) > 0.9
