"""On every published chat template, a turn is continued with just what the template writes after it, or not at all."""

import re
from functools import cache
from types import SimpleNamespace

import pytest

from logparity_adapters.formats import samples
from logparity_adapters.formats.conversation import Renderer
from logparity_adapters.tokenizing.template import ChatTemplate
from logparity_contract.errors import ApiError
from logparity_contract.vocabulary import Vocabulary
from logparity_proxy.trajectories import splicing
from tests.families.scripts import TOOLS, call_and_result
from tests.support import archive

# The tokens with which these models end a turn. Any other tag is an ordinary special token.
ENDS = """<|im_end|> <|eot_id|> <|eom_id|> <|eot|> </s> <|call|> <|return|> <end_of_turn> <turn|> <|tool_response>
<｜end▁of▁sentence｜> <|user|> <|observation|> <|END_OF_TURN_TOKEN|> <|end_of_text|> <|endoftext|> <seed:eos> [e~[
<|assistant_end|> <|tools_suffix|> <SPECIAL_12> <|role_end|> <|message_sep|> <|end_of_msg|> <end_of_sentence>
<sep> </assistant> <｜hy_eos:opensource｜> <|content_model_end_sampling|> <|calls|>""".split()  # noqa: SIM905
_SPLIT = re.compile("|".join([*map(re.escape, ENDS), r"<[^<>\s]+>|\[[/A-Z_]+\]| ?\w+|\n+|."]), re.DOTALL)
_MARKUP = r"<\|close\|>\w+|<[^<>]+>|\[[/A-Z_]+\]|call12345"
QUESTION = {"role": "user", "content": "First question"}
CONVERSATIONS = {
    "answer": [QUESTION, {"role": "assistant", "content": "Lisbon"}, {"role": "user", "content": "sunny"}],
    "call": [QUESTION, *call_and_result('{"city": "Lisbon"}')],
}


@cache
def outcome(name, kind):
    """The rendering and the rest that would follow the sampled ids. None if the template has no such turn."""
    template = ChatTemplate(archive.template(name), {"bos_token": "<s>", "eos_token": "</s>"})
    renderer, messages = samples.fitted(Renderer(template=template, tool_template=template)), CONVERSATIONS[kind]
    try:
        texts = [
            renderer.render({"messages": m, "tools": TOOLS}) for m in (messages, splicing.with_marks(messages, 1, ""))
        ]
    except ApiError:
        return None
    if "Lisbon" not in texts[0] or "sunny" not in texts[0]:
        return None
    pieces = sorted({piece for text in texts for piece in _SPLIT.findall(text)})
    rendered, marked = ([pieces.index(piece) for piece in _SPLIT.findall(text)] for text in texts)
    special = [token for token, piece in enumerate(pieces) if piece in ENDS or piece[0] + piece[-1] == "<>"]
    own_ends = [*ENDS, "<|end|>"] if "Apriel" in name else ENDS  # for gpt-oss it only ends a message
    ends = {token for token in special if pieces[token] in own_ends}
    model = SimpleNamespace(vocabulary=Vocabulary([piece.encode() for piece in pieces], special), end_tokens=ends)
    rest = splicing.after_marked_turn(rendered, marked, None, model)
    return texts[0], None if rest is None else "".join(pieces[token] for token in rest)


@pytest.mark.parametrize("kind", CONVERSATIONS)
def test_the_rest_has_the_next_message_and_nothing_of_the_turn(kind):
    found = {name: outcome(name, kind) for name in archive.template_names() if outcome(name, kind)}
    for name, (text, rest) in found.items():
        if rest is not None:
            assert text.endswith(rest), name
            assert ("Lisbon" in rest, rest.count("sunny")) == (False, 1), name
            closing = text[: -len(rest)].rpartition("Lisbon")[2]
            assert not re.search("[a-z]{4}", re.sub(_MARKUP, "", closing)), name
    split = [name for name, (_, rest) in found.items() if rest is None]
    print(f"\n{len(found) - len(split)} of {len(found)} go on after such a turn; not {split}")
    assert len(found) >= 40
    assert set(split) <= {"llama-cpp-rwkv-world"}  # it ends a turn with an empty line, and no token
