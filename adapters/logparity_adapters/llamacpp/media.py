"""Has llama.cpp read given ids together with a conversation's images.

With images its token route takes only text, in which a marker stands for each. The ids of such a prompt are those of
that text, marker and all, so they serve to tell what follows the images and are shown to nobody.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import Unsupported
from logparity_contract.prompt import Prompt, shared_length
from logparity_contract.requests import media_in
from logparity_contract.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class MediaPrompt:
    files: list[str]  # in base64
    prompt: Prompt
    vocabulary: Vocabulary
    encode: Callable[[str, Caller], Awaitable[Prompt]]

    async def as_prompt(self, tokens: Sequence[int], caller: Caller) -> Json:
        """The `prompt` of a completion. These ids differ from the conversation's only at its end."""
        shared = shared_length(list(self.prompt.ids), list(tokens))
        left_out, added = (b"".join(map(self.vocabulary.literal, ids[shared:])) for ids in (self.prompt.ids, tokens))
        text = (self.prompt.text.encode().removesuffix(left_out) + added).decode(errors="ignore")
        if list((await self.encode(text, caller)).ids) != list(tokens):
            problem = "With images llama.cpp takes only text, and no text gives the first tokens of an option"
            remedy = "Use options whose tokens are whole characters, or serve the model on vLLM or the engine"
            raise Unsupported(Clause.S3, problem, remedy, param="options")
        return {"prompt_string": text, "multimodal_data": self.files}


def files_in(messages: list[Json]) -> list[str]:
    return [_file_in(part, param) for param, part in media_in(messages)]


def _file_in(part: Json, param: str) -> str:
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)}} if url.startswith("data:") and ";base64," in url:
            return url.partition(",")[2]
    problem = "llama.cpp scores options only after images that the request itself holds"
    raise Unsupported(Clause.S1, problem, "Send the image as data:image/png;base64,...", param=param)
