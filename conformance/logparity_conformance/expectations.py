"""Reads an --expect file: the ids of cases that are known to fail, as a person or a spreadsheet would save them."""

import codecs
import re
from pathlib import Path

from logparity_conformance.cases import named
from logparity_conformance.verdicts import UsageError

_SEPARATORS = re.compile(r"""[\s,;"'\x1a\u200b\ufeff]+""")


def read_expectations(path: Path) -> frozenset[str]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read --expect {path}: {error.strerror}.") from None
    # Ids are ASCII, so only comments can suffer from a guess at an 8-bit encoding.
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    known: set[str] = set()
    for number, line in enumerate(re.split(r"\r\n?|\n", data.decode("utf-16" if wide else "utf-8", "replace")), 1):
        for name in filter(None, _SEPARATORS.split(line.partition("#")[0])):
            try:
                known.update(case.id for case in named(name))
            except UsageError as error:
                raise UsageError(f"{path}, line {number}: {error} A comment starts with #.") from None
    return frozenset(known)
