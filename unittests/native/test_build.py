"""The build's rules, on small sources of the tests' own."""

import ctypes
import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from build_support import eager_entry, libraries, toolchain

pytestmark = pytest.mark.host

SPILLING_KERNEL = """
__global__ void __launch_bounds__(1024, 2) crowded(volatile float* data) {
  float values[96];
#pragma unroll
  for (int i = 0; i < 96; ++i) values[i] = data[i];
#pragma unroll
  for (int i = 0; i < 96; ++i) data[i] = values[95 - i];
}
"""

# Touches the accumulator between two wgmmas of one group, so ptxas has to wait for the first.
SERIALIZED_KERNEL = """
#define MMA asm volatile("wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 " \\
  "{%0, %1, %2, %3}, %4, %4, 1, 1, 1;" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(tile))
__global__ void impatient(float* out, unsigned long tile) {
  float d[4] = {};
  asm volatile("wgmma.fence.sync.aligned;");
  MMA;
  d[0] *= out[4];
  MMA;
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
  for (int i = 0; i < 4; ++i) out[i] = d[i];
}
"""


@pytest.fixture
def root(tmp_path, monkeypatch):
    folder = tmp_path / "a checkout with $paces"
    folder.mkdir()
    monkeypatch.setattr(libraries, "ROOT", folder)
    return folder


@pytest.fixture
def library(root):
    (root / "answer.h").write_text("#define ANSWER 41\n")
    (root / "a.cc").write_text('#include "answer.h"\nextern "C" int a() { return ANSWER; }\n')
    (root / "b.cc").write_text('extern "C" int b() { return 0; }\n')
    return libraries.Recipe("libsmall", "*.cc", ["-fPIC"], ["-I", str(root)], [], [])


def compiled(capfd):
    lines = capfd.readouterr().out.splitlines()
    return sorted(line.split()[1] for line in lines if line.startswith("compiling"))


def test_only_what_changed_is_compiled_again(root, library, capfd):
    built = library.build()
    assert compiled(capfd) == ["a.cc", "b.cc"]
    library.build()
    assert compiled(capfd) == []

    (root / "answer.h").write_text("#define ANSWER 42\n")
    os.utime(root / "answer.h", (built.stat().st_mtime + 1,) * 2)
    assert ctypes.CDLL(library.build()).a() == 42
    assert compiled(capfd) == ["a.cc"]


def test_another_paddle_compiles_everything_and_keeps_the_first_build(library, capfd):
    library.build()
    capfd.readouterr()
    dataclasses.replace(library, versions=["9.9"]).build()
    assert compiled(capfd) == ["a.cc", "b.cc"]
    library.build()
    assert compiled(capfd) == []


def test_a_removed_source_leaves_the_library(root, library):
    library.build()
    (root / "b.cc").unlink()
    assert not hasattr(ctypes.CDLL(library.build()), "b")


def test_builds_at_once_compile_each_source_once(library, capfd):
    with ThreadPoolExecutor() as pool:
        paths = list(pool.map(libraries.Recipe.build, [library] * 3))
    assert compiled(capfd) == ["a.cc", "b.cc"]
    assert ctypes.CDLL(paths[0]).a() == 41


@pytest.mark.parametrize(
    "source, complaint",
    [("not C++", "b.cc:1"), ("int absent(); int b() { return absent(); }", "undefined reference")],
)
def test_a_compile_or_link_error_fails_the_build(root, library, capfd, source, complaint):
    (root / "b.cc").write_text(source)
    with pytest.raises(toolchain.BuildError, match=r"libsmall\.so did not build"):
        library.build()
    assert complaint in capfd.readouterr().err


@pytest.mark.parametrize(
    "source, complaint",
    [(SPILLING_KERNEL, "bytes spill stores"), (SERIALIZED_KERNEL, "instructions are serialized")],
    ids=["spill", "wgmma"],
)
def test_a_slow_kernel_fails_the_build_and_leaves_no_object(root, capfd, source, complaint):
    cuda = toolchain.find_cuda() or pytest.skip("needs nvcc")
    (root / "gpu_kernels").mkdir()
    (root / "gpu_kernels" / "slow.cu").write_text(source)
    with pytest.raises(toolchain.BuildError):
        libraries.kernels(cuda).build()
    assert complaint in capfd.readouterr().err
    assert not list(root.rglob("*.o"))


