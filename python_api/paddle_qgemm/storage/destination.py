"""Writing a checkpoint's folder so that a kill or a full disk loses nothing.

Files gather in a subfolder, each under its final name only once it is whole. When all are there,
the old weights move aside, where readers still find them, and the new ones move up. The manifest
moves last, and that one rename switches the folder from the old weights to the new.
"""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from .checksums import checksum
from .files import read_header
from .manifest import ASIDE, MANIFEST, STAGED, UNFINISHED, Manifest, is_switching
from .parts import is_part_name


class Destination:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.staged, self.aside = folder / STAGED, folder / ASIDE
        self.solved = folder / UNFINISHED / "solved"  # calibrated weights, until they are cut

    def has(self, name: str) -> bool:
        return (self.staged / name).exists()

    @contextmanager
    def create(self, name: str, home: Path | None = None) -> Iterator[Path]:
        """Yield a path to write to; once it is on the disk, it is staged or put in `home`."""
        scratch = self.folder / UNFINISHED / "scratch"
        try:
            with _writing(self.folder / name):
                yield scratch
                _sync(scratch)
                scratch.replace((home or self.staged) / name)
        finally:
            scratch.unlink(missing_ok=True)

    def commit(self, manifest: Manifest) -> None:
        sums = {name: checksum([read_header(self.staged / name)[0]]) for name in manifest.files}
        with self.create(MANIFEST) as path:
            path.write_bytes(replace(manifest, checksums=sums).encode())
        self.aside.mkdir()
        for old in _parts_in(self.folder):
            old.replace(self.aside / old.name)
        _sync(self.aside)
        for path in sorted(self.staged.iterdir(), key=lambda path: path.name not in sums):
            if path.name != MANIFEST:
                path.replace(self.folder / path.name)
        _sync(self.folder)
        (self.staged / MANIFEST).replace(self.folder / MANIFEST)
        _sync(self.folder)
        shutil.rmtree(self.folder / UNFINISHED)

    def recover(self) -> None:
        """Put back the weights that a commit had moved aside when it was stopped."""
        for old in _parts_in(self.aside) if is_switching(self.folder) else ():
            old.replace(self.folder / old.name)
        shutil.rmtree(self.aside, ignore_errors=True)


def check_free(folder: Path, force: bool, option: str) -> None:
    """Refuse a folder that holds anything but an unfinished run; `option` is how to say force."""
    try:
        folder.stat()  # unlike `exists`, it reports a loop of links
    except FileNotFoundError:
        return
    if not folder.is_dir():
        raise FileExistsError(f"{folder} exists and is not a folder")
    unfinished = (folder / UNFINISHED).exists() and not (folder / MANIFEST).exists()
    if not force and not unfinished and any(folder.iterdir()):
        raise FileExistsError(f"{folder} exists already; pass {option} to replace its weights")


@contextmanager
def open_destination(
    folder: Path, fingerprint: str | None, force: bool, option: str
) -> Iterator[Destination]:
    """Lock the folder, and keep the files of an earlier run that had the same fingerprint."""
    check_free(folder, force, option)
    created = not folder.exists()
    destination = Destination(folder)
    (folder / UNFINISHED).mkdir(parents=True, exist_ok=True)
    with (folder / UNFINISHED / "fingerprint").open("a+b", buffering=0) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"another process is writing {folder}") from None
        destination.recover()
        lock.seek(0)
        earlier = lock.read().decode()
        if earlier != fingerprint:
            has_work = _parts_in(destination.staged) or any(destination.solved.glob("*"))
            if earlier and has_work and not force:
                raise FileExistsError(
                    f"{folder} holds an unfinished conversion of another source or with other "
                    f"options; repeat that command, or pass {option} to start again"
                )
            shutil.rmtree(destination.staged, ignore_errors=True)
            shutil.rmtree(destination.solved, ignore_errors=True)
            lock.truncate(0)
            with _writing(folder):
                lock.write((fingerprint or "").encode())
        destination.staged.mkdir(exist_ok=True)
        destination.solved.mkdir(exist_ok=True)
        try:
            yield destination
        except (ValueError, TypeError):
            # Bad input: a rerun would stop at the same place, so there is nothing to resume.
            shutil.rmtree(folder / UNFINISHED)
            if created:
                folder.rmdir()
            raise


def _parts_in(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if is_part_name(path.name)]


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
