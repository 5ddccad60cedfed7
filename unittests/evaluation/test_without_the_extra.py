import subprocess
import sys

import pytest

pytestmark = pytest.mark.host


@pytest.mark.parametrize(
    "absent, arguments",
    [("torch", "record model text samples"), ("transformers", "evaluate model fp8 --text text")],
)
def test_a_missing_extra_is_named_with_its_remedy(tmp_path, absent, arguments):
    script = f"import sys; sys.modules[{absent!r}] = None; import paddle_qgemm.cli.__main__ as m"
    command = [sys.executable, "-c", f"{script}; m.main()", *arguments.split()]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (run.returncode, run.stdout, list(tmp_path.iterdir())) == (1, "", [])
    assert run.stderr.startswith("error: record and evaluate need the extra paddle-qgemm[trans")
    assert "pip install" in run.stderr
