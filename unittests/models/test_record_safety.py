"""A recording is private and whole, and whatever befalls it, the model goes on."""

import copy
import json
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_qgemm as pq
from paddle_qgemm.models import recording
from paddle_qgemm.storage import samples as sample_files
from paddle_qgemm.storage.samples import INDEX, Origin, Writer, read_samples
from support.command import run

pytestmark = pytest.mark.host

WIDTH = 16


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr(sample_files, "_FILE_BYTES", 2000)


def linear():
    return nn.Sequential(nn.Linear(WIDTH, 4))


def mixture():
    weights = (pq.pack_weight(np.ones(s), "fp8") for s in ((4, 2, WIDTH), (4, WIDTH, 1)))
    return nn.LayerDict({"experts": pq.QuantMoE(*weights)})


def read_all(folder):
    return {n: [s.read(key) for key in s.chunks] for n, s in read_samples(folder).items()}


@pytest.mark.parametrize("unnamed_files", [True, False])
@pytest.mark.parametrize("is_new", [True, False])
def test_only_the_owner_can_read_it(tmp_path, monkeypatch, is_new, unnamed_files):
    folder, model, umask = tmp_path / "samples", linear(), os.umask(0)
    if not unnamed_files:
        monkeypatch.delattr(os, "O_TMPFILE")
    try:
        if not is_new:
            folder.mkdir()
        with pq.record(model, folder):
            model(paddle.randn([8, WIDTH]))
    finally:
        os.umask(umask)
    assert [path.stat().st_mode & 0o777 for path in folder.iterdir()] == [0o600] * 2
    assert folder.stat().st_mode & 0o777 == (0o700 if is_new else 0o777)


