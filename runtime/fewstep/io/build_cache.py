"""Large files that are slow to make, such as engines, kept for every bundle of this user. Losing them only costs time.

An entry is a folder of files. Its record is written last, so that one which a killed process left is never served.
"""

import math
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash
from filelock import FileLock

from fewstep.errors import FewstepError
from fewstep.io.caches import cache_path
from fewstep.io.files import digest_of
from fewstep.io.storage import link_or_copy
from fewstep.version import __version__

LIMIT_VARIABLE = "FEWSTEP_CACHE_GB"
# Enough for all that `optimize` makes of FLUX.1, the largest model, so that its next fine-tune still finds T5's files.
DEFAULT_GB = 64
_RECORD = "record.json"


class Made[T](NamedTuple):
    record: T
    cached: bool


class _Entry(msgspec.Struct):
    digests: list[str]
    record: msgspec.Raw


def made_once[T](key: object, paths: Sequence[Path], make: Callable[[], T], kind: type[T], *, link: bool) -> Made[T]:
    """Fill `paths` from the cache, or else call `make`, which writes them and returns a record of type `kind`.

    `key` is all that decides the files. With `link` they share their disk with the cache, so nothing may change them.
    """
    limit, folder = _limit(), _folder(key)
    if not limit:
        return Made(make(), cached=False)
    place = link_or_copy if link else shutil.copyfile
    with ExitStack() as stack:
        with suppress(OSError):  # a server's home is often read-only
            stack.enter_context(_lock(folder.name[:3]))  # whoever wants the same files waits for these
        with suppress(OSError, ValueError, msgspec.DecodeError):
            return Made(_take(folder, paths, kind, place), cached=True)
        for path in paths:
            path.unlink(missing_ok=True)
        record = make()
        with suppress(OSError):
            _put(folder, paths, record, place, limit)
    return Made(record, cached=False)


def forget(key: object) -> None:
    shutil.rmtree(_folder(key), ignore_errors=True)


def _limit() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_GB)
    with suppress(ValueError):
        if 0 <= (gigabytes := float(text)) < math.inf:
            return gigabytes * 1e9
    raise FewstepError(f"{LIMIT_VARIABLE} is {text!r}; it must be a number of gigabytes, or 0 for no cache.")


def _folder(key: object) -> Path:
    encoded = msgspec.json.encode([__version__, key], order="sorted")
    return cache_path("builds") / xxhash.xxh3_128_hexdigest(encoded)


def _lock(name: str) -> FileLock:
    """Lock files cannot safely be deleted, so entries share a fixed number of them."""
    (folder := cache_path("locks")).mkdir(parents=True, exist_ok=True)
    return FileLock(folder / name)


def _take[T](folder: Path, paths: Sequence[Path], kind: type[T], place: Callable[[Path, Path], object]) -> T:
    entry = msgspec.json.decode((folder / _RECORD).read_bytes(), type=_Entry)
    for at, (path, digest) in enumerate(zip(paths, entry.digests, strict=True)):
        place(folder / str(at), path)
        if digest_of(path) != digest:
            raise ValueError(f"{folder} is damaged")
    with suppress(OSError):
        os.utime(folder / _RECORD)
    return msgspec.json.decode(entry.record, type=kind)


def _put[T](
    folder: Path, paths: Sequence[Path], record: T, place: Callable[[Path, Path], object], limit: float
) -> None:
    entry = _Entry(list(map(digest_of, paths)), msgspec.Raw(msgspec.json.encode(record)))
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # engines are native code
    with _lock("all"):
        shutil.rmtree(folder, ignore_errors=True)
        if _evict_for(folder.parent, sum(path.stat().st_size for path in paths), limit):
            folder.mkdir()
            for at, path in enumerate(paths):
                place(path, folder / str(at))
            (folder / _RECORD).write_bytes(msgspec.json.encode(entry))


def _evict_for(root: Path, needed: int, limit: float) -> bool:
    """Delete unfinished entries and then the least recently used, and return whether `needed` bytes now fit.

    The cache leaves half of the disk's free space to others.
    """
    entries = []
    for folder in root.iterdir():
        try:
            used = (folder / _RECORD).stat().st_mtime_ns
            entries.append((used, sum(path.stat().st_size for path in folder.iterdir()), folder))
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)
    held = sum(size for _, size, _ in entries)
    limit = min(limit, (shutil.disk_usage(root).free + held) / 2)
    fits = needed <= limit
    for _, size, folder in sorted(entries):
        if held + needed * fits > limit:
            shutil.rmtree(folder, ignore_errors=True)
            held -= size
    return fits
