"""Brings a tokenizer's files from the Hugging Face hub into its cache.

They are fetched by name, since a mirror may not list a repository. A file counts as absent only once the hub has said
so: taking an outage for that would lose a chat template or an end token in silence.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils.tqdm import disable_progress_bars

_ANSWER_SECONDS = 5
_DENIED = (
    "no such folder, and on the hub it is gated, private or unknown. For a gated or private repository, set HF_TOKEN "
    "to a token that may read it"
)


def fetch(repository: str, revision: str, tokenizers: Sequence[str], settings: Sequence[str]) -> Path:
    """The first of `tokenizers` that the repository has, with those of `settings` that it has beside it.

    Raises `FileNotFoundError` if the hub does not give it, and `ConnectionError` if the hub fails.
    """
    try:
        return _download(repository, revision, tokenizers, settings)
    except HFValidationError:
        raise FileNotFoundError("no such folder") from None
    except Exception as error:  # the hub client raises its own, its HTTP library's and the system's errors
        cached = _first_cached(repository, revision, tokenizers)
        if cached is None:
            raise _explained(error) from error
        unknown = [name for name in settings if try_to_load_from_cache(repository, name, revision=revision) is None]
        if unknown and not constants.HF_HUB_OFFLINE:
            advice = f"The cache lacks {', '.join(unknown)}; HF_HUB_OFFLINE=1 takes it as it is"
            raise ConnectionError(f"{_explained(error)}. {advice}") from error
        return cached


def _download(repository: str, revision: str, tokenizers: Sequence[str], settings: Sequence[str]) -> Path:
    chosen = next((name for name in tokenizers if _exists(repository, name, revision)), None)
    if chosen is None:
        raise FileNotFoundError(f"no such folder, and the hub has none of {', '.join(tokenizers)} under that name")
    with disable_progress_bars():
        tokenizer = Path(hf_hub_download(repository, chosen, revision=revision))
        commit = tokenizer.parent.name  # a branch may move between two files
        for name in settings:
            if try_to_load_from_cache(repository, name, revision=commit) is not None:
                continue
            if _exists(repository, name, commit):
                hf_hub_download(repository, name, revision=commit)
            else:
                _note_absence(tokenizer.parent, name)
    return tokenizer


def _exists(repository: str, name: str, revision: str) -> bool:
    """A download would try a dead hub for minutes, and has one error for an outage and for a mirror's plain 404."""
    try:
        get_hf_file_metadata(hf_hub_url(repository, name, revision=revision), timeout=_ANSWER_SECONDS)
    except HfHubHTTPError as error:
        if error.response.status_code != 404 or isinstance(error, RepositoryNotFoundError | RevisionNotFoundError):
            raise
        return False
    return True


def _note_absence(snapshot: Path, name: str) -> None:
    """In the cache's own way, so that the next outage finds it complete."""
    note = snapshot.parents[1] / ".no_exist" / snapshot.name / name
    with suppress(OSError):  # it may be read-only
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()


def _first_cached(repository: str, revision: str, names: Sequence[str]) -> Path | None:
    found = (try_to_load_from_cache(repository, name, revision=revision) for name in names)
    return next((Path(path) for path in found if isinstance(path, str)), None)


def _explained(error: Exception) -> OSError:
    """The client's own messages hold URLs and request ids, which are not for callers and differ every time."""
    if type(error) is FileNotFoundError:
        return error
    if constants.HF_HUB_OFFLINE:
        return FileNotFoundError("no such folder, it is not in the hub's cache, and HF_HUB_OFFLINE is set")
    if isinstance(error, HfHubHTTPError):
        status = error.response.status_code
        if status in (401, 403, 404):
            return FileNotFoundError(_DENIED)
        return ConnectionError(f"no such folder, and the hub answers with status {status}")
    reason = getattr(error, "strerror", None) or type(error).__name__
    return ConnectionError(f"no such folder, and fetching it from the hub failed ({reason})")
