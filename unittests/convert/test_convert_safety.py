"""Nothing is lost: not the source, not an existing DEST, and not the work of a run that stopped."""

import fcntl
import os
import resource
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
from checkpoints import (
    ASIDES,
    COMMAND,
    contents,
    convert,
    moe_model,
    normal,
    read,
    refusal,
    write_source,
)
from four_bits import MODELS

import paddle_qgemm as pq
from paddle_qgemm.convert import plan, run
from paddle_qgemm.storage.destination import REPLACED
from paddle_qgemm.storage.manifest import MANIFEST, STAGED, UNFINISHED, read_manifest

pytestmark = pytest.mark.host

FP8 = "--format", "fp8"


class Killed(BaseException):
    pass


@pytest.fixture
def source(tmp_path, rng):
    return write_source(tmp_path / "source", *moe_model(rng))


@pytest.fixture
def stop_at(monkeypatch):
    """Makes a conversion write several files, and die in place of its nth rename."""
    monkeypatch.setattr(plan, "BATCH_BYTES", 200_000)
    rename = Path.replace

    def stop_at(step, *arguments):
        steps = iter(range(step))

        def counted(path, target):
            if next(steps, None) is None:
                raise Killed
            return rename(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", counted)
            try:
                convert(*arguments)
            except Killed:
                return True
        return False

    return stop_at


def staged(dest):
    """A second link to each file keeps a rewritten one from getting the same inode."""
    found = {path.name: path.stat().st_ino for path in (dest / STAGED).glob("qgemm-*")}
    for name, inode in found.items():
        if not (link := dest.with_name(f"inode-{inode}")).exists():
            link.hardlink_to(dest / STAGED / name)
    return found


def inodes(dest):
    return {path.stat().st_ino for path in dest.iterdir()}


def test_the_source_is_never_a_destination(tmp_path, source):
    before = contents(source)
    (tmp_path / "link").symlink_to(source)
    for dest in (source, source / "out", tmp_path / "link", source / "model.safetensors"):
        refusal("convert", source, dest, *FP8, "--force")
    refusal("convert", source / "model.safetensors", source, *FP8, "--force")
    convert(source, tmp_path, *FP8, "--force")
    assert contents(source) == before


def test_force_replaces_the_weights_and_keeps_other_files(tmp_path, source):
    dest = tmp_path / "out"
    convert(source, dest, *FP8, "--tensor-parallel", 2)
    mine = {Path("notes.txt"): b"mine", Path("qgemm-backup.safetensors"): b"mine too"}
    for name, content in mine.items():
        (dest / name).write_bytes(content)
    before = contents(dest)
    assert "--force" in refusal("convert", source, dest, "--format", "w4a8")
    refusal("convert", source, dest, "--format", "sparse_fp8", "--force")
    assert contents(dest) == before
    convert(source, dest, "--format", "w4a8", "--force")
    convert(source, tmp_path / "fresh", "--format", "w4a8")
    assert contents(dest) == contents(tmp_path / "fresh") | mine


@pytest.mark.parametrize("is_listed", [True, False])
def test_force_leaves_no_side_file_of_the_old_model_and_loses_none_of_the_users(
    tmp_path, rng, source, is_listed
):
    dest, other = tmp_path / "out", write_source(tmp_path / "other", *moe_model(rng, hidden=128))
    for name in "chat_template.jinja", "tokenizer.json":
        (source / name).write_text("the first model's")
    convert(source, dest, *FP8)
    if not is_listed:  # as release 0.2.0 wrote it
        (dest / MANIFEST).write_bytes(replace(read_manifest(dest), side_files=None).encode())
    for name in "tokenizer.json", "notes.md":
        (dest / name).write_text("the user's")
    before = contents(dest)
    for folder in dest, tmp_path / "fresh":
        convert(other, folder, *FP8, "--force")
    kept = ["tokenizer.json", *([] if is_listed else ["chat_template.jinja", "config.json"])]
    wanted = {Path(REPLACED, "1", name): before[Path(name)] for name in kept}
    assert contents(dest) == contents(tmp_path / "fresh") | wanted | {
        Path("notes.md"): b"the user's"
    }


def test_saving_over_a_conversion_keeps_its_side_files_and_knows_them(tmp_path, rng, source):
    (source / "tokenizer.json").write_text("the first model's")
    convert(source, dest := tmp_path / "out", *FP8)
    pq.save(pq.load(dest), dest, force=True)
    assert (dest / "tokenizer.json").exists()
    convert(write_source(tmp_path / "other", *moe_model(rng)), dest, *FP8, "--force")
    assert not any(dest.rglob("tokenizer.json"))


def test_saving_another_model_sets_the_old_side_files_aside(tmp_path, rng, source):
    (source / "tokenizer.json").write_text("the first model's")
    convert(source, dest := tmp_path / "out", *FP8)
    convert(write_source(tmp_path / "other", *moe_model(rng)), tmp_path / "second", *FP8)
    (dest / "notes.md").write_text("the user's")
    before = contents(dest)
    pq.save(pq.load(tmp_path / "second"), dest, force=True)
    after = {p: content for p, content in contents(dest).items() if p.suffix != ".safetensors"}
    del after[Path(MANIFEST)]
    aside = {Path(REPLACED, "1", n): before[Path(n)] for n in ("tokenizer.json", "config.json")}
    assert after == aside | {Path("notes.md"): b"the user's"}


def test_saving_a_changed_model_keeps_its_side_files(tmp_path, source):
    (source / "tokenizer.json").write_text("the model's")
    convert(source, dest := tmp_path / "out", *FP8)
    loaded = pq.load(dest)
    fresh = {name: pq.pack_weight(weight.dequantize(), "w4a8") for name, weight in loaded.items()}
    pq.save(fresh | {n: t.astype("float32") for n, t in loaded.tensors.items()}, dest, force=True)
    assert (dest / "tokenizer.json").exists() and not (dest / REPLACED).exists()


def test_another_programs_checkpoint_is_no_destination(tmp_path, rng, source):
    before = contents(other := write_source(tmp_path / "other", *moe_model(rng)))
    assert "another program's checkpoint" in refusal("convert", source, other, *FP8, "--force")
    assert contents(other) == before


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + b"?"])
def test_a_staged_file_that_was_damaged_is_written_again(tmp_path, source, stop_at, damage):
    assert stop_at(3, source, tmp_path / "out", *FP8)
    file = min((tmp_path / "out" / STAGED).iterdir())
    file.write_bytes(damage(file.read_bytes()))
    (source / "generation_config.json").write_text("{}")  # which changes no weight
    for folder in "out", "clean":
        convert(source, tmp_path / folder, *FP8)
    assert contents(tmp_path / "out") == contents(tmp_path / "clean")


