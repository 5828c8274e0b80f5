"""Files that a user names by a path or by a Hub id. Only those that are asked for are downloaded."""

import json
import os
from pathlib import Path
from typing import Any

from fewstep.errors import CheckpointError, brief
from fewstep.io.files import user_path
from fewstep.io.hub import HubId, Snapshot

_MEND = "Correct it, or download it again."


class Repository:
    """A folder or a file here, or one that a `HubId` names."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        if not isinstance(location, str | os.PathLike):
            raise CheckpointError(f"{brief(location)} is not a path or a Hub id (owner/name). Give one of those.")
        self.name = os.fspath(location)
        self.hub: Snapshot | None = None
        path = user_path(location)
        if path.exists() and self.name:
            self.file = None if path.is_dir() else path.name  # the file that the location names, if it names one
            self._folder = path.parent if self.file else path
            found = [*self._folder.glob("*"), *([] if self.file else self._folder.glob("*/*"))]
            self.files = {file.relative_to(self._folder).as_posix() for file in found}
        elif hub_id := HubId.parse(self.name):
            self.hub, inside = Snapshot(hub_id, CheckpointError), Path(hub_id.inside)
            listed = [Path(file) for file in self.hub.files()]
            self.file = inside.name if inside in listed else None
            self._folder = inside.parent if self.file else inside
            self.files = {f.relative_to(self._folder).as_posix() for f in listed if f.is_relative_to(self._folder)}
            if not self.files:
                raise CheckpointError(f"{hub_id.repository} on the Hub has no file or folder {inside}. Check the name.")
        else:
            raise CheckpointError(f"{self.name!r} is not a file, a folder or a Hub id (owner/name). Check the path.")

    def fetch(self, name: str) -> Path:
        # Only listed files are opened, so a shard index cannot lead outside.
        if name not in self.files:
            raise CheckpointError(f"{self.name} has no {name}. Give a whole diffusers checkpoint.")
        return self.hub.fetch((self._folder / name).as_posix()) if self.hub else self._folder / name

    def json(self, name: str) -> dict[str, Any]:
        try:
            values = json.loads(self.fetch(name).read_bytes())
        except OSError as error:
            raise CheckpointError(f"{name} in {self.name} cannot be read: {error.strerror}. {_MEND}") from error
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{name} in {self.name} is not valid JSON: {error}. {_MEND}") from error
        if not isinstance(values, dict):
            raise CheckpointError(f"{name} in {self.name} is not a JSON object. Download it again.")
        return values