def test_an_old_or_absent_nvcc_is_refused(tmp_path, monkeypatch):
    nvcc = tmp_path / "nvcc"
    monkeypatch.setenv("NVCC", str(nvcc))
    with pytest.raises(toolchain.BuildError, match="NVCC must be the path of nvcc"):
        toolchain.find_cuda()
    nvcc.write_text("#!/bin/sh\necho Cuda compilation tools, release 11.8, V11.8.89\n")
    nvcc.chmod(0o755)
    with pytest.raises(toolchain.BuildError, match=r"is CUDA 11\.8, but the kernels need 12\.6"):
        toolchain.find_cuda()


def test_pip_refuses_to_build_for_the_gpu_wheel_without_nvcc(tmp_path, monkeypatch):
    paddle = toolchain.Paddle("3.3.1", True, tmp_path)
    monkeypatch.setattr(toolchain, "find_paddle", lambda: paddle)
    monkeypatch.setattr(toolchain, "find_cuda", lambda: None)
    monkeypatch.setattr(libraries, "IN_TREE", tmp_path)
    monkeypatch.delenv("NVCC", raising=False)
    for editable in False, True:
        with pytest.raises(toolchain.BuildError, match=r"no nvcc .* NVCC=none"):
            libraries.require_nvcc_for_gpu_wheel(editable)

    (tmp_path / "build.json").write_text('{"paddle_gpu": true, "cuda": null}')
    libraries.require_nvcc_for_gpu_wheel(editable=True)  # as under make
    with pytest.raises(toolchain.BuildError):
        libraries.require_nvcc_for_gpu_wheel(editable=False)
    monkeypatch.setenv("NVCC", "none")
    libraries.require_nvcc_for_gpu_wheel(editable=False)
    monkeypatch.delenv("NVCC")
    paddle = dataclasses.replace(paddle, gpu=False)
    libraries.require_nvcc_for_gpu_wheel(editable=False)


@pytest.mark.parametrize(
    "old, new, complaint",
    [
        ("", "", None),
        ("paddle::Tensor& CastPyArg2Tensor", "paddle::Tensor CastPyArg2Tensor", "CastPyArg2Tensor"),
        ("Py_ssize_t arg_pos)", "Py_ssize_t arg_pos, int more)", "CastPyArg2Tensor"),
        ("bool PyCheckTensor", "int PyCheckTensor", "PyCheckTensor"),
        ("bool PyCheckTensor", "bool IsTensor", "does not declare PyCheckTensor"),
    ],
)
def test_the_eager_entry_is_left_out_if_paddles_header_differs(
    tmp_path, capsys, old, new, complaint
):
    paddle = toolchain.find_paddle()
    text = (paddle.folder / "include" / eager_entry.HEADER).read_text()
    assert old in text
    header = tmp_path / "include" / eager_entry.HEADER
    header.parent.mkdir(parents=True)
    header.write_text(text.replace(old, new))
    (tmp_path / "base").symlink_to(paddle.folder / "base")
    library = libraries.operators(dataclasses.replace(paddle, folder=tmp_path), None, None)
    assert library.left_out == ((libraries.EAGER_ENTRY,) if complaint else ())
    assert (complaint or "") in capsys.readouterr().out


def test_functions_that_paddle_does_not_export_are_noticed():
    source = (libraries.ROOT / libraries.EAGER_ENTRY).read_text()
    headers = toolchain.find_paddle().folder / "include"
    assert "undefined reference" in eager_entry.difference(source, headers, [], libraries.CXX)


def test_a_source_can_be_left_out(library):
    built = ctypes.CDLL(dataclasses.replace(library, left_out=("b.cc",)).build())
    assert hasattr(built, "a") and not hasattr(built, "b")