@pytest.mark.parametrize("replacing", [False, True])
def test_a_run_that_dies_at_any_step_leaves_the_old_weights_or_says_it_is_unfinished(
    tmp_path, source, stop_at, replacing
):
    convert(source, tmp_path / "clean", *FP8)
    force = ["--force"] if replacing else []
    for step in range(100):
        dest = tmp_path / str(step)
        if replacing:
            convert(source, dest, "--format", "block_fp8")
        if not stop_at(step, source, dest, *FP8, *force):
            break
        if replacing:
            assert [entry.format for entry in read(dest)[1].values()] == ["block_fp8"] * 6
        else:
            assert "unfinished" in refusal("inspect", dest)
        finished = staged(dest)
        convert(source, dest, *FP8, *force)
        assert contents(dest) == contents(tmp_path / "clean")
        assert set(finished.values()) <= inodes(dest)
    assert 10 < step < 99


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.__name__)
def test_four_bit_sources_resume(tmp_path, rng, stop_at, model):
    source, _, options = model(rng, tmp_path / "source")
    options += "--tensor-parallel", 2
    convert(source, tmp_path / "clean", *options)
    dest = tmp_path / "out"
    assert stop_at(4, source, dest, *options)
    finished = staged(dest)
    convert(source, dest, *options)
    assert contents(dest) == contents(tmp_path / "clean")
    assert finished and set(finished.values()) <= inodes(dest)


@pytest.mark.parametrize("change", ["options", "source"])
def test_unfinished_work_is_neither_mixed_with_other_work_nor_dropped_unasked(
    tmp_path, source, stop_at, change
):
    dest = tmp_path / "out"
    assert stop_at(3, source, dest, *FP8)
    finished = staged(dest)
    options = ("--format", "w4a8") if change == "options" else FP8
    if change == "source":
        os.utime(source / "model.safetensors", (0, 0))
    assert "--force" in refusal("convert", source, dest, *options)
    assert staged(dest) == finished
    convert(source, dest, *options, "--force")
    convert(source, tmp_path / "clean", *options)
    assert contents(dest) == contents(tmp_path / "clean")


def test_two_runs_cannot_share_a_destination(tmp_path, source, stop_at):
    assert stop_at(1, source, tmp_path / "out", *FP8)
    with (tmp_path / "out" / UNFINISHED / "fingerprint").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another process" in refusal("convert", source, tmp_path / "out", *FP8, "--force")


@pytest.mark.parametrize("room", [0, 10_000])
def test_a_write_that_fails_as_on_a_full_disk(tmp_path, source, room):
    dest = tmp_path / "out"
    result = subprocess.run(
        [*COMMAND, "convert", source, dest, *FP8],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        capture_output=True,
        text=True,
    )
    (line,) = (line for line in result.stderr.splitlines() if not line.startswith(ASIDES))
    assert result.returncode == 1 and line.startswith(f"error: cannot write {dest}")
    assert "unfinished" in refusal("inspect", dest)
    convert(source, dest, *FP8)
    assert len(read(dest)[0]) == 6


