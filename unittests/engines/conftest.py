import pytest


@pytest.fixture(scope="session")
def fastdeploy(pytestconfig, tmp_path_factory):
    """Imports FastDeploy with the plug-in named."""
    import deployment

    deployment.start(pytestconfig.option.fastdeploy, tmp_path_factory.mktemp("fastdeploy"))


@pytest.fixture
def in_bfloat16():
    """A worker builds its model with this default dtype."""
    import paddle

    paddle.set_default_dtype("bfloat16")
    yield
    paddle.set_default_dtype("float32")
