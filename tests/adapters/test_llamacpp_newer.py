"""What differs in llama.cpp's newer builds, and needs no server to show."""

import pytest

from logparity_adapters.llamacpp.chat import _parser_may_fail
from logparity_adapters.llamacpp.launch import Launch
from logparity_contract.errors import Unsupported, UpstreamFault


@pytest.mark.parametrize(
    "words",
    ["Failed to parse input at pos 3", "The model produced output that does not match the expected peg-native format"],
)
def test_a_parsers_failure_is_a_refusal(words):
    with pytest.raises(Unsupported, match="cannot read what the model wrote"), _parser_may_fail():
        raise UpstreamFault(f"The upstream failed (500): {words}")


@pytest.mark.parametrize("name", ["thinking_budget_tokens", "reasoning_budget_tokens"])
def test_a_budget_by_either_name_never_meets_a_grammar(name):
    with pytest.raises(Unsupported, match="budget"):
        Launch().check_grammar({name: 3, "grammar": 'root ::= "a"'}, on_chat_route=True)


@pytest.mark.parametrize("fields", [{"json_schema": {}}, {"messages": [{}], "tools": [{}], "ignore_eos": None}])
def test_a_launchs_bias_stays_beside_that_which_lets_a_grammar_end(fields):
    launch = Launch(end_tokens=frozenset({2}), ignores_ends=True, bias=((13, 2.0),))
    assert launch.let_grammar_end(fields) == fields | {"ignore_eos": False, "logit_bias": [(13, 2.0), (2, -1e6)]}
    with pytest.raises(Unsupported, match="until its end tokens are known"):
        Launch(ignores_ends=True).let_grammar_end(fields)