def test_a_real_kill_takes_the_workers_along_and_a_rerun_resumes(tmp_path, rng):
    weight = normal(rng, 2048, 2048)
    tensors = {f"layers.{index}.fc.weight": weight for index in range(12)}
    source, dest = write_source(tmp_path / "source", tensors), tmp_path / "out"
    options = "--format", "fp8", "--layer-format", "layers.1?=w4a8", "--jobs"
    command = [*COMMAND, "convert", source, dest, *options, "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        while process.poll() is None and not staged(dest):
            time.sleep(0.005)
        process.kill()
        process.communicate(timeout=60)  # the pipe closes only when every worker has gone
    assert process.returncode == -signal.SIGKILL
    assert "unfinished" in refusal("inspect", dest)
    (inode,) = staged(dest).values()
    convert(source, dest, *options, 1)
    assert inode in inodes(dest)
    weights = read(dest)[0]
    assert (weights["layers.0.fc.weight"] == weights["layers.9.fc.weight"]).all()


def test_an_error_in_a_worker_is_one_line_too(tmp_path, source):
    line = refusal("convert", source, tmp_path / "out", "--format", "sparse_fp8", "--jobs", 2)
    assert "--prune magnitude" in line


def swap(path, content):
    """Put other content in a file's place by a rename, with its size and its time kept."""
    status, other = path.stat(), path.with_name(".incoming")
    assert len(content) == status.st_size
    other.write_bytes(content)
    os.utime(other, ns=(status.st_atime_ns, status.st_mtime_ns))
    other.rename(path)


@pytest.fixture
def other_model(tmp_path, rng, source):
    return (write_source(tmp_path / "other", *moe_model(rng)) / "model.safetensors").read_bytes()


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_source_that_is_replaced_during_a_run(tmp_path, source, other_model, monkeypatch, name):
    content = other_model if name == "model.safetensors" else (source / name).read_bytes()[::-1]
    write_part = run.write_part

    def write_and_swap(*arguments):
        write_part(*arguments)
        swap(source / name, content)

    monkeypatch.setattr(plan, "BATCH_BYTES", 200_000)
    monkeypatch.setattr(run, "write_part", write_and_swap)
    assert f"{name} changed" in refusal("convert", source, tmp_path / "out", *FP8)
    assert "unfinished" in refusal("inspect", tmp_path / "out")
    assert "another source" in refusal("convert", tmp_path / "other", tmp_path / "out", *FP8)


def test_a_source_that_is_replaced_before_a_resume(tmp_path, source, other_model, stop_at):
    assert stop_at(3, source, tmp_path / "out", *FP8)
    swap(source / "model.safetensors", other_model)
    assert "another source" in refusal("convert", source, tmp_path / "out", *FP8)


def children(process):
    return Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()


@pytest.mark.parametrize("moment", ["workers start", "workers run"])
def test_ctrl_c_twice_ends_in_one_line_and_the_run_resumes(tmp_path, rng, moment):
    weight = normal(rng, 2048, 2048)
    source = write_source(tmp_path / "source", {f"layers.{i}.fc.weight": weight for i in range(12)})
    dest, options = tmp_path / "out", ("--format", "fp8", "--layer-format", "layers.1?=w4a8")
    process = subprocess.Popen(
        [*COMMAND, "convert", source, dest, *options, "--jobs", "2"],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    if moment == "workers start":  # the first child is Python's resource tracker
        while process.poll() is None and len(children(process)) < 3:
            time.sleep(0.005)
        time.sleep(0.05)
    while moment == "workers run" and process.poll() is None and not staged(dest):
        time.sleep(0.005)
    for _ in range(2):
        os.killpg(process.pid, signal.SIGINT)  # a terminal signals the whole group
    said = process.communicate(timeout=60)[1]  # the pipe closes only when every worker has gone
    (line,) = (line for line in said.splitlines() if not line.startswith(ASIDES))
    assert process.returncode == 130 and line.startswith("interrupted; the conversion resumes")
    finished = staged(dest)
    convert(source, dest, *options, "--jobs", 1)
    assert set(finished.values()) <= inodes(dest)


def test_ctrl_c_during_start_up_is_one_line():
    script = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
class Interrupter:
    def find_spec(name, *_):
        if name in ("numpy", "typer", "importlib.metadata"):
            signal.raise_signal(signal.SIGINT)
sys.meta_path.insert(0, Interrupter)
runpy.run_module("paddle_qgemm.cli", run_name="__main__")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (130, "interrupted\n")


@pytest.mark.parametrize("arguments", ["inspect out", "convert source out --format fp8 --dry-run"])
def test_ctrl_c_promises_no_resuming_where_nothing_is_written(tmp_path, source, arguments):
    script = """
import signal
from paddle_qgemm.cli import __main__, convert, inspect
signal.signal(signal.SIGINT, signal.default_int_handler)
convert.print_plan = inspect.describe_checkpoint = lambda *_: signal.raise_signal(signal.SIGINT)
__main__.main()
"""
    command = [sys.executable, "-c", script, *arguments.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr.splitlines()[-1]) == (130, "interrupted")


def test_a_destination_that_is_a_loop_of_links(tmp_path, source):
    (tmp_path / "a").symlink_to("b")
    (tmp_path / "b").symlink_to("a")
    for dest in (tmp_path / "a", tmp_path / "a" / "out"):
        assert "symbolic links" in refusal("convert", source, dest, *FP8)
