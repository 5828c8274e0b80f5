"""One commit of a repository on the Hugging Face Hub, whose files are downloaded as they are asked for."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self

from fewstep.errors import FewstepError
from fewstep.io.storage import link_or_copy, temporary_beside, writing
from fewstep.io.tensor_files import PICKLES

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w.-]*))?(?:/(.+?))?/?")
# In a repository's folder of the Hub's cache, so that they are deleted with it.
_PLAIN_FILES = "fewstep"


class HubId(NamedTuple):
    """`owner/name`, with an optional `@revision` and then an optional `/folder` or `/file`."""

    repository: str
    revision: str | None
    inside: str

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = _HUB_ID.fullmatch(text)
        if not match or match[1].endswith((".safetensors", ".gguf", *PICKLES)):
            return None
        return cls(match[1], match[2], match[3] or "")

    @property
    def owner(self) -> str:
        return self.repository.partition("/")[0]

    def __str__(self) -> str:
        return self.repository + f"@{self.revision}" * bool(self.revision) + f"/{self.inside}" * bool(self.inside)


class Snapshot:
    """The revision is settled once, so that a push meanwhile cannot mix two versions. Failures raise `error`."""

    def __init__(self, hub_id: HubId, error: type[FewstepError]) -> None:
        import huggingface_hub

        self.id, self._error = hub_id, error
        with self._asking():
            self.commit: str = huggingface_hub.resolve_revision(hub_id.repository, revision=hub_id.revision).resolved

    def files(self) -> list[str]:
        """List the whole repository, or offline what has been downloaded."""
        import huggingface_hub

        repository = self.id.repository
        with self._asking():
            if not huggingface_hub.is_offline_mode():
                listed = huggingface_hub.model_info(repository, revision=self.commit).siblings
                return [file.rfilename for file in listed or ()]
            cached = Path(
                huggingface_hub.snapshot_download(
                    repository, revision=self.commit, ignore_patterns="*", local_files_only=True
                )
            )
            return [path.relative_to(cached).as_posix() for path in cached.rglob("*") if path.is_file()]

    def fetch(self, name: str) -> Path:
        import huggingface_hub

        if name.startswith("/") or "\\" in name or ".." in PurePosixPath(name).parts:
            raise self._error(f"{name!r} leads outside {self.id.repository}. Use another repository.")
        with self._asking(f"its {name}"):
            return Path(huggingface_hub.hf_hub_download(self.id.repository, name, revision=self.commit))

    def fetch_plain(self, name: str) -> Path:
        """Return a file under its own name that is no symbolic link, as ONNX Runtime requires of weights."""
        if not (link := self.fetch(name)).is_symlink():
            return link
        repository, blob = link.parents[len(PurePosixPath(name).parts) + 1], link.readlink().name
        plain = repository / _PLAIN_FILES / blob / link.name
        if not (plain.exists() and _is_current(plain, link)):
            with writing(plain):
                for folder in repository.glob(f"{_PLAIN_FILES}/*"):
                    if not (repository / "blobs" / folder.name).exists():  # its revision has been deleted
                        shutil.rmtree(folder, ignore_errors=True)
                plain.parent.mkdir(parents=True, exist_ok=True)
                with temporary_beside(plain) as temporary:
                    link_or_copy(link.resolve(), temporary)
                    temporary.replace(plain)
        return plain

    @contextmanager
    def _asking(self, what: str = "it") -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the Hub client lets its HTTP library's errors through
            cause = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
            raise self._error(
                f"{self.id} is not a path here, and the Hub did not serve {what} ({cause}). Check the name "
                "and the network; for a gated model, accept its licence and run `hf auth login`. "
                "With no network, HF_HUB_OFFLINE=1 uses what has been downloaded."
            ) from error


def _is_current(copy: Path, original: Path) -> bool:
    """A file that was downloaded again is newer than any copy of the old one."""
    return copy.stat().st_mtime_ns >= original.stat().st_mtime_ns
