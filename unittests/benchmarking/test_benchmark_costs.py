"""The fit of the cost model, on times that the model itself made under other constants."""

import itertools
import re

import numpy as np
import pytest

from benchmarks import fit_costs
from benchmarks.harness.costs import fit, problems
from build_support.c_interface import Refusal
from build_support.libraries import ROOT
from paddle_qgemm import formats
from support.c_interface import library, needs_every_tile, needs_kernels

pytestmark = [pytest.mark.host, needs_kernels]

SMS = 132


def listed(weights):
    """As benchmarks.time_plans writes them, with a time of 1."""
    found = []
    for shape in itertools.islice(problems.shapes(0, formats.NAMES), weights):
        for rows in shape.rows:
            hint = -(-rows // shape.experts) if shape.grouping == "masked" else 0
            sizes = problems.sizes_of(shape, shape.experts * 2 * hint or rows, hint)
            plans = library().list_plans(problems.arguments(sizes), SMS, problems.is_layer(sizes))
            timed = [problems.plan_members(plan) | {"us": 1} for plan in plans]
            found.append({"sizes": sizes, "plans": timed})
    return found


def with_times(found, nanoseconds):
    for plan, time in zip((p for each in found for p in each["plans"]), nanoseconds, strict=True):
        plan["us"] = time / 1000
    return found


def test_the_fitted_constants_rank_plans_as_the_library_does():
    found = listed(12)
    timings = fit.Timings(library(), found, SMS)
    for problem in with_times(found, timings.estimates(timings.constants.fitted)):
        times = [plan["us"] for plan in problem["plans"]]
        assert times == sorted(times) and times[0] > 0


def test_the_problems_reach_every_variant_cost_on_both_sides_of_the_split():
    constants = fit.Constants(library())
    assert 1 < len(constants.groups) < len(library().variant_names)
    for part in fit.hold_out(listed(210), fit_costs.HELD_OUT):
        met = {constants.group_of[plan["variant"]] for each in part for plan in each["plans"]}
        assert len(met) == len(constants.groups)


@pytest.mark.slow
def test_the_fit_finds_another_gpus_plans_on_problems_that_it_has_not_seen(rng):
    found = listed(98)
    timings = fit.Timings(library(), found, SMS)
    fitted = timings.constants.fitted
    exact = timings.estimates(fitted * np.exp(rng.uniform(-1.2, 1.2, len(fitted))))
    stored = {"problems": with_times(found, exact * rng.normal(1, 0.003, len(exact)))}

    text = fit_costs.report(library(), stored | {"multiprocessors": SMS})
    before, after = map(float, re.findall(r"([\d.]+) \(", re.search("Held out.*", text)[0]))
    assert before > 1.01 and after < 1.003
    assert text.count(".tile_row") == len(timings.constants.groups)


@needs_every_tile
def test_the_constants_are_printed_as_the_sources_have_them():
    constants = fit.Constants(library())
    source = ROOT / "gpu_kernels/gemm/plan/fitted_costs.cu"
    assert constants.as_cpp(constants.fitted) == source.read_text()


def test_times_of_another_build_or_too_few_are_refused():
    found = listed(2)
    with pytest.raises(Refusal, match="at least two weights"):
        fit_costs.report(library(), {"problems": found})
    found[0]["plans"][0]["variant"] = "fp8 1x1"
    with pytest.raises(Refusal, match="no variant 'fp8 1x1'"):
        fit.Timings(library(), found, SMS)


def test_a_build_with_cuda_12_cannot_be_refitted(tmp_path, monkeypatch, capsys):
    (tmp_path / "build.json").write_text('{"cuda": "12.6"}')
    monkeypatch.setattr("build_support.libraries.IN_TREE", tmp_path)
    monkeypatch.setattr("sys.argv", ["fit_costs", "times.json"])
    with pytest.raises(SystemExit):
        fit_costs.main()
    assert "build with CUDA 13" in capsys.readouterr().err
