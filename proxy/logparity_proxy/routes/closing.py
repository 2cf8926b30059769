"""The fields that end a reply in every API."""

from logparity_contract.caller import Caller
from logparity_contract.entries import Json


def closing_fields(caller: Caller, names_weights: bool) -> Json:
    """What is known of a reply only at its end."""
    return ({"weight_version": caller.weights} if names_weights else {}) | inexact_field(caller)


def inexact_field(caller: Caller) -> Json:
    return {"logparity": {"inexact": sorted(caller.inexact)}} if caller.inexact else {}
