"""What a case works with: the server, its noise, and the rule for calling a difference a fault."""

from collections.abc import Callable

from logparity_conformance.gaps import Pairs, same_context, widest
from logparity_conformance.noise import Noise, measure_noise
from logparity_conformance.probe import Probe
from logparity_conformance.reference import Reference
from logparity_conformance.replies import Reply
from logparity_conformance.same_model import Comparison
from logparity_conformance.verdicts import Finding, Inconclusive, Wrong
from logparity_conformance.wire import Wire

Pairing = Callable[[Reply, Reply], Pairs]


def from_the_start(first: Reply, second: Reply) -> Pairs:
    return same_context(first.entries, second.entries)


class Trial(Probe):
    def __init__(self, wire: Wire, model: str, seed: int, reference: Reference | None) -> None:
        super().__init__(wire, model, seed)
        self.reference = reference
        self.measured: Noise | Finding | None = None
        self.comparison: Comparison | None = None

    async def noise(self) -> Noise:
        if self.measured is None:
            try:
                self.measured = await measure_noise(self)
            except Finding as finding:
                self.measured = finding
        if isinstance(self.measured, Finding):
            raise self.measured
        return self.measured

    async def tolerance(self) -> float:
        return (await self.noise()).tolerance

    async def agree(self, first: Reply, second: Reply, *, effect: float, pair: Pairing = from_the_start) -> None:
        """Hold two replies to the same values. `effect` is how far apart the suspected fault would put them."""
        noise = await self.noise()
        pairs = pair(first, second)
        if not pairs:
            raise Inconclusive("The two replies share no position.", first, second)
        gap = widest(pairs)
        if gap.size > noise.tolerance:
            if gap.size <= noise.limit and not await self._comes_back(first, second, pair):
                raise Inconclusive(f"A difference of {gap.size:.2g} did not come back.", first, second)
            raise Wrong(f"{gap.expected}, within {noise.tolerance:.2g}", gap.actual, first, second)
        if effect <= noise.tolerance + noise.level:
            raise Inconclusive(
                f"A fault would move values by {effect:.2g}, and the tolerance is {noise.tolerance:.2g}.", first, second
            )

    async def _comes_back(self, first: Reply, second: Reply, pair: Pairing) -> bool:
        """A cache or other people's requests can add noise that was not there when it was measured. A fault stays."""
        tolerance = await self.tolerance()
        before, between = await self.again(first), await self.again(second)
        if widest(pair(before, between)).size <= tolerance:
            return False
        # `before` may have filled a cache that `between` then read. This one reads it too.
        return widest(pair(await self.again(first), between)).size > tolerance
