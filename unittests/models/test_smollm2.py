"""SmolLM2 in PaddleFormers. These need the `examples` extra."""

import runpy
from pathlib import Path

import numpy as np
import paddle
import pytest
import typer

import paddle_qgemm as pq
from paddle_qgemm.convert.plan import Options
from paddle_qgemm.convert.run import convert
from paddle_qgemm.storage.selection import Selection
from support import models

pytestmark = pytest.mark.host


@pytest.fixture(scope="module")
def example():
    pytest.importorskip("paddleformers")
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "smollm2.py"))


def test_the_example_answers_and_fp8_predicts_as_well(example, tmp_path, capsys):
    text = tmp_path / "text.txt"
    text.write_text("The sun rises in the east and sets in the west. " * 5, encoding="utf-8-sig")
    example["main"](text, variant=[example["Variant"](name) for name in ("unquantized", "fp8")])
    dense, fp8 = (line.split(maxsplit=2) for line in capsys.readouterr().out.splitlines()[-2:])
    assert "Paris" in fp8[2]
    assert 1 < float(dense[1]) < 4
    assert float(fp8[1]) == pytest.approx(float(dense[1]), rel=0.1)


def test_the_example_refuses_to_calibrate_on_the_measured_text(example):
    with pytest.raises(typer.BadParameter, match="another text"):
        example["main"](Path(__file__), calibration=Path(__file__))


def test_a_converted_checkpoint_equals_the_quantized_model(example, tmp_path):
    folder = models.whole_folder(models.SMOLLM2)
    model, fresh = example["load_model"](folder), example["load_model"](folder)
    for parameter in fresh.parameters():
        parameter.set_value(paddle.zeros_like(parameter))
    convert(folder, tmp_path / "fp8", Options(Selection("fp8")))
    pq.load_model(fresh, tmp_path / "fp8")
    assert len(pq.quantize_model(model, "fp8")) == 30 * 7
    ids = paddle.to_tensor([[1, 504, 2388, 314]])
    got, wanted = (each(ids, return_dict=True).logits.numpy() for each in (fresh, model))
    np.testing.assert_array_equal(got, wanted)
