"""Options, markers and the choice of device. docs/testing.md describes them."""

import os

# Before NumPy loads: a parallel run has a worker on every core already.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import zlib

import hypothesis
import numpy as np
import pytest

pytest.register_assert_rewrite("support")

hypothesis.settings.register_profile(
    "seeded", deadline=None, derandomize=True, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run on the GPU; fail if there is none")
    parser.addoption("--full", action="store_true", help="run whole grids, not a seeded sample")
    parser.addoption("--fastdeploy", metavar="FOLDER", help="the folder that holds its package")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs --gpu")
    config.addinivalue_line("markers", "cpu: about the CPU path alone; skipped with --gpu")
    config.addinivalue_line("markers", "fastdeploy: needs --fastdeploy")
    config.addinivalue_line("markers", "host: gives the same result whatever the device")
    config.addinivalue_line("markers", "slow: takes seconds, so a parallel run starts with it")
    config.addinivalue_line("markers", "grid(points): all with --full, else a seeded sample")


@pytest.hookimpl(trylast=True)  # after -m and -k have deselected
def pytest_collection_modifyitems(config, items):
    absent, reason = ("cpu", "CPU path only") if config.option.gpu else ("gpu", "needs --gpu")
    for item in items:
        if item.get_closest_marker(absent):
            item.add_marker(pytest.mark.skip(reason=reason))
        if item.get_closest_marker("fastdeploy") and not config.option.fastdeploy:
            item.add_marker(pytest.mark.skip(reason="needs --fastdeploy"))
    _start_with_slow_tests(items, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))


def _start_with_slow_tests(items, workers):
    """Each worker is first given an equal run of the tests: deal the slow ones to the heads."""
    slow = [item for item in items if item.get_closest_marker("slow")]
    share = -(-len(items) // workers)
    items[:] = [item for item in items if item not in slow]
    for worker in range(workers):
        items[worker * share : worker * share] = slow[worker::workers]


def pytest_exception_interact(node):
    """After a kernel's fault every CUDA call of the process fails, so no test may follow it."""
    if not (node.config.option.gpu and isinstance(node, pytest.Item)):
        return
    import paddle

    try:
        if paddle.get_device() != "cpu":
            paddle.device.synchronize()
    except OSError:
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)  # the controller starts a fresh worker
        node.session.shouldstop = "a kernel faulted"


@pytest.fixture(scope="session", autouse=True)
def device(pytestconfig):
    """The name of the device under test, which is also Paddle's current one."""
    import paddle  # here, so that the controller of a parallel run does not wait for it

    name = "cpu"
    if pytestconfig.option.gpu:
        if "cuda_plugin" in (paddle.device.get_all_custom_device_type() or ()):
            name = "cuda_plugin:0"
        elif paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count():
            name = "gpu:0"
        else:
            pytest.fail("--gpu was given, but this Paddle sees no GPU", pytrace=False)
    paddle.set_device(name)
    return name


@pytest.fixture(scope="session")
def full(pytestconfig):
    return pytestconfig.option.full


@pytest.fixture
def rng(request):
    """A generator seeded by the test's name, so that a test draws the same alone as in a run."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))
