"""A folder of pictures as an input: one row for each, in the order of their paths."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePath

from logparity._errors import CommandError
from logparity._files.reading import Row

# Those that cannot be sent are listed too, so that each is a bad row and none is passed over in silence.
_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".heic", ".heif", ".avif"}


def has_pictures(folder: str) -> bool:
    return any(_pictures_under(Path(folder)))


def picture_rows(folder: Path) -> list[Row]:
    """`folder` in a row is the one that holds the picture, which is often its known label."""
    names = sorted(path.relative_to(folder).as_posix() for path in _pictures_under(folder))
    spelled = (os.fsencode(name).decode(errors="replace") for name in names)
    return [
        Row(number, {"image": name, "folder": PurePath(name).parent.name}) for number, name in enumerate(spelled, 1)
    ]


def _pictures_under(folder: Path) -> Iterator[Path]:
    """Without hidden files and folders, such as the `._cat.png` that macOS leaves."""

    def refuse(error: OSError) -> None:
        raise CommandError(f"Cannot read {error.filename}: {error.strerror}.")

    for holder, folders, files in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths = (Path(holder, name) for name in files if not name.startswith("."))
        yield from (path for path in paths if path.suffix.lower() in _SUFFIXES)
