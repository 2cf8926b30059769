"""llama-cpp-python and mlx-lm drop fields without a word, so their own replies are the last resort."""

from logparity_adapters.common.relay import UnknownRelay
from logparity_contract import paths
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json


class GenericRelay(UnknownRelay):
    has_dialect = False
    may_be_mlx_lm = True  # until a listing shows otherwise

    def ignores(self, path: str, fields: Json) -> bool:
        """Some prompts end mlx-lm's generation for good, and only its driver keeps clear of them."""
        return (self.may_be_mlx_lm and path == paths.COMPLETIONS) or super().ignores(path, fields)

    def misses(self, path: str, fields: Json) -> Clause | None:
        return Clause.F1 if self.has_dialect else super().misses(path, fields)
