"""A diffusers checkpoint, in a folder or on the Hub. Only the files that are asked for are downloaded."""

import json
import re
from pathlib import Path
from typing import Any

from fewstep.errors import CheckpointError
from fewstep_export.configs import C, parse_config
from fewstep_export.weights import Weights

INDEX = "model_index.json"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_VOCABULARIES = ("vocab.json", "merges.txt", "spiece.model")


class Checkpoint:
    def __init__(self, model: str, *, prefer_fp16: bool, variant: str | None = None) -> None:
        self.name = model
        self._folder = Path(model).expanduser()
        self._variants = [variant] if variant else ["fp16", None] if prefer_fp16 else [None, "fp16"]
        if self._folder.is_dir():
            self._on_hub = False
            files = [*self._folder.glob("*"), *self._folder.glob("*/*")]
            self._files = {path.relative_to(self._folder).as_posix() for path in files}
        elif re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model) and not self._folder.exists():
            self._on_hub = True
            self._files = self._list_hub()
        else:
            raise CheckpointError(f"{model} is not a folder or a Hub id (owner/name). Give a diffusers checkpoint.")

    def has(self, component: str) -> bool:
        """Whether the checkpoint's index names a component."""
        entry = self.json(INDEX).get(component)
        return isinstance(entry, list) and None not in entry

    def json(self, name: str) -> dict[str, Any]:
        try:
            values = json.loads(self._fetch(name).read_bytes())
        except ValueError as error:
            raise CheckpointError(f"{name} in {self.name} is not valid JSON: {error}. Download it again.") from error
        if not isinstance(values, dict):
            raise CheckpointError(f"{name} in {self.name} is not a JSON object. Download it again.")
        return values

    def config(self, component: str, kind: type[C], file: str = "config.json") -> C:
        return parse_config(f"{component}/{file}", self.json(f"{component}/{file}"), kind)

    def weights(self, component: str) -> Weights:
        for variant in self._variants:
            suffix = f".{variant}" if variant else ""
            for stem in (f"{component}/diffusion_pytorch_model", f"{component}/model"):
                for index in (f"{stem}.safetensors.index{suffix}.json", f"{stem}{suffix}.safetensors.index.json"):
                    if index in self._files:
                        shards = sorted({str(shard) for shard in self.json(index).get("weight_map", {}).values()})
                        return Weights(component, [self._fetch(f"{component}/{shard}") for shard in shards])
                if f"{stem}{suffix}.safetensors" in self._files:
                    return Weights(component, [self._fetch(f"{stem}{suffix}.safetensors")])
        found = sorted(name for name in self._files if name.startswith(f"{component}/"))
        raise CheckpointError(
            f"{self.name} has no safetensors weights for {component}; it has {', '.join(found) or 'no such folder'}. "
            "Name a variant with --variant, or save the model with `save_pretrained`. Pickles are never opened."
        )

    def tokenizer_folder(self, component: str) -> Path:
        for name in (*_TOKENIZER_FILES, *_VOCABULARIES):
            if f"{component}/{name}" in self._files:
                self._fetch(f"{component}/{name}")
        if not any(f"{component}/{name}" in self._files for name in ("tokenizer.json", *_VOCABULARIES)):
            raise CheckpointError(f"{self.name} has no vocabulary in {component}. Download it again.")
        return self._fetch(f"{component}/tokenizer_config.json").parent

    def _fetch(self, name: str) -> Path:
        # Only listed files are opened, so a shard index cannot lead outside the checkpoint.
        if name not in self._files:
            raise CheckpointError(f"{self.name} has no {name}. Give a whole diffusers checkpoint.")
        if not self._on_hub:
            return self._folder / name
        import huggingface_hub

        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name))
        except Exception as error:  # the Hub client lets its HTTP library's errors through
            raise self._hub_error(error) from error

    def _list_hub(self) -> set[str]:
        import huggingface_hub

        try:
            if huggingface_hub.is_offline_mode():
                cached = Path(huggingface_hub.hf_hub_download(self.name, INDEX)).parent
                return {path.relative_to(cached).as_posix() for path in cached.rglob("*")}
            return {file.rfilename for file in huggingface_hub.model_info(self.name).siblings or ()}
        except Exception as error:
            raise self._hub_error(error) from error

    def _hub_error(self, error: Exception) -> CheckpointError:
        return CheckpointError(
            f"{self.name} is not a folder here, and the Hub did not serve it ({type(error).__name__}). Check the name "
            "and the network; for a gated model, accept its licence and run `hf auth login`."
        )
