"""V6: a request's values and picks are its own."""

from logparity_conformance.cases.case import NO_REMEDY, Basis, case
from logparity_conformance.cases.setups import same_path
from logparity_conformance.noise import LEAST_TOLERANCE
from logparity_conformance.trial import Trial
from logparity_conformance.verdicts import Inconclusive


@case("V6.repeat", Basis.CHOICE, "The same request twice gives the same values", NO_REMEDY)
async def repeat(trial: Trial) -> None:
    noise = await trial.noise()
    noise.require_arithmetic(noise.repeat, "the second time")


@case("V6.neighbours", Basis.CHOICE, "Other requests in flight do not change the values", NO_REMEDY)
async def neighbours(trial: Trial) -> None:
    noise = await trial.noise()
    noise.require_arithmetic(noise.batch, "with these requests sent at once")
    # Far more than the server's other noise is suspect, but no proof: some kernels run only on batches.
    if noise.level > 10 * max(noise.alone, LEAST_TOLERANCE):
        raise Inconclusive(f"They differ by {noise.level:.2g}, and by {noise.alone:.2g} without neighbours.")


@case("V6.asking", Basis.CHOICE, "Asking for logprobs does not change what is picked", NO_REMEDY)
async def asking(trial: Trial) -> None:
    await same_path(trial, await trial.story(), await trial.ask(k=None))
