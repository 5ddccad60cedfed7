"""Writing a checkpoint's folder so that a kill or a full disk loses nothing.

Files gather in a subfolder, each under its final name only once it is whole. When all are there,
the old files move aside, where readers still find the weights, and the new ones move up. The
manifest moves last, and that one rename switches the folder from the old weights to the new.
"""

import fcntl
import itertools
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from .checksums import checksum, file_checksum
from .files import Stamp, read_header
from .manifest import ASIDE, MANIFEST, STAGED, UNFINISHED, Manifest, is_switching, read_manifest
from .parts import is_part_name

REPLACED = "qgemm-replaced"  # for side files that must go, and may be the user's own work


class Destination:
    def __init__(self, folder: Path, can_resume: bool) -> None:
        self.folder, self._can_resume = folder, can_resume
        self.staged, self.aside = folder / STAGED, folder / ASIDE
        self.solved = folder / UNFINISHED / "solved"  # calibrated weights, until they are cut
        self.checksums = folder / UNFINISHED / "checksums"  # a small file for each of those two's
        self._whole: dict[Path, Stamp] = {}

    def has(self, name: str, home: Path | None = None) -> bool:
        """Whether the file is staged or in `home`, and is as it was written."""
        path = (home or self.staged) / name
        try:
            stamp = Stamp.of(path)
            if self._whole.get(path) != stamp:
                if (self.checksums / name).read_bytes() != file_checksum(path).encode():
                    return False
                self._whole[path] = stamp
        except FileNotFoundError:
            return False
        return True

    @contextmanager
    def create(self, name: str, home: Path | None = None) -> Iterator[Path]:
        """Yield a path to write to; once it is on the disk, it is staged or put in `home`."""
        scratch, path = self.folder / UNFINISHED / "scratch", (home or self.staged) / name
        try:
            with _writing(self.folder / name):
                yield scratch
                _sync(scratch)
                if self._can_resume:
                    (self.checksums / name).write_text(file_checksum(scratch))
                scratch.replace(path)
                self._whole[path] = Stamp.of(path)
        finally:
            scratch.unlink(missing_ok=True)

    def commit(
        self, manifest: Manifest, usual: Collection[str] | None = None, preserve: bool = False
    ) -> None:
        """Put the staged files in the place of the folder's weights.

        Args:
            usual: given if the old side files, such as the tokenizer's, are to go too. It names
                those that are taken for them if the old manifest lists none, as in release 0.2.0.
            preserve: set aside all that go, and not only those that may be the user's work.
        """
        if self._can_resume and not all(map(self.has, manifest.files)):
            raise OSError(f"a file in {self.staged} has changed; repeat this command to mend it")
        sums = {name: checksum([read_header(self.staged / name)[0]]) for name in manifest.files}
        new = {p.name: file_checksum(p) for p in self.staged.iterdir() if p.name not in sums}
        old = self._side_files()
        if usual is None:
            leaving, listed = {*new}, None if old is None else old | new
        else:
            leaving, listed = {*new, *(usual if old is None else old)}, new
        going = [p for p in self.folder.iterdir() if p.name in leaving and not p.is_dir()]
        copies = {} if preserve else old or {}
        self._preserve([p for p in going if p.exists() and not _is_copy(p, new, copies)])
        with self.create(MANIFEST) as path:
            path.write_bytes(replace(manifest, checksums=sums, side_files=listed).encode())
        self.aside.mkdir()
        for path in *_parts_in(self.folder), *going:
            path.replace(self.aside / path.name)
        _sync(self.aside)
        for name in *sums, *sorted(new):
            (self.staged / name).replace(self.folder / name)
        _sync(self.folder)
        (self.staged / MANIFEST).replace(self.folder / MANIFEST)
        _sync(self.folder)
        shutil.rmtree(self.folder / UNFINISHED)

    def _side_files(self) -> dict[str, str] | None:
        if not (self.folder / MANIFEST).exists():
            return {}
        with suppress(ValueError):  # a damaged folder may be replaced too
            return read_manifest(self.folder).side_files
        return None

    def _home_for_replaced(self) -> Path:
        homes = (self.folder / REPLACED / str(number) for number in itertools.count(1))
        return next(home for home in homes if not home.exists())

    def set_aside(self, subfolder: Path) -> None:
        (home := self._home_for_replaced()).mkdir(parents=True)
        subfolder.replace(home / subfolder.name)

    def _preserve(self, paths: list[Path]) -> None:
        home = self._home_for_replaced()
        for path in paths:
            with _writing(home / path.name):
                home.mkdir(parents=True, exist_ok=True)
                _sync(Path(shutil.copy2(path, home)))

    def recover(self) -> None:
        """Undo a commit that was stopped. Side files are copied anew by every run."""
        for old in list(self.aside.glob("*")) if is_switching(self.folder) else ():
            old.replace(self.folder / old.name)
        shutil.rmtree(self.aside, ignore_errors=True)
        for path in {*self.staged.glob("*")} - {*_parts_in(self.staged)}:
            path.unlink()

    def has_work(self) -> bool:
        return bool(_parts_in(self.staged) or any(self.solved.glob("*")))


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
    """Lock the folder, and keep the staged files of an earlier run that had the same fingerprint.

    Solved files are named after all that they depend on, so they stay until a commit.
    """
    check_free(folder, force, option)
    created = not folder.exists()
    destination = Destination(folder, fingerprint is not None)
    (folder / UNFINISHED).mkdir(parents=True, exist_ok=True)
    with (folder / UNFINISHED / "fingerprint").open("a+b", buffering=0) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"another process is writing {folder}") from None
        destination.recover()
        lock.seek(0)
        earlier = lock.read().decode(errors="replace")
        if earlier != fingerprint:
            if not force and (
                destination.has_work() if earlier else any(destination.solved.glob("*"))
            ):
                raise FileExistsError(
                    f"{folder} holds an unfinished conversion of another source or with other "
                    f"options; repeat that command, or pass {option} to drop what no longer applies"
                )
            shutil.rmtree(destination.staged, ignore_errors=True)
            lock.truncate(0)
            with _writing(folder):
                lock.write((fingerprint or "").encode())
        for home in destination.staged, destination.solved, destination.checksums:
            home.mkdir(exist_ok=True)
        try:
            yield destination
        except (ValueError, TypeError):
            if fingerprint is None:
                shutil.rmtree(destination.staged)
            if not destination.has_work():  # bad input, and nothing to resume
                shutil.rmtree(folder / UNFINISHED)
                if created:
                    folder.rmdir()
            raise


def _is_copy(path: Path, *listings: dict[str, str]) -> bool:
    return file_checksum(path) in (listing.get(path.name) for listing in listings)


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
