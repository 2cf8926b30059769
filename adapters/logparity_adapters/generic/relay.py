"""What an unknown server's own routes can be left to answer, and what those of the two dialects can."""

from logparity_adapters.common.relay import UnknownRelay
from logparity_adapters.generic import llama_cpp_python, mlx_lm
from logparity_contract import paths
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json


class GenericRelay(UnknownRelay):
    is_llama_cpp_python = False
    may_be_mlx_lm = True  # until a listing shows otherwise

    def ignores(self, path: str, fields: Json) -> bool:
        """Some prompts end mlx-lm's generation for good, and only its driver keeps clear of them."""
        return (self.may_be_mlx_lm and path == paths.COMPLETIONS) or super().ignores(path, fields)

    def misses(self, path: str, fields: Json) -> Clause | None:
        if self.is_llama_cpp_python and llama_cpp_python.misreads(path, fields):
            return Clause.F1
        return Clause.F1 if self.may_be_mlx_lm and mlx_lm.misreads(fields) else super().misses(path, fields)

    def defuse(self, path: str, fields: Json) -> Json:
        fields = super().defuse(path, fields)
        if self.is_llama_cpp_python and "max_completion_tokens" in fields:  # a name that it lacks
            return fields | {"max_tokens": fields["max_completion_tokens"]}
        return fields
