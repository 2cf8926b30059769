"""Finds a model's tokenizer and settings, in a folder or on the Hugging Face hub."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from logparity_adapters.tokenizing import tekken
from logparity_contract.entries import Json
from logparity_contract.errors import SetupError

_TOKENIZERS = ("tokenizer.json", "tokenizer.model", tekken.FILE_NAME)
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "config.json", "generation_config.json")
_TEMPLATE = "chat_template.jinja"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_CACHE_PATH = re.compile(r"models--([\w.]+(?:-[\w.]+)*)--([\w.-]+)/snapshots/(\w+)")


@dataclass(frozen=True, slots=True)
class ModelFiles:
    source: str
    tokenizer: Path

    def settings(self, name: str) -> Json | None:
        path = self.tokenizer.parent / name
        if not path.is_file():
            return None
        try:
            document = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise SetupError(f"Cannot read {name} of {self.source!r}: {error}") from error
        if not isinstance(document, dict):
            raise SetupError(f"{name} of {self.source!r} is not a JSON object.")
        return document

    def model_config(self) -> Json:
        config = self.settings("config.json") or {}
        return config | (config.get("text_config") or {})

    def generation_config(self) -> Json | None:
        """None where it cannot be known: beside a bare tokenizer, a missing file says nothing."""
        found = self.settings("generation_config.json")
        return {} if found is None and self.model_config() else found

    def tokenizer_config(self) -> Json:
        config = (self.settings("special_tokens_map.json") or {}) | (self.settings("tokenizer_config.json") or {})
        if self.tokenizer.name == tekken.FILE_NAME:
            config = tekken.SPECIAL_ROLES | config
        template = self.tokenizer.parent / _TEMPLATE
        return config | {"chat_template": template.read_text("utf-8")} if template.is_file() else config


def find_files(sources: Sequence[str]) -> ModelFiles:
    """The first of `sources` that has a tokenizer. They come from the operator or the upstream, never a caller."""
    problems = []
    for source in dict.fromkeys(sources):
        try:
            return ModelFiles(source, _locate(source))
        except FileNotFoundError as error:
            problems.append(f"{source!r}: {error}")
    raise SetupError(
        f"Found no tokenizer ({'; '.join(problems)}). Pass --tokenizer with the model's name on the hub, or with a "
        "folder that holds its tokenizer.json, tokenizer.model or tekken.json."
    )


def public_name(source: str) -> str:
    """A model's name without the folders that lead to it."""
    if cached := _HUB_CACHE_PATH.search(source):
        return f"{cached[1]}/{cached[2]}"
    return source if _HUB_NAME.fullmatch(source) else Path(source).name


def _locate(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    folder = path if path.is_dir() else _download(source)
    for name in _TOKENIZERS:
        if (folder / name).is_file():
            return folder / name
    raise FileNotFoundError(f"it has none of {', '.join(_TOKENIZERS)}")


def _download(source: str) -> Path:
    # Slow to import, and a sidecar with a folder never needs them.
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if cached := _HUB_CACHE_PATH.search(source):
        name, revision = f"{cached[1]}/{cached[2]}", cached[3]
    elif _HUB_NAME.fullmatch(source):
        name, revision = source, None
    else:
        raise FileNotFoundError("no such folder")
    wanted = [*_TOKENIZERS, *_SETTINGS, _TEMPLATE]
    try:
        with disable_progress_bars():
            found = []
            for file in wanted:  # by name, as transformers does, since a mirror may not list a repository
                try:
                    found.append(hf_hub_download(name, file, revision=revision))
                except EntryNotFoundError as error:
                    if found and getattr(getattr(error.__cause__, "response", None), "status_code", 404) != 404:
                        raise
            return Path(found[0]).parent
    except Exception as error:  # the hub client raises its own, its HTTP library's and the system's errors
        raise FileNotFoundError(f"no such folder, and the hub gave {type(error).__name__}") from error
