"""Finds a model's tokenizer and settings, in a folder or on the Hugging Face hub."""

import asyncio
import json
import re
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from logparity_adapters.tokenizing import gguf, tekken
from logparity_contract.entries import Json
from logparity_contract.errors import NoTokenizer

_TOKENIZERS = ("tokenizer.json", "tokenizer.model", tekken.FILE_NAME, "tiktoken.model")
_OTHER_TOKENIZERS = ("*.tiktoken", "*.gguf")  # only a folder can be searched for these
_TEMPLATE = "chat_template.jinja"
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "config.json", "generation_config.json", _TEMPLATE)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_CACHE_PATH = re.compile(r"models--([\w.]+(?:-[\w.]+)*)--([\w.-]+)/snapshots/(\w+)")
_PATIENCE_SECONDS = 10
_REMEDY = "Pass --tokenizer with the model's name on the hub, a folder that holds its tokenizer, or its GGUF file."


@dataclass(frozen=True, slots=True)
class ModelFiles:
    """The settings beside a tokenizer, or those inside a GGUF file."""

    source: str
    _tokenizer: Json
    _model: Json
    _generation: Json | None

    def tokenizer_config(self) -> Json:
        return self._tokenizer

    def model_config(self) -> Json:
        return self._model

    def generation_config(self) -> Json | None:
        """None where it cannot be known."""
        return self._generation


@dataclass(frozen=True, slots=True)
class Found:
    source: str
    tokenizer: Path


_SEARCHES: dict[tuple[str, ...], Future[Found]] = {}


async def find_tokenizer(sources: Sequence[str]) -> Found:
    """The first of `sources` that has one. They come from the operator or the upstream, never a caller.

    A search that takes long goes on alone, and the next call for the same sources joins it.
    """
    key = tuple(dict.fromkeys(sources))
    if (search := _SEARCHES.get(key)) is None:
        search = _SEARCHES[key] = Future()
        search.set_running_or_notify_cancel()  # so that no waiter can cancel it
        # An executor's thread would keep the process from ending while the hub hangs.
        threading.Thread(target=_search_into, args=(search, key), name="logparity-files", daemon=True).start()
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):  # `wait_for` loses a cancellation that comes with the result
            return await asyncio.wrap_future(search)
    except TimeoutError:
        raise NoTokenizer(
            f"The tokenizer of {key[0]!r} is still being fetched. {_REMEDY}", is_on_its_way=True
        ) from None
    finally:
        if search.done():
            _SEARCHES.pop(key, None)


def settings_beside(found: Found) -> ModelFiles:
    folder = found.tokenizer.parent
    tokenizer = _read_json(folder / "special_tokens_map.json") | _read_json(folder / "tokenizer_config.json")
    if found.tokenizer.name == tekken.FILE_NAME:
        tokenizer = tekken.SPECIAL_ROLES | tokenizer
    if (template := folder / _TEMPLATE).is_file():
        tokenizer["chat_template"] = template.read_text("utf-8")
    model, generation = _read_json(folder / "config.json"), _read_json(folder / "generation_config.json")
    model |= model.get("text_config") or {}
    # Beside a bare tokenizer, a missing file says nothing.
    return ModelFiles(found.source, tokenizer, model, generation if generation or model else None)


def settings_inside(found: Found, metadata: Json) -> ModelFiles:
    """A GGUF file's neighbours may be other models'."""
    own = gguf.tokenizer_part(metadata)
    tokenizer = gguf.special_roles(own) | {"chat_template": metadata.get("tokenizer.chat_template")}
    model = {
        "vocab_size": len(own["tokens"]),
        "max_position_embeddings": metadata.get(f"{metadata.get('general.architecture')}.context_length"),
        "eos_token_id": [own[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in own],
    }
    return ModelFiles(found.source, tokenizer, model, None)


def unreadable(found: Found, error: Exception) -> NoTokenizer:
    reason = getattr(error, "strerror", None) or str(error)[:200]
    return NoTokenizer(f"Cannot read the tokenizer of {found.source!r} ({found.tokenizer.name}: {reason}). {_REMEDY}")


def public_name(source: str) -> str:
    """A model's name without the folders that lead to it."""
    if cached := _HUB_CACHE_PATH.search(source):
        return f"{cached[1]}/{cached[2]}"
    return source if _HUB_NAME.fullmatch(source) else Path(source).name


def _search_into(search: Future[Found], sources: Sequence[str]) -> None:
    try:
        search.set_result(_search(sources))
    except Exception as error:
        search.set_exception(error)


def _search(sources: Sequence[str]) -> Found:
    problems = []
    for source in sources:
        try:
            return Found(source, _locate(source))
        except OSError as error:
            problems.append(f"{source!r}: {error.strerror or error}")
            if isinstance(error, ConnectionError):  # it may well have one, and the next source is a worse guess
                break
    raise NoTokenizer(f"Found no tokenizer ({'; '.join(problems)}). {_REMEDY}")


def _locate(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        return _in_folder(path)
    if cached := _HUB_CACHE_PATH.search(source):
        repository, revision = f"{cached[1]}/{cached[2]}", cached[3]
    elif _HUB_NAME.fullmatch(source):
        repository, revision = source, "main"
    else:
        raise FileNotFoundError("no such file or folder here")
    from logparity_adapters.tokenizing import hub  # slow to import, and a sidecar with a folder never needs it

    return hub.fetch(repository, revision, _TOKENIZERS, _SETTINGS)


def _in_folder(folder: Path) -> Path:
    for pattern in (*_TOKENIZERS, *_OTHER_TOKENIZERS):
        # The first of a GGUF model's parts has the metadata, and its image encoder has no tokenizer.
        for path in sorted(folder.glob(pattern)):
            if path.is_file() and "mmproj" not in path.name:
                return path
    raise FileNotFoundError(f"it has no readable {', '.join((*_TOKENIZERS, *_OTHER_TOKENIZERS))}")


def _read_json(path: Path) -> Json:
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"the {path.name} beside it is unreadable, or not a JSON object") from error
