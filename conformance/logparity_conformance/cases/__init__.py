"""Every case, in the contract's order. An id never changes its meaning, as reports and --expect files hold it."""

import difflib
from collections.abc import Sequence

from logparity_conformance.cases import (
    alternatives,
    bias,
    chat,
    completions,
    decisions,
    echo,
    extensions,
    fidelity,
    identity,
    independence,
    reading,
    responses,
    streams,
    structured,
    tokens,
    values,
)
from logparity_conformance.cases.case import Case
from logparity_conformance.clauses import CLAUSES
from logparity_conformance.verdicts import UsageError, quoted

_ON_VALUES = (values, identity, alternatives, streams, independence)
_ON_REPLIES = (tokens, chat, structured, reading, completions, echo, responses, bias, extensions, decisions, fidelity)

CASES = sorted(
    (item for module in (*_ON_VALUES, *_ON_REPLIES) for item in vars(module).values() if isinstance(item, Case)),
    key=lambda case: list(CLAUSES).index(case.clause),
)


def select(names: Sequence[str], *, with_reference: bool) -> list[Case]:
    """The cases that `names` mean, or all of them."""
    asked = [named(name) for name in names] or [CASES]
    if not with_reference and [identity.reference] in asked:
        raise UsageError(f"{identity.reference.id} needs --reference.")
    chosen = {case.id for cases in asked for case in cases}
    return [case for case in CASES if (with_reference if case is identity.reference else case.id in chosen)]


def named(name: str) -> list[Case]:
    """The case with this id, or all those of this clause."""
    found = [case for case in CASES if name.casefold() in (case.id.casefold(), case.clause.casefold())]
    if not found:
        close = difflib.get_close_matches(name, [case.id for case in CASES], n=1)
        hint = f"Did you mean {close[0]}?" if close else "--list shows them."
        raise UsageError(f"{quoted(name, 60)} is neither a case nor a clause with cases. {hint}")
    return found
