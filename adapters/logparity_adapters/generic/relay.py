"""llama-cpp-python and mlx-lm drop fields without a word, so their own replies are the last resort."""

from logparity_adapters.common.relay import UnknownRelay
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json


class GenericRelay(UnknownRelay):
    has_dialect = False

    def misses(self, path: str, fields: Json) -> Clause | None:
        return Clause.F1 if self.has_dialect else super().misses(path, fields)
