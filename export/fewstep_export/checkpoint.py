"""A model to export: a diffusers checkpoint or a single file, some of whose components may come from elsewhere."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fewstep.errors import CheckpointError
from fewstep.io.repository import Repository
from fewstep.io.tensor_files import Stored
from fewstep.lora.files import T5
from fewstep.lora.kinds import Array
from fewstep.manifest.stored import MANIFEST
from fewstep_export.configs import Config, parse_config
from fewstep_export.markers import marked_scheduler
from fewstep_export.scaled_weights import require_readable_method
from fewstep_export.single_file import SingleFile
from fewstep_export.weights import Weights

INDEX = "model_index.json"
SCHEDULER_CONFIG = "scheduler_config.json"
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_STEMS = ("diffusion_pytorch_model", "model")
_VOCABULARIES = ("vocab.json", "merges.txt", "spiece.model")

Location = str | os.PathLike[str]


class Folder(NamedTuple):
    """Where a component's files are."""

    repository: Repository
    prefix: str

    def has(self, name: str) -> bool:
        return self.prefix + name in self.repository.files

    def fetch(self, name: str) -> Path:
        return self.repository.fetch(self.prefix + name)

    def json(self, name: str) -> dict[str, Any]:
        return self.repository.json(self.prefix + name)


class Checkpoint:
    """A single file has only weights, so it takes the rest from `config`: by default, the model that it derives from.

    `components` replaces components, each by its own folder or file or by that of another checkpoint.
    `embeddings` adds words to its text encoders, as `bundled_embeddings` returns them.
    """

    def __init__(
        self,
        model: str,
        *,
        prefer_fp16: bool,
        variant: str | None = None,
        config: Location | None = None,
        components: Mapping[str, Location] | None = None,
        embeddings: Mapping[str, Mapping[str, Array]] | None = None,
    ) -> None:
        self.name, self._embeddings = model, embeddings or {}
        self._variants = weight_variants(prefer_fp16, variant)
        self.base, self.file = Repository(model), None
        if self.base.file:
            self.file = SingleFile(self.base.fetch(self.base.file))
            self.base = self.file.base() if config is None else Repository(config)
            if self.base.file:
                raise CheckpointError(f"--config is the file {config}. Name a diffusers checkpoint's folder or Hub id.")
        elif config is not None:
            raise CheckpointError(f"--config is for single files, and {model} is a folder. Leave it out.")
        elif INDEX not in self.base.files and MANIFEST in self.base.files:
            raise CheckpointError(f"{model} is a bundle. Give the checkpoint that it was exported from.")
        elif INDEX not in self.base.files:
            raise CheckpointError(
                f"{model} has no {INDEX}. Give a whole diffusers checkpoint or a .safetensors or .gguf file; "
                f"for a lone component, export its base model with --component NAME={model}."
            )
        self._index = self.base.json(INDEX)
        self._folders: dict[str, Folder] = {}
        self._files: dict[str, SingleFile] = {}
        self._extensions: dict[str, tuple[dict[str, Any], dict[str, Stored]]] = {}
        self._unread = set(components or ())
        for component, location in (components or {}).items():
            self._replace(component, Repository(location))
        if variant and self.file and not self._folders:
            raise CheckpointError(f"--variant chooses among a folder's files, and {model} is one file. Leave it out.")

    def has(self, component: str) -> bool:
        """Whether the checkpoint's index names a component."""
        entry = self._index.get(component)
        return isinstance(entry, list) and bool(entry) and None not in entry

    def extend(self, component: str, options: dict[str, Any], tensors: dict[str, Stored]) -> None:
        """Give a network a layer that it lacks: the options of its config, and its weights."""
        self._extensions[component] = options, tensors

    @property
    def scheduler_class(self) -> str:
        """The one that the index names, unless a single file's markers replace it."""
        if not self.has("scheduler"):
            return "missing"
        saved = self._folder("scheduler").json(SCHEDULER_CONFIG).get("_class_name")
        marked = self.json(f"scheduler/{SCHEDULER_CONFIG}").get("_class_name")
        return str(self._index["scheduler"][-1] if marked == saved else marked)

    def json(self, name: str) -> dict[str, Any]:
        if name == INDEX:
            return self._index
        component, _, file = name.partition("/")
        values = self._folder(component).json(file)
        values.pop("quantization_config", None)  # it describes the weights' files, and `weights` reads it
        unet = self._file("unet") if self.has("unet") else None
        if unet and component == "vae":
            return values | unet.vae_options
        if unet and file == SCHEDULER_CONFIG:
            marked = unet.scheduler_options  # this refuses what no scheduler can sample
            return values if component in self._folders else marked_scheduler(str(unet.path), marked, values)
        return values | self._extensions.get(component, ({}, {}))[0]

    def config[C: Config](self, component: str, kind: type[C], file: str = "config.json") -> C:
        return parse_config(f"{component}/{file}", self.json(f"{component}/{file}"), kind)

    def weights(self, component: str) -> Weights:
        if (file := self._file(component)) is None:
            require_readable_method(f"The {component}", self._folder(component).json("config.json"))
            way_out = (
                f"Name a variant with --variant, or a .safetensors or .gguf file with --component {component}=FILE."
            )
            weights = Weights(component, weight_files(self._folder(component), component, self._variants, way_out))
        else:
            weights = file.weights(component, self.json(f"{component}/config.json"), alone=component in self._files)
        weights.add(self._extensions.get(component, ({}, {}))[1])
        weights.added_tokens = list(self.added_words(component).values())
        return weights

    def added_words(self, encoder: str) -> Mapping[str, Array]:
        """Return the words that are added to a text encoder, each with the vectors that it stands for."""
        is_t5 = self._embeddings and self.json(f"{encoder}/config.json").get("model_type") == "t5"
        return self._embeddings.get(T5 if is_t5 else encoder, {})

    def tokenizer_folder(self, component: str) -> Path:
        folder = self._folder(component)
        for name in filter(folder.has, (*_TOKENIZER_FILES, *_VOCABULARIES)):
            folder.fetch(name)
        if not any(map(folder.has, ("tokenizer.json", *_VOCABULARIES))):
            raise CheckpointError(
                f"{folder.repository.name} has no vocabulary in {component}. "
                f"Download it again, or supply one with --component {component}=FOLDER."
            )
        return folder.fetch("tokenizer_config.json").parent

    def report_unread(self) -> None:
        """Once the networks are built, refuse a given component that none of them read, and warn of a checker."""
        if self._unread:
            raise CheckpointError(f"--component gives a {min(self._unread)}, and this export reads none. Leave it out.")
        if self.has("safety_checker") and not self.file:
            logging.getLogger(__name__).warning(
                "%s has a safety checker, which is not exported: the bundle returns whatever the model draws.",
                self.name,
            )

    def _file(self, component: str) -> SingleFile | None:
        """Return the single file that holds a component's weights, if one does."""
        return self._files.get(component, None if component in self._folders else self.file)

    def _folder(self, component: str) -> Folder:
        self._unread.discard(component)
        # The first repositories of pixel-space models keep the UNet's and the scheduler's files beside the index.
        flat = (
            not any(name.startswith(f"{component}/") for name in self.base.files)
            and SCHEDULER_CONFIG in self.base.files
        )
        return self._folders.get(component, Folder(self.base, "" if flat else f"{component}/"))

    def _replace(self, component: str, repository: Repository) -> None:
        known = [name for name, entry in self._index.items() if isinstance(entry, list)]
        if component not in known:
            raise CheckpointError(f"{self.name} has no component {component!r}; it has {', '.join(known)}.")
        if repository.file and component.startswith(("tokenizer", "scheduler")):
            if repository.file not in (SCHEDULER_CONFIG, *_TOKENIZER_FILES, *_VOCABULARIES):
                raise CheckpointError(
                    f"{repository.name} is not one of diffusers' files for a {component}. Name a folder that has them."
                )
            self._folders[component] = Folder(repository, "")
        elif repository.file:
            self._files[component] = SingleFile(repository.fetch(repository.file))
            if repository.file.partition(".")[0] in _STEMS and "config.json" in repository.files:
                self._folders[component] = Folder(repository, "")  # one file of a component's own folder
        else:
            inside = any(name.startswith(f"{component}/") for name in repository.files)
            self._folders[component] = Folder(repository, f"{component}/" if inside else "")
        if component == "scheduler":
            self._index[component] = ["diffusers", str(self.json(f"scheduler/{SCHEDULER_CONFIG}").get("_class_name"))]
        elif not self.has(component):
            self._index[component] = ["", ""]


def weight_variants(prefer_fp16: bool, variant: str | None = None) -> list[str | None]:
    return [variant] if variant else ["fp16", None] if prefer_fp16 else [None, "fp16"]


def weight_files(folder: Folder, component: str, variants: Sequence[str | None], way_out: str) -> list[Path]:
    for variant in variants:
        suffix = f".{variant}" if variant else ""
        for stem in _STEMS:
            indexes = f"{stem}.safetensors.index{suffix}.json", f"{stem}{suffix}.safetensors.index.json"
            if index := next(filter(folder.has, indexes), None):
                if not isinstance(shards := folder.json(index).get("weight_map"), dict):
                    raise CheckpointError(f"{index} of {component} has no weight_map. Download it again.")
                return [folder.fetch(shard) for shard in sorted(set(map(str, shards.values())))]
            if folder.has(f"{stem}{suffix}.safetensors"):
                return [folder.fetch(f"{stem}{suffix}.safetensors")]
    found = sorted(name for name in folder.repository.files if name.startswith(folder.prefix))
    raise CheckpointError(
        f"{folder.repository.name} has no safetensors weights for {component}; "
        f"it has {', '.join(found[:8]) or 'no such folder'}. "
        f"{way_out} Pickles are never opened."
    )
