"""Looks at the input before any request, so that a fault of the whole run costs none."""

from collections.abc import Callable

from logparity._datasets.fields import BadRow, Fields, Misfit, MissingField, TooCostly
from logparity._datasets.task import PlacedRows
from logparity._errors import CommandError
from logparity._files.dialects import Header
from logparity._files.reading import folded

LISTED_FIELDS = 12
_COSTLY_ROWS = 3


def fields_present(header: Header, rows: PlacedRows) -> tuple[set[str], int]:
    """The folded names of those that some row has, and the number of rows. If none can be read, all count."""
    wanted = set(map(folded, [*header.required, *header.optional]))
    present: set[str] = set()
    count, is_any_read = 0, False
    for _, fields, _ in rows:
        count += 1
        is_any_read |= fields is not None
        if fields and present != wanted:
            present |= wanted.intersection(map(folded, fields))
    return present if is_any_read else wanted, count


def check_fit(ask: Callable[[Fields], object], rows: PlacedRows, absent: set[str]) -> None:
    """A field that no row has may still be in order, if the template only tests for it."""
    has_fitted, first_misfit, too_costly = False, None, 0
    for place, fields, _ in rows:
        if fields is None:
            continue
        try:
            ask(fields)
            has_fitted = True
        except Misfit as misfit:
            if isinstance(misfit, MissingField) and folded(misfit.name) in absent:
                known = ", ".join(map(repr, list(fields)[:LISTED_FIELDS])) or "none"
                raise CommandError(f"No row has the field {misfit.name!r}. Those of {place} are {known}.") from None
            first_misfit = first_misfit or f"{place}: {misfit}"
            too_costly += isinstance(misfit, TooCostly)
            if too_costly == _COSTLY_ROWS and not has_fitted:  # each may take seconds
                raise CommandError(f"The task fits none of the first rows. {first_misfit}.") from None
        except BadRow:
            continue
        if has_fitted and not absent:
            return
    if first_misfit and not has_fitted:
        raise CommandError(f"The task fits no row. {first_misfit}.")
