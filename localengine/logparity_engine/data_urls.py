"""Reads the images of a request. The engine opens no file and no connection for one, so each is a `data:` URL."""

import base64
import io
import warnings
from collections.abc import Sequence

from PIL import Image, ImageOps

from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import InvalidRequest, Unsupported, quoted

MAX_IMAGES = 16
MAX_BYTES = 20 * 2**20  # of one image's file
MAX_PIXELS = 40_000_000  # of a request's images together
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")

Parts = Sequence[tuple[str, Json]]  # each with its place in the request

# Our own limit is lower than the one that this warns of.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


def read_images(parts: Parts) -> list[Image.Image]:
    """All limits are checked on the files' headers, before any pixel is decoded."""
    if len(parts) > MAX_IMAGES:
        raise InvalidRequest("messages", f"have {len(parts)} images, and the engine takes at most {MAX_IMAGES}")
    opened = [(param, _opened(_file_in(part, param), param)) for param, part in parts]
    if sum(image.width * image.height for _, image in opened) > MAX_PIXELS:
        raise _too_many_pixels("messages")
    return [_decoded(image, param) for param, image in opened]


def _file_in(part: Json, param: str) -> bytes:
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)}}:
            header, _, data = url.partition(",")
        case {"type": "image_url"}:
            raise InvalidRequest(param, "needs a string at `image_url.url`")
        case _:
            problem = f"The engine takes parts of the types text and image_url, and not {quoted(part['type'])}"
            raise Unsupported(Clause.F1, problem, "Leave it out", param=param)
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise InvalidRequest(param, "the engine fetches nothing; send the image as data:image/png;base64,...")
    if len(data) > 4 * (MAX_BYTES // 3 + 1):
        raise InvalidRequest(param, f"the image is larger than the engine's limit of {MAX_BYTES // 2**20} MiB")
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        raise InvalidRequest(param, "the image's data is not base64") from None


def _opened(file: bytes, param: str) -> Image.Image:
    try:
        return Image.open(io.BytesIO(file), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise _too_many_pixels(param) from None
    except (OSError, ValueError):
        raise InvalidRequest(param, f"the data is not an image in one of the formats {', '.join(_FORMATS)}") from None


def _decoded(image: Image.Image, param: str) -> Image.Image:
    """As transformers loads one: upright, and without transparency."""
    try:
        return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, SyntaxError) as error:
        raise InvalidRequest(param, f"the image is damaged: {error}") from None


def _too_many_pixels(param: str) -> InvalidRequest:
    return InvalidRequest(param, f"the engine takes at most {MAX_PIXELS:,} pixels in a request; scale the images down")
