"""V1 against a reference: the one case that can tell which model the values are from."""

from logparity_conformance.cases.case import Basis, case
from logparity_conformance.replay import replay_all
from logparity_conformance.same_model import Match, compare
from logparity_conformance.trial import Trial
from logparity_conformance.verdicts import CannotRun, Inconclusive, Wrong

_REMEDY = "The proxy cannot repair this. Check the server's weights and chat template, and the name after --reference."


@case("V1.reference", Basis.OBSERVED, "The values are those of the reference's model (with --reference)", _REMEDY)
async def reference(trial: Trial) -> None:
    if trial.reference is None:
        raise CannotRun("This case needs --reference.")
    replays = await replay_all(trial, trial.reference)
    trial.comparison = comparison = compare(trial.reference.name, replays)
    if comparison.match is Match.DIFFERENT:
        raise Wrong(f"the values of {comparison.reference}", str(comparison), replays[0].reply)
    if comparison.match is Match.UNCLEAR:
        raise Inconclusive(f"It is {comparison}.", replays[0].reply)
