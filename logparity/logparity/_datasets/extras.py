"""Loads what needs an extra only when it is used."""

import importlib
from types import ModuleType

from logparity._errors import CommandError


def parquet() -> ModuleType:
    try:
        return importlib.import_module("logparity._datasets.parquet")
    except ModuleNotFoundError:
        raise CommandError('Parquet needs an extra. In the clone, run: pip install ".[parquet]"') from None
