"""examples/quality_table.py from end to end, on a tiny Granite."""

import json
import runpy
from pathlib import Path

import pytest

pytest.importorskip("paddle_qgemm.evaluation")

from tiny_families import WINDOW, load, perplexity, windows_of, write_text

from paddle_qgemm import formats
from support.command import succeed

pytestmark = pytest.mark.host

EXAMPLE = Path(__file__).parents[2] / "examples/quality_table.py"


@pytest.mark.slow
def test_every_format_has_its_rows(saved, text, tmp_path, capsys):
    source, other = saved("granitemoe"), write_text(tmp_path / "other.txt", 4096, seed=1)
    main = runpy.run_path(str(EXAMPLE))["main"]
    main.__globals__["run"] = lambda *words: succeed(*words).stdout  # a process takes seconds
    main(str(source), tmp_path / "work", text, other, None, 512, 4096, WINDOW)

    names = [line.split()[1] for line in capsys.readouterr().out.splitlines()[3:]]
    rows = dict(zip(names, json.loads((tmp_path / "work/table.json").read_text())[1:], strict=True))
    assert set(names) >= {"wint4", "w4a8-calibrated", "sparse_fp8-calibrated", *formats.NAMES}
    for name in (name for name in names if name.endswith("-calibrated")):
        assert rows[name]["kl"] < rows[name.removesuffix("-calibrated")]["kl"], name

    model, windows = load(source), windows_of(text, 512)
    for weight in (each for each in model.parameters() if each.ndim == 3):
        scales = weight.abs().amax(-1, keepdim=True) / 7
        weight.copy_((weight / scales).round() * scales)
    expected = perplexity(model(windows).logits, windows)
    assert rows["wint4"]["perplexity"] == pytest.approx(expected, rel=1e-5)
