"""V6: a request's values and picks are its own."""

from logparity_conformance.cases.case import NO_REMEDY, Basis, case
from logparity_conformance.cases.setups import same_path
from logparity_conformance.noise import LEAST_TOLERANCE
from logparity_conformance.trial import Trial
from logparity_conformance.verdicts import Finding, Inconclusive, Wrong


@case("V6.repeat", Basis.CHOICE, "The same request twice gives the same values", NO_REMEDY)
async def repeat(trial: Trial) -> None:
    noise = await trial.noise()
    gap, replies = noise.repeat.gap, noise.repeat.replies
    if gap.size > noise.limit:
        raise Wrong(gap.expected, f"the second time, {gap.actual}", replies[0])
    if gap.size > noise.limit / 2:
        raise Inconclusive(f"They differ by {gap.size:.2g}, which is much for arithmetic.", replies[0])


@case("V6.neighbours", Basis.CHOICE, "Other requests in flight do not change the values", NO_REMEDY)
async def neighbours(trial: Trial) -> None:
    noise = await trial.noise()
    if isinstance(noise.batch, Finding):
        raise noise.batch
    gap, replies = noise.batch.gap, noise.batch.replies
    if gap.size > noise.limit:
        raise Wrong(f"as when alone, {gap.expected}", f"with these sent at once, {gap.actual}", *replies)
    # Far more than the server's other noise is suspect, but no proof: some kernels run only on batches.
    if gap.size > min(noise.limit / 2, 10 * max(noise.alone, LEAST_TOLERANCE)):
        raise Inconclusive(f"They differ by {gap.size:.2g}, and by {noise.alone:.2g} without neighbours.", *replies)


@case("V6.asking", Basis.CHOICE, "Asking for logprobs does not change what is picked", NO_REMEDY)
async def asking(trial: Trial) -> None:
    await same_path(trial, await trial.story(), await trial.ask(k=None))
