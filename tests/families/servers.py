"""Launches each server on a family's model, with that family's own parsers."""

import json
from dataclasses import dataclass, replace

from tests.families.formats import FORMATS
from tests.families.oracle import FamilyOracle
from tests.families.table import FAMILIES
from tests.zoo.servers import Setup, model_folder

SERVER_NAMES = ("vllm", "sglang", "llamacpp", "engine")


@dataclass(frozen=True)
class FamilySetup(Setup):
    @property
    def folder(self):
        return model_folder(self.model, "families")

    @property
    def tolerance(self):
        """The bare llama.cpp's softmax over 201,088 tokens is off by 0.005."""
        return 1e-2 if (self.server, self.model) == ("llamacpp", "channels") else super().tolerance

    @property
    def usual_fields(self):
        """SGLang looks for Mistral's thought only where a request states an effort."""
        effort = {"reasoning_effort": "high"} if (self.server, self.model) == ("sglang", "mistral") else {}
        return effort | {"model": self.served_name}

    def oracle(self):
        oracle = FamilyOracle(self.folder, FAMILIES[self.model])
        if self.server == "llamacpp":
            oracle.special -= set(oracle.tokenizer.convert_tokens_to_ids(oracle.family.plain_in_gguf.split()))
        return oracle

    def habits(self, oracle):
        own = {"parses_thoughts": True, "format": FORMATS[self.model]}
        if self.model == "channels":  # these servers have code of their own for it
            own |= {"may_miss_calls": self.server in ("vllm", "sglang"), "shows_stop_tokens": self.server == "vllm"}
        if (self.server, self.model) == ("vllm", "mistral"):  # a forced one, without Mistral's own tokenizer
            own |= {"may_miss_calls": True}
        return replace(super().habits(oracle), **own)

    def is_wrong_when_bare(self, request, clause):
        """On llama.cpp's chat route, which some calls need, nothing can repair these."""
        is_untagged = "tools" in request and self.model in ("channels", "llama")
        has_grammar = "response_format" in request or request.get("tool_choice") == "required"
        faults = {
            "F1": "min_tokens" in request,  # it is ignored
            "F5": "presence_penalty" in request or "frequency_penalty" in request,  # they count the prompt
            "C6": request["messages"][-1]["role"] == "assistant",  # it is continued, and not as the template would
        }
        return self.server == "llamacpp" and (is_untagged or has_grammar) and faults.get(clause, False)

    def harmless(self, request, oracle):
        """llama.cpp exits where `ignore_eos` bans all that a grammar allows. Up to there this bias gives the same."""
        if self.server != "llamacpp" or not request.get("ignore_eos"):
            return request
        bias = dict.fromkeys(map(str, self.habits(oracle).end_tokens), -10_000)
        return request | {"ignore_eos": False, "logit_bias": request.get("logit_bias", {}) | bias}

    def parser_flags(self):
        family = FAMILIES[self.model]
        thoughts, calls = getattr(family, self.server)
        override = "--hf-overrides" if self.server == "vllm" else "--json-model-override-args"
        model_type = "gemma4_text" if (self.server, self.model) == ("sglang", "gemma") else family.model_type
        model_type = model_type and json.dumps({"model_type": model_type})
        flags = {"--reasoning-parser": thoughts, "--tool-call-parser": calls, override: model_type}
        if self.server == "vllm" and self.model in ("gemma", "kimi"):  # tests/launches has them without
            flags["--chat-template-content-format"] = "string"
        return [word for flag in flags.items() if flag[1] for word in flag]
