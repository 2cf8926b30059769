"""The pictures that a row names: a URL, which is passed on and never fetched, or a file, which is sent in the request.

Data may come from anyone. So a file is sent only if it is a picture, and lies in a folder that the user has named.
"""

import base64
import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from unicodedata import normalize

from logparity._datasets.fields import BadRow
from logparity_contract.entries import Json

MAX_BYTES = 20 * 2**20
_PASSED_ON = re.compile(r"https?://|data:", re.IGNORECASE)
_OTHER_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)  # `file://` would name a file of the server's
_SIGNATURES = {
    "png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "jpeg": re.compile(rb"\xff\xd8\xff"),
    "gif": re.compile(rb"GIF8[79]a"),
    "webp": re.compile(rb"RIFF.{4}WEBP", re.DOTALL),
    "bmp": re.compile(rb"BM.{4}\0\0\0\0", re.DOTALL),
}


class BadPicture(BadRow):
    pass


def with_images(text: str, images: Sequence[str]) -> str | list[Json]:
    """A message's content. Its images are still as the row names them; one that is blank is left out."""
    parts = [{"type": "image_url", "image_url": {"url": image.strip()}} for image in images if image.strip()]
    return [*parts, {"type": "text", "text": text}] if parts else text


def images_in(body: Json) -> list[str]:
    contents = [message["content"] for message in body.get("messages", ()) if isinstance(message["content"], list)]
    return [part["image_url"]["url"] for content in contents for part in content if "image_url" in part]


@dataclass(frozen=True, slots=True, kw_only=True)
class Pictures:
    start: Path = Path()  # of relative paths
    root: Path | None = None  # files must lie under it; without one, none is sent
    remedy: str = "name the folder that holds the pictures with --image-root"

    def attached(self, bodies: Sequence[Json]) -> tuple[list[Json], str | None]:
        """The requests with each file's content in place of its path, and the digest of those files, if any."""
        files = self._files(bodies)
        urls = {name: _data_url(name, file) for name, file in files.items()}
        return [_with_urls(body, urls) if images_in(body) else body for body in bodies], _digest(files)

    def digest(self, bodies: Sequence[Json]) -> str | None:
        return _digest(self._files(bodies))

    def _files(self, bodies: Sequence[Json]) -> dict[str, bytes]:
        names = dict.fromkeys(name for body in bodies for name in images_in(body))
        return {name: self._file(name) for name in names if not _PASSED_ON.match(name)}

    def _file(self, name: str) -> bytes:
        if _OTHER_URL.match(name):
            raise BadPicture(f"its picture {name[:80]!r} is not a path, or a URL with http, https or data")
        try:
            return self._read(name)
        except (OSError, ValueError) as error:
            raise BadPicture(f"its picture {name[:80]!r} cannot be read: {getattr(error, 'strerror', error)}") from None

    def _read(self, name: str) -> bytes:
        # Tables from Windows have backslashes in their paths, and macOS spells an accent as a character of its own.
        slashed = name.replace("\\", "/")
        spellings = [self.start / one for one in (slashed, normalize("NFC", slashed), normalize("NFD", slashed))]
        path = Path(os.path.realpath(next(filter(os.path.exists, spellings), spellings[0])))  # so no link leads out
        if self.root is None or not path.is_relative_to(os.path.realpath(self.root)):
            where = "a local file" if self.root is None else f"outside {os.path.abspath(self.root)}"
            raise BadPicture(f"its picture {name[:80]!r} is {where}; {self.remedy}")
        if path.stat().st_size > MAX_BYTES:
            raise BadPicture(f"its picture {name!r} is larger than {MAX_BYTES // 2**20} MiB")
        return path.read_bytes() if path.is_file() else b""  # a pipe would never end


def _data_url(name: str, file: bytes) -> str:
    kind = next((kind for kind, signature in _SIGNATURES.items() if signature.match(file)), None)
    if kind is None:
        raise BadPicture(f"its file {name!r} is not a picture in PNG, JPEG, GIF, WebP or BMP")
    return f"data:image/{kind};base64,{base64.b64encode(file).decode()}"


def _with_urls(body: Json, urls: dict[str, str]) -> Json:
    def filled(message: Json) -> Json:
        if not isinstance(message["content"], list):
            return message
        *images, text = message["content"]
        names = [part["image_url"]["url"] for part in images]
        return message | {"content": with_images(text["text"], [urls.get(name, name) for name in names])}

    return body | {"messages": list(map(filled, body["messages"]))}


def _digest(files: dict[str, bytes]) -> str | None:
    digests = b"".join(hashlib.sha256(file).digest() for file in files.values())
    return hashlib.sha256(digests).hexdigest()[:12] if files else None
