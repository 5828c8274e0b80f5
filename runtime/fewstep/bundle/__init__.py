"""A bundle on disk or on the Hub: opening it, checking its files and adding to it."""

import os
import secrets
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from fewstep.bundle.cleanup import DERIVED, OWNER, delete_unlisted, derived_folders, lock_folder
from fewstep.bundle.hub import open_on_hub
from fewstep.bundle.presets import without_stale_presets
from fewstep.errors import BundleError
from fewstep.io.files import digest_of, real_path, user_path
from fewstep.io.storage import flush_to_disk, remove_temporaries, require_disk_space, require_writable, writing
from fewstep.manifest import File, Graph, Manifest, files_in
from fewstep.manifest.graph_files import GraphFiles
from fewstep.manifest.stored import MANIFEST, RESTORE, path_inside, read_manifest, write_manifest

_REDERIVE = "Copy the bundle again, or repeat the `fewstep calibrate`, `tune` or `build` that made this file."


class Bundle:
    def __init__(self, location: str | os.PathLike[str], trust: str | None = None) -> None:
        """Open a folder or a Hub id. Engines from the Hub are used only if `trust` names their owner."""
        self.hub = open_on_hub(location, trust)
        # Its folder. On the Hub it has none, and this only names it in messages.
        self.root = Path(str(self.hub.id._replace(revision=None))) if self.hub else bundle_root(location)
        self.manifest = read_manifest(self.root, self.hub.fetch(MANIFEST) if self.hub else None)
        self._checked: dict[File, tuple[int, int]] = {}
        self._parsed: dict[File, Any] = {}
        self._held = ExitStack()

    @property
    def precisions(self) -> list[str]:
        """The precisions that can be run. The first is the exported one, unless the bundle is packed."""
        return [self.manifest.packed] if self.manifest.packed else [self.manifest.precision, *self.manifest.variants]

    @property
    def distrust(self) -> str | None:
        """Why the bundle's engines may not be used, if it has some that may not."""
        return self.hub.distrust if self.hub and not self.hub.trusted and self.manifest.engines else None

    def graphs(self, precision: str | None = None) -> dict[str, Graph]:
        """Return the graphs that run the model at a precision; by default, the one it was exported in."""
        precision = precision or self.precisions[0]
        if precision not in self.precisions:
            command = "calibrate" if precision in ("int8", "fp8") else "export"
            other = f"make another with `fewstep {command} --precision`"
            raise BundleError(
                f"{self.root} has no precision {precision!r}; it has {', '.join(self.precisions)}. "
                f"Use one of those, or {'the bundle that it was packed from' if self.manifest.packed else other}."
            )
        if precision == self.manifest.precision:
            return dict(self.manifest.graphs)
        return self.manifest.graphs | self.manifest.variants[precision].graphs

    def files(self, precision: str | None = None) -> GraphFiles:
        """Return what a back end needs to run the model at a precision."""
        manifest, precision = self.manifest, precision or self.precisions[0]
        graphs, packed = self.graphs(precision), manifest.packed is not None
        if packed:
            self.require_trust()
        engines = () if self.distrust else manifest.engines
        return GraphFiles(graphs, engines, precision, manifest.precision, packed, self.root, self.path)

    def path(self, file: File) -> Path:
        """Return where a file is, having checked that it is inside the bundle and unchanged. It may be downloaded."""
        if self.distrust and any(file == engine.file for engine in self.manifest.engines):
            self.require_trust()
        path = self.hub.fetch(file.path) if self.hub else path_inside(self.root, file.path)
        try:
            if (fault := self._fault(file, path)) is None:
                return path
        except OSError as error:
            raise BundleError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from error
        if self.hub:
            raise BundleError(
                f"{file.path} of {self.hub.id} {fault}. Run `{self.hub.download} --force-download`; "
                "if that does not help, its owner must upload the bundle again."
            )
        if file in files_in(self.manifest) and file not in files_in(read_manifest(self.root)):
            raise BundleError(f"{path} has been replaced by another command. Open the bundle again.")
        raise BundleError(f"{path} {fault}. {_REDERIVE if file.path.startswith(DERIVED) else RESTORE}")

    def has(self, file: File) -> bool:
        """Whether `path` can give a file."""
        try:
            self.path(file)
        except BundleError:
            return False
        return True

    def read[T](self, file: File, parse: Callable[[Path], T]) -> T:
        """Parse a small file once, and keep the result."""
        if file not in self._parsed:
            self._parsed[file] = parse(self.path(file))
        return self._parsed[file]

    def graph_path(self, graph: Graph) -> Path:
        """Return where a graph is, having checked its weights too."""
        self.require_graphs()
        if graph.weights:
            self.path(graph.weights)
        return self.path(graph.model)

    def require_graphs(self) -> None:
        if self.manifest.packed:
            raise BundleError(f"{self.root} is packed, so it has no graphs. Use the bundle that it was packed from.")

    def require_trust(self) -> None:
        if self.distrust:
            raise BundleError(self.distrust)

    def require_local(self) -> None:
        if self.hub:
            raise BundleError(
                f"{self.hub.id} is not a folder here but a bundle on the Hub, and this command writes to its bundle. "
                f"Make a copy with `{self.hub.download} --local-dir FOLDER`. A folder's engines are always trusted."
            )

    def require_writable(self) -> None:
        self.require_local()
        require_writable(self.root)
        require_writable(path_inside(self.root, DERIVED))

    def require_space(self, needed: int) -> None:
        """Refuse before long work, having deleted what killed commands left."""
        if needed:
            self.require_writable()
            with writing(self.root), self._locked():
                self._sweep()
            require_disk_space(self.root, needed)

    def hold(self) -> None:
        """Keep other commands from deleting this manifest's derived files until `release`. Some are read late."""
        weakref.finalize(self, self._held.close)
        for folder in () if self.hub else derived_folders(self.root, self.manifest):
            lock_folder(folder, self._held, shared=True)

    def release(self) -> None:
        self._held.close()

    @contextmanager
    def new_folder(self, label: str) -> Iterator[Path]:
        """Yield an empty folder for derived files. It is deleted afterwards unless `update` has recorded one."""
        from filelock import FileLock

        self.require_writable()
        folder = self.root / DERIVED / f"{label}-{secrets.token_hex(4)}"
        owner = FileLock(folder / OWNER)
        with writing(self.root):
            try:
                with self._locked():
                    self._sweep()
                    folder.mkdir(parents=True)
                    owner.acquire()
                yield folder
            finally:
                with self._locked():
                    if owner.is_locked:
                        owner.release()
                        (folder / OWNER).touch()  # on Windows, releasing deletes it
                    self._sweep()

    def update(self, edit: Callable[[Manifest], Manifest]) -> None:
        """Apply `edit` to the newest manifest, atomically, and delete the derived files that it dropped."""
        self.require_local()
        with writing(self.root), self._locked():
            earlier = read_manifest(self.root)
            manifest = without_stale_presets(earlier, edit(earlier))
            # The new files must survive a power failure, since the sweep deletes those that they replace.
            for file in set(files_in(manifest)) - set(files_in(earlier)):
                flush_to_disk(path_inside(self.root, file.path))
            write_manifest(self.root, manifest)
            self.manifest = manifest
            self._sweep()

    def _fault(self, file: File, path: Path) -> str | None:
        if not path.is_file():
            return "is missing"
        status = path.stat()
        if status.st_size != file.size:
            return f"has {status.st_size:,} bytes and should have {file.size:,}"
        version = status.st_ino, status.st_mtime_ns
        if self._checked.get(file) != version and digest_of(path) != file.digest:
            return "does not match its checksum"
        self._checked[file] = version
        return None

    @contextmanager
    def _locked(self) -> Iterator[None]:
        from filelock import FileLock  # imports asyncio, which a reader of bundles need not wait for

        with FileLock(self.root / ".lock"):
            yield

    def _sweep(self) -> None:
        remove_temporaries(self.root)
        delete_unlisted(self.root, read_manifest(self.root))


def bundle_root(location: str | os.PathLike[str]) -> Path:
    root = real_path(user_path(location))
    if os.fsencode(root) != str(root).encode(errors="replace"):
        raise BundleError(
            f"The back ends open only UTF-8 paths, and {str(root)!a} is not one here. "
            "Use another name, or a UTF-8 locale."
        )
    return root


def describe_file(root: Path, path: Path) -> File:
    """Return the manifest's record of a finished file in the bundle at `root`."""
    return File(path.relative_to(root).as_posix(), path.stat().st_size, digest_of(path))
