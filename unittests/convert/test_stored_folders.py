"""A folder proves that it is whole, and copying or converting it again loses nothing."""

import json
import pickle
import shutil
from contextlib import suppress
from itertools import product
from pathlib import Path

import ml_dtypes
import numpy as np
import paddle
import pytest
from checkpoints import (
    DATA,
    EXPERTS,
    LAYER,
    assert_same_weights,
    contents,
    convert,
    moe_model,
    normal,
    read,
    refusal,
    write_source,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import paddle_qgemm as pq
from paddle_qgemm.models import checkpoint
from paddle_qgemm.storage.manifest import MANIFEST, read_manifest
from support.command import run

pytestmark = pytest.mark.host

DOWN, GATE_UP = (f"{EXPERTS}.{name}_proj.weight" for name in ("down", "gate_up"))
Q = f"{LAYER}.self_attn.q_proj.weight"


def converted(folder, rng, *options):
    source = write_source(folder.with_name(f"{folder.name}-source"), *moe_model(rng, inner=256))
    convert(source, folder, "--format", "fp8", *options)
    return folder


def file_of(folder, *ranks):
    files = read_manifest(folder).files
    return folder / next(name for name in files if files[name] == list(ranks))


def assert_refused(folder, name, rank=0):
    with pytest.raises((ValueError, FileNotFoundError), match=name):
        pq.load(folder, rank=rank)
    assert name in refusal("inspect", folder)


@pytest.mark.parametrize("mix", ["conversion", "rank", "shared file", "manifest", "old manifest"])
def test_a_mixed_folder_is_refused(tmp_path, rng, mix):
    ours, theirs = (converted(tmp_path / name, rng, "--tensor-parallel", 2) for name in "ab")
    victim = file_of(ours, 0)
    if mix == "manifest":
        shutil.copy(theirs / MANIFEST, ours)
        victim = file_of(theirs, 0)
    elif mix == "old manifest":
        fields = json.loads((ours / MANIFEST).read_text())
        del fields["checksum"], fields["checksums"]
        (ours / MANIFEST).write_text(json.dumps(fields))
    else:
        others = {"conversion": (theirs, 0), "rank": (ours, 1), "shared file": (ours, 0, 1)}
        shutil.copy(file_of(*others[mix]), victim)
    assert_refused(ours, victim.name)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("small"), np.random.default_rng(0)
    pq.save({"w": pq.pack_weight(normal(rng, 8, 32), "fp8"), "bias": normal(rng, 100)}, folder)
    return folder


@settings(max_examples=60)
@given(st.booleans(), st.integers(0, 999), st.sampled_from([1, 4, 128]))
def test_any_changed_byte_is_refused(small, in_manifest, place, bit):
    path = small / MANIFEST if in_manifest else file_of(small, 0)
    whole = path.read_bytes()
    damaged = bytearray(whole)
    damaged[place * len(whole) // 1000] ^= bit
    try:
        path.write_bytes(damaged)
        assert_refused(small, path.name)
    finally:
        path.write_bytes(whole)


def test_damaged_data_is_not_converted_and_is_loaded_only_on_request(tmp_path, rng):
    folder = converted(tmp_path / "a", rng)
    stored = bytearray(file_of(folder, 0).read_bytes())
    stored[-1000] ^= 1  # in a packed weight: the widest dtypes come first
    file_of(folder, 0).write_bytes(stored)
    assert_refused(folder, file_of(folder, 0).name)
    assert "checksum" in refusal("convert", folder, tmp_path / "b", "--format", "fp8")
    assert len(pq.load(folder, verify=False)) == 6
    assert run("inspect", folder, "--no-verify").exit_code == 0


def test_a_manifest_may_be_laid_out_anew_and_have_other_fields(tmp_path, rng):
    path = converted(tmp_path / "a", rng) / MANIFEST
    text = json.dumps(json.loads(path.read_text()) | {"note": "mine"}, indent=4, sort_keys=True)
    path.write_text(text, "utf-8-sig", newline="\r\n")
    assert len(pq.load(path.parent)) == 6


def test_a_folder_with_no_checksums_says_so_and_still_shows_a_file_copied_over_another(tmp_path):
    folder = shutil.copytree(DATA / "version_1", tmp_path / "old")
    assert "no checksums" in run("inspect", folder).stdout
    shutil.copy(file_of(folder, 0, 1, 2, 3), file_of(folder, 0))
    assert_refused(folder, file_of(folder, 0).name)


def facts(folder):
    loaded = pq.load(folder)
    weights, entries, tensors = read(folder)
    arrays = {name: array.tobytes() for name, array in (weights | tensors).items()}
    return arrays, entries, loaded.layout, loaded.layouts


@pytest.mark.parametrize(
    "copy",
    [
        lambda w: w.copy(),
        lambda w: w | {},
        lambda w: {} | w,
        lambda w: pq.Checkpoint("nk") | w,
        lambda w: {**w, **w.tensors},
    ],
)
def test_a_copy_of_a_checkpoint_is_saved_with_all_its_facts(tmp_path, rng, copy):
    source = write_source(tmp_path / "source", *moe_model(rng))
    convert(source, folder := tmp_path / "out", "--format", "block_fp8", "--exclude", "q_proj")
    before = facts(folder)
    pq.save(copy(pq.load(folder)), folder, force=True)
    assert facts(folder) == before and before[2] == "nk"


def test_a_pickled_checkpoint_keeps_its_padding(tmp_path, rng):
    convert(write_source(tmp_path / "s", *moe_model(rng)), tmp_path / "a", "--format", "block_fp8")
    loaded = pq.load(tmp_path / "a", include="experts")
    again = pq.Checkpoint.__new__(pq.Checkpoint)
    again.__setstate__(
        {k: v for k, v in pickle.loads(pickle.dumps(vars(loaded))).items() if k != "layouts"}
    )
    again.update(
        {name: pq.PackedWeight(w.format, w.shape, w.tensors) for name, w in loaded.items()}
    )
    pq.save(again, tmp_path / "b")
    assert pq.load(tmp_path / "b").shards == loaded.shards


def test_saving_the_packed_weights_alone_over_their_folder_is_refused(tmp_path, rng):
    folder = converted(tmp_path / "a", rng)
    before = contents(folder)
    with pytest.raises(ValueError, match=r"would erase lm_head\.weight"):
        pq.save({**pq.load(folder)}, folder, force=True)
    assert contents(folder) == before


def test_save_takes_a_layout_for_what_was_not_loaded(tmp_path, rng):
    loaded = pq.load(converted(tmp_path / "a", rng, "--exclude", "q_proj"))
    new = {"new.weight": paddle.ones([4, 8])}
    for name, weights, layout, expected in [
        ("given", new, "nk", {"new.weight": "nk"}),
        ("beside", loaded | new, "kn", {"new.weight": "kn", Q: "nk"}),
        ("default", {**loaded, **loaded.tensors, **new}, None, {"new.weight": "kn", Q: "nk"}),
    ]:
        pq.save(weights, tmp_path / name, layout=layout)
        saved = pq.load(tmp_path / name)
        assert {key: saved.layouts.get(key, saved.layout) for key in expected} == expected
    with pytest.raises(ValueError, match="layout must be"):
        pq.save(new, tmp_path / "no", layout="pt")


@pytest.mark.parametrize("width", [100, 256])
def test_a_replaced_weight_does_not_keep_a_stale_shard(tmp_path, rng, width):
    convert(write_source(tmp_path / "s", *moe_model(rng)), tmp_path / "a", "--format", "block_fp8")
    loaded = pq.load(tmp_path / "a")
    assert (loaded[DOWN].shape[-1], loaded.shards[DOWN].columns) == (256, range(192))
    loaded[DOWN] = pq.pack_weight(normal(rng, 3, 160, width), "fp8")
    pq.save(loaded, tmp_path / "b")
    saved = pq.load(tmp_path / "b")
    assert (saved.shards[DOWN].columns, saved.sources[DOWN]) == (range(width), (DOWN,))
    assert saved.shards[GATE_UP] == loaded.shards[GATE_UP]


@pytest.mark.parametrize("down", ["block_fp8", "w4a8"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_converting_twice_is_as_converting_once(tmp_path, rng, down, ranks):
    source = write_source(tmp_path / "source", *moe_model(rng, inner=192))
    options = "--format", "block_fp8", "--layer-format", f"down_proj={down}"
    cutting = "--tensor-parallel", ranks
    convert(source, tmp_path / "once", *options, *cutting, "--exclude", "self_attn")
    convert(source, tmp_path / "first", *options, "--exclude", "self_attn")
    convert(tmp_path / "first", tmp_path / "twice", *options, *cutting)
    for rank in range(ranks):
        once, twice = (read(tmp_path / name, rank) for name in ("once", "twice"))
        assert_same_weights(twice[0], once[0])
        assert_same_weights(twice[2], once[2])
        for name, entry in once[1].items():
            assert vars(twice[1][name]) == vars(entry) | {"error": pytest.approx(entry.error)}


def test_saves_in_place_that_stop_at_any_step_leave_the_old_weights_or_the_new(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(checkpoint, "_PART_BYTES", 1)
    rename = Path.replace

    def save(folder, value, renames):
        """Stops after so many renames, and returns the one value that the folder then holds."""
        steps = iter(range(renames - 1))

        def counted(path, target):
            rename(path, target)
            if next(steps, None) is None:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(Path, "replace", counted)
            pq.save({name: np.float32([value]) for name in "ab"}, folder, force=True)
        (held,) = {pq.load(folder).tensors[name].item() for name in "ab"}
        return held

    outcomes = set()
    for first, second in product(range(1, 10), (1, 2, 7, 99)):
        save(folder := tmp_path / f"{first}-{second}", 0, 99)
        outcomes.add((save(folder, 1, first), save(folder, 2, second)))
    assert outcomes == {(0, 0), (0, 2), (1, 1), (1, 2)}


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.float8_e5m2, np.uint32, np.uint64, np.int16, np.bool_, np.complex64]
)
def test_plain_dtypes_make_the_round_trip(tmp_path, dtype):
    arrays = {"a": np.array([1, 2, 3]).astype(dtype), "scalar": np.array(3).astype(dtype)}
    pq.save(arrays, tmp_path / "first")
    loaded = pq.load(tmp_path / "first")
    assert loaded.tensors["a"].dtype == getattr(paddle, np.dtype(dtype).name)
    pq.save(loaded, tmp_path / "second")
    assert_same_weights(read(tmp_path / "second")[2], arrays)


def test_a_dtype_that_would_load_as_another_is_refused(tmp_path):
    for item in (
        np.ones(2, ml_dtypes.float8_e8m0fnu),
        paddle.ones([2], "int16").view(paddle.uint16),
    ):
        with pytest.raises(TypeError, match=r"odd is .*another dtype"):
            pq.save({"odd": item}, tmp_path / "out")
