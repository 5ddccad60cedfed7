"""Tensor and expert parallelism in two real processes, over gloo on the loopback address."""

import json

import pytest
import two_ranks

from support.ranks import run_two_ranks

pytestmark = [pytest.mark.fastdeploy, pytest.mark.host, pytest.mark.cpu]


@pytest.fixture(scope="module")
def results(pytestconfig, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("ranks")
    for case in two_ranks.CASES:
        two_ranks.folder_of(scratch, *case)
        two_ranks.folder_of(scratch, *case[:-1], "float")
    run_two_ranks(two_ranks.__file__, pytestconfig.option.fastdeploy, scratch)
    return [json.loads((scratch / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("case", ["-".join(case) for case in two_ranks.CASES])
def test_both_ranks_agree_with_numpy(results, case):
    for result in results:
        assert result.get(case) == "passed", result.get(case, "an earlier case failed")
