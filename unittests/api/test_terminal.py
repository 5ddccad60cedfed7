"""A name from a file reaches the terminal as text, whatever a command has to say about it."""

import json
import warnings

import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

from paddle_qgemm.cli.main import app

pytestmark = pytest.mark.host

NAME, SHOWN = "层\x1b]0;TITLE\x07\x9b2J\u202e[red]", r"层\x1b]0;TITLE\x07\x9b2J\u202e[red]"


def output_of(*arguments, status=0):
    # With colours, Typer strips no escape by itself, as on a terminal.
    result = CliRunner().invoke(app, list(map(str, arguments)), color=True, catch_exceptions=False)
    assert result.exit_code == status, result.output
    assert result.output.replace("\n", "").isprintable()
    return result.output


def source_of(folder, weight):
    folder.mkdir()
    save_file(
        {f"{NAME}.up_proj.weight": np.full((16, 32), weight, np.float32)}, folder / "w.safetensors"
    )
    return folder


def test_in_an_error(tmp_path):
    source = source_of(tmp_path / "source", np.nan)
    options = "--format", "fp8", "--layout", "nk", "--jobs", 1
    assert f"{SHOWN}.up_proj" in output_of("convert", source, tmp_path / "dest", *options, status=1)
    assert SHOWN in output_of("inspect", tmp_path / NAME, status=1)


def test_in_plans_reports_and_notes(tmp_path):
    source, dest = source_of(tmp_path / "source", 1), tmp_path / "dest"
    (source / f"{NAME}.xyz").touch()  # a note names what is not copied
    convert = "convert", source, dest, "--format", "fp8", "--layout", "nk", "--jobs", 1
    assert "[red].xyz" in output_of(*convert, "--dry-run")
    for command in (*convert, "--dry-run"), convert, ("inspect", dest, "--all"):
        assert f"{SHOWN}.up_proj" in output_of(*command)
    [weight] = json.loads(output_of("inspect", dest, "--json"))["weights"]
    assert weight["name"] == f"{NAME}.up_proj.weight"


@pytest.mark.filterwarnings("always")
def test_in_a_python_warning(tmp_path, monkeypatch):
    def describe(*_):
        warnings.warn(NAME, stacklevel=1)
        raise ValueError("the end")

    monkeypatch.setattr("paddle_qgemm.cli.inspect.describe_checkpoint", describe)
    assert output_of("inspect", tmp_path, status=1) == f"warning: {SHOWN}\nerror: the end\n"
