"""A bundle on disk: opening it, checking its files and adding to it."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from fewstep.errors import BundleError
from fewstep.files import digest_of, replacing
from fewstep.manifest import FORMAT_VERSION, File, Graph, Manifest, files_in

MANIFEST = "manifest.json"
DERIVED = "derived"
# Locked while its folder is being written. Only folders that have one are ever deleted.
OWNER = ".fewstep"
_RESTORE = "Copy the bundle again, or make it again with `fewstep export`."


class Bundle:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(root).expanduser().resolve()
        self.manifest = _read_manifest(self.root)
        self._checked: set[File] = set()

    @property
    def precisions(self) -> list[str]:
        """The precisions that can be run. The first is the default."""
        return [self.manifest.packed] if self.manifest.packed else [self.manifest.precision, *self.manifest.variants]

    def graphs(self, precision: str | None = None) -> dict[str, Graph]:
        """Return the graphs that run the model at a precision; by default, the one it was exported in."""
        precision = precision or self.precisions[0]
        if precision not in self.precisions:
            command = "calibrate" if precision in ("int8", "fp8") else "export"
            raise BundleError(
                f"{self.root} has no precision {precision!r}; it has {', '.join(self.precisions)}. "
                f"Use one of those, or make another with `fewstep {command} --precision`."
            )
        if precision == self.manifest.precision:
            return dict(self.manifest.graphs)
        return self.manifest.graphs | self.manifest.variants[precision].graphs

    def path(self, file: File) -> Path:
        """Return where a file is, having checked that it is inside the bundle and unchanged."""
        path = (self.root / file.path.replace("\0", "")).resolve()
        if not path.is_relative_to(self.root):
            raise BundleError(f"{file.path!r} leads outside {self.root}, and a bundle holds all its files. {_RESTORE}")
        if file not in self._checked:
            if not path.is_file():
                raise BundleError(f"{path} is missing. {_RESTORE}")
            if (size := path.stat().st_size) != file.size:
                raise BundleError(f"{path} has {size:,} bytes and should have {file.size:,}. {_RESTORE}")
            if digest_of(path) != file.digest:
                raise BundleError(f"{path} does not match its checksum. {_RESTORE}")
            self._checked.add(file)
        return path

    def graph_path(self, graph: Graph) -> Path:
        """Return where a graph is, having checked its weights too."""
        self.require_graphs()
        if graph.weights:
            self.path(graph.weights)
        return self.path(graph.model)

    def require_graphs(self) -> None:
        if self.manifest.packed:
            raise BundleError(
                f"{self.root} is packed: it has TensorRT engines and no ONNX graphs. "
                "Use the tensorrt back end on a GPU, or the bundle that it was packed from."
            )

    @contextmanager
    def new_folder(self, label: str) -> Iterator[Path]:
        """Yield an empty folder for derived files. It is deleted afterwards unless `update` has recorded one."""
        from filelock import FileLock

        folder = self.root / DERIVED / f"{label}-{secrets.token_hex(4)}"
        owner = FileLock(folder / OWNER)
        with self._locked():
            self._sweep()
            folder.mkdir(parents=True)
            owner.acquire()
        try:
            yield folder
        finally:
            with self._locked():
                owner.release()
                (folder / OWNER).touch()
                self._sweep()

    def update(self, edit: Callable[[Manifest], Manifest]) -> None:
        """Apply `edit` to the newest manifest, atomically, and delete the derived files that it dropped."""
        with self._locked():
            self.manifest = edit(_read_manifest(self.root))
            write_manifest(self.root, self.manifest)
            self._sweep()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        from filelock import FileLock  # imports asyncio, which a reader of bundles need not wait for

        with FileLock(self.root / ".lock"):
            yield

    def _sweep(self) -> None:
        from filelock import FileLock, Timeout

        used = {parent for file in files_in(_read_manifest(self.root)) for parent in (self.root / file.path).parents}
        for owner in list(self.root.glob(f"{DERIVED}/*/{OWNER}")):
            if owner.parent not in used and owner.parent.resolve() == owner.parent:
                with suppress(Timeout), FileLock(owner, blocking=False):
                    shutil.rmtree(owner.parent, ignore_errors=True)


def describe_file(root: Path, path: Path) -> File:
    """Return the manifest's record of a finished file in the bundle at `root`."""
    return File(path.relative_to(root).as_posix(), path.stat().st_size, digest_of(path))


def write_manifest(root: Path, manifest: Manifest) -> None:
    with replacing(root / MANIFEST) as temporary:
        temporary.write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")


class _Header(msgspec.Struct):
    format_version: int


def _read_manifest(root: Path) -> Manifest:
    path = root / MANIFEST
    if not path.is_file():
        found = "is a diffusers checkpoint, not" if (root / "model_index.json").exists() else "is not"
        raise BundleError(
            f"{root} {found} a bundle: it has no {MANIFEST}. Make one with `fewstep export MODEL BUNDLE`."
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
        version = msgspec.json.decode(text, type=_Header).format_version
        if version > FORMAT_VERSION:
            raise BundleError(
                f"{root} has format version {version}, and this fewstep reads up to {FORMAT_VERSION}. Upgrade fewstep."
            )
        return msgspec.json.decode(text, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError, OSError) as error:
        raise BundleError(f"{path} cannot be read: {error}. {_RESTORE}") from error
