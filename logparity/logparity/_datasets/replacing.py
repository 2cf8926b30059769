"""A file that is written beside another, and then takes its place."""

import os
import stat
from contextlib import suppress
from pathlib import Path


def real(path: Path) -> Path:
    """So that a symbolic link stays one."""
    return Path(os.path.realpath(path))


def create_like(path: Path, model: Path) -> None:
    """Gives it the other's permissions and owner before it holds anything. It is left alone if that is missing."""
    if not model.exists():
        return
    about = model.stat()
    path.touch(0o600)
    if hasattr(os, "chown"):
        for owner in (about.st_uid, -1):  # only root can give a file away
            with suppress(PermissionError):
                os.chown(path, owner, about.st_gid)
                break
    path.chmod(stat.S_IMODE(about.st_mode) | stat.S_IWUSR)