def test_a_folder_takes_one_recording_and_an_unused_one_is_given_back(tmp_path):
    with Writer(tmp_path / "new"), pytest.raises(FileExistsError, match="another recording"):
        Writer(tmp_path / "new")
    with Writer(tmp_path):
        pass
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("files", [0, 2])
def test_a_kill_in_the_middle_of_a_write_leaves_only_whole_files(tmp_path, files):
    script = f"""
import os, sys, pathlib, numpy as np
from paddle_qgemm.storage.samples import Origin, Writer
writer = Writer(pathlib.Path(sys.argv[1]))
writer.introduce("fc", Origin((4, 16), np.ones((4, 16))))
for file in range(3):
    writer.add("fc", dict(x=np.ones((10, 16))))
    if file == {files}:
        os.fsync = lambda _: os.kill(os.getpid(), 9)
    writer.flush()
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -signal.SIGKILL
    assert len(os.listdir(tmp_path)) == 1 + files
    if files:
        assert len(read_samples(tmp_path)["fc"]) == 10 * files
    else:
        Writer(tmp_path).close()


@pytest.mark.parametrize("name, is_refused", [(INDEX, False), ("lost+found", False), ("x", True)])
def test_the_command_takes_the_folders_that_a_writer_takes(tmp_path, name, is_refused):
    """Ctrl-C before the first rows leaves an empty index. With no model, every call here fails."""
    (tmp_path / name).touch()
    result = run("record", tmp_path / "no model", tmp_path / "no text", tmp_path)
    assert result.exit_code == 1 and ("is not empty" in result.output) == is_refused


def test_threads_lose_repeat_and_misalign_no_row(tmp_path, small_files):
    model, calls, rows = mixture(), 40, 8

    def serve(number):
        x, ids = paddle.full([rows, WIDTH], number), paddle.full([rows, 1], number, "int32")
        for _ in range(calls):
            model.experts(x, ids, x[:, :1])

    with pq.record(model, tmp_path):
        threads = [threading.Thread(target=serve, args=(number,)) for number in range(4)]
        for step in threading.Thread.start, threading.Thread.join:
            for thread in threads:
                step(thread)
    x, ids, weights = read_all(tmp_path)["experts"]
    assert np.bincount(ids.ravel()).tolist() == [calls * rows] * 4
    assert (x.astype("float32") == ids).all() and (weights == ids).all()


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_two_recordings_of_one_model_each_get_its_masked_calls(tmp_path, first_to_end):
    model, blocks = mixture(), [ExitStack(), ExitStack()]
    arguments = paddle.ones([4, 2, WIDTH]), paddle.ones([4], "int32")
    for number, block in enumerate(blocks):
        block.enter_context(pq.record(model, tmp_path / str(number)))
    for number in first_to_end, 1 - first_to_end:
        model.experts.masked(*arguments)
        blocks[number].close()
    rows = [
        len(read_samples(tmp_path / str(n))["experts"]) for n in (first_to_end, 1 - first_to_end)
    ]
    assert rows == [4, 8] and "masked" not in vars(model.experts)


def test_a_full_disk_ends_the_recording_with_one_message(tmp_path, small_files, caplog):
    model, x = linear(), paddle.randn([100, WIDTH])
    wanted, limits = model(x).numpy(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pq.record(model, tmp_path):
        model(x)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            outputs = [model(x).numpy() for _ in range(3)]
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        model(x)
    assert (np.array(outputs) == wanted).all()
    (message,) = caplog.messages
    assert "has stopped: cannot write" in message
    assert len(read_samples(tmp_path)["0"]) == 100 and len(os.listdir(tmp_path)) == 2


def test_a_rank_that_has_stopped_still_joins_the_others(tmp_path):
    own, calls = recording.Recording(tmp_path, 30), []

    def rows():
        calls.append(None)
        return {"x": np.ones((10, WIDTH))}

    own.add("broken", lambda: 1 / 0, rows)
    for name in ["alone", "gathered"] * 5:
        own.add(name, lambda: Origin((1, WIDTH), np.ones((1, WIDTH))), rows, name == "gathered")
    assert not own.is_writing and len(calls) == 1 + 3


def test_rows_reach_the_disk_while_the_model_is_idle(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "_SECONDS_IN_MEMORY", 0.01)
    model, deadline = linear(), time.monotonic() + 30
    with pq.record(model, tmp_path):
        model(paddle.randn([8, WIDTH]))
        while not sample_files.is_recording(tmp_path) and time.monotonic() < deadline:
            time.sleep(0.01)
        assert len(read_samples(tmp_path)["0"]) == 8


def test_a_change_of_directory_does_not_move_the_recording(tmp_path, monkeypatch):
    (tmp_path / "other/samples").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with pq.record(model := linear(), "samples"):
        model(paddle.randn([8, WIDTH]))
        monkeypatch.chdir("other")
    assert len(read_samples(tmp_path / "samples")["0"]) == 8 and not os.listdir("samples")


def test_a_copy_of_the_model_outlives_the_recording(tmp_path):
    model, x = linear(), paddle.randn([8, WIDTH])
    with pq.record(model, tmp_path):
        twin, wanted = copy.deepcopy(model), model(x)
    assert paddle.equal_all(twin(x), wanted) and len(read_samples(tmp_path)["0"]) == 8


@pytest.fixture
def recorded(tmp_path, small_files):
    model = mixture()
    with pq.record(model, tmp_path):
        for _ in range(2):
            model.experts(
                paddle.randn([64, WIDTH]), paddle.zeros([64, 1], "int32"), paddle.rand([64, 1])
            )
    return tmp_path


def test_any_flipped_bit_is_found(recorded, rng):
    for file in recorded.glob("*.safetensors"):
        whole = file.read_bytes()
        for place in rng.integers(len(whole), size=50):
            file.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
            with pytest.raises(ValueError, match=file.name):
                read_all(recorded)
        file.write_bytes(whole)
    read_all(recorded)


def test_files_that_changed_places_and_an_edited_index_are_found(recorded):
    index = json.loads((recorded / INDEX).read_text())
    (recorded / INDEX).write_text(json.dumps(index, indent=4), "utf-8-sig", newline="\r\n")
    read_all(recorded)
    first, second = (recorded / name for name in index["files"])
    second.write_bytes(first.read_bytes())
    with pytest.raises(ValueError, match="from another recording"):
        read_samples(recorded)
    (recorded / INDEX).write_text(json.dumps(index | {"files": [first.name]}))
    with pytest.raises(ValueError, match="does not match its checksum"):
        read_samples(recorded)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("limit", "7", "must be a positive number"),
        ("limit", float("nan"), "must be a positive number"),
        ("activation", ["swiglu"], "must be a name"),
        ("shape", [], "do not fit"),
        ("shape", [4, 2, 3], "do not fit"),
    ],
)
def test_an_index_with_a_wrong_field_is_refused(recorded, field, value, message):
    index = json.loads((recorded / INDEX).read_text())
    index["layers"]["experts"][field] = value
    index["checksum"] = sample_files._checksum_of(index)
    (recorded / INDEX).write_text(json.dumps(index))
    with pytest.raises(ValueError, match=message):
        read_samples(recorded)
