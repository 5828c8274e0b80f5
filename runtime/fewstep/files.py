"""Hashing and atomic writing."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

from fewstep.errors import FewstepError

_PARTIAL = ".fewstep-partial"


def digest_of(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` if the block succeeds."""
    temporary = path.with_name(f".{secrets.token_hex(4)}.partial{path.suffix}")
    try:
        yield temporary
        with temporary.open("rb+") as stream:
            os.fsync(stream.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def new_directory(path: Path) -> Iterator[Path]:
    """Yield a hidden folder that becomes `path` if the block succeeds. Nothing may be at `path` yet."""
    from filelock import FileLock, Timeout

    path = path.resolve()
    if path.exists() and (not path.is_dir() or any(child.name != _PARTIAL for child in path.iterdir())):
        raise FewstepError(f"{path} already exists, and nothing is overwritten. Name a new folder, or delete that one.")
    # An existing empty folder may be a mount point or someone's working directory, so it is filled, not replaced.
    in_place = path.exists()
    partial = path / _PARTIAL if in_place else path.with_name(f".{path.name}{_PARTIAL}")
    partial.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(partial / "lock", blocking=False):
            staged = partial / "staged"
            shutil.rmtree(staged, ignore_errors=True)  # left by a run that was killed
            staged.mkdir()
            try:
                yield staged
                if in_place:
                    for child in sorted(staged.iterdir(), key=Path.is_file):  # the manifest last
                        child.rename(path / child.name)
                else:
                    staged.rename(path)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except Timeout:
        raise FewstepError(f"Another command is writing {path}. Wait for it, or name another folder.") from None


def require_disk_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise FewstepError(
            f"{folder} has {free / 1e9:.2f} GB free and this needs {needed / 1e9:.2f} GB. "
            "Free some space or use another disk."
        )
