"""A family's tokenizer, for transformers and for GGUF, from a real vocabulary.

gpt-oss keeps its whole vocabulary, since vLLM writes its prompts with the harmony library's ids. The others keep the
first tokens and those that their texts need. They then split these texts as the whole vocabulary does, and run faster.
"""

import json
import struct
import subprocess
import sys

import gguf
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support.archive import published, template
from tests.support.serving import ROOT, SERVERS

Kind = gguf.TokenType

_FIRST = 1500
_SHORT = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPLITS = {
    "qwen35": rf"{_SHORT}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "llama-bpe": rf"{_SHORT}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "harmony": rf"{_LEAD}{_UPPER}*{_LOWER}+{_SHORT}?|{_LEAD}{_UPPER}+{_LOWER}*{_SHORT}?|\p{{N}}{{1,3}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
}


def tokenizer_for(family, texts):
    """`texts` is called with a tokenizer that can only render, and gives all that the model will read and write."""
    ends, source = family.ends.split(), template(family.template)

    def wrapped(core):
        named = {"bos_token": family.start, "eos_token": ends[0], "chat_template": source}
        return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **named)

    if family.vocabulary == "harmony":
        return wrapped(_harmony())
    tokens, merges = _published(family.vocabulary)
    whole = _core(family, tokens, merges)
    used = {name for text in texts(wrapped(Tokenizer(models.BPE()))) for name in whole.encode(text).tokens}
    parts = {name[start:end] for name in used for end in range(len(name) + 1) for start in range(end)}
    parts -= {"🐙", "🦑"}  # so that Gemma spells them in bytes
    kept = [name for at, name in enumerate(tokens) if at < _FIRST or name in parts]
    known = set(kept)
    return wrapped(_core(family, kept, [pair for pair in merges if known.issuperset((*pair, "".join(pair)))]))


def _published(name):
    fields = _gguf_fields(published() / f"ggml-vocab-{name}.gguf")
    names, kinds = fields["tokenizer.ggml.tokens"], fields["tokenizer.ggml.token_type"]
    ordinary = [name for name, kind in zip(names, kinds, strict=True) if kind in (Kind.NORMAL, Kind.BYTE)]
    return ordinary, [tuple(merge.split(" ")) for merge in fields["tokenizer.ggml.merges"]]


def _gguf_fields(path):
    """The gguf package takes many seconds over a vocabulary."""
    with path.open("rb") as file:

        def read(kind):
            if kind == gguf.GGUFValueType.STRING:
                return file.read(read(gguf.GGUFValueType.UINT64)).decode()
            if kind == gguf.GGUFValueType.ARRAY:
                inner, count = struct.unpack("<IQ", file.read(12))
                return [read(inner) for _ in range(count)]
            form = "<" + "BbHhIif?..Qqd"[kind]
            return struct.unpack(form, file.read(struct.calcsize(form)))[0]

        (count,) = struct.unpack("<16xQ", file.read(24))
        return {read(gguf.GGUFValueType.STRING): read(read(gguf.GGUFValueType.UINT32)) for _ in range(count)}


def _core(family, tokens, merges):
    ids = {name: at for at, name in enumerate(tokens)}
    if family.vocabulary == "gemma-4":
        core = Tokenizer(models.BPE(ids, merges, byte_fallback=True, fuse_unk=True))
        core.normalizer = normalizers.Replace(" ", "▁")
        core.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
        core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    else:
        core = _byte_level(family.vocabulary, ids, merges)
    core.add_special_tokens(family.special.split())
    core.add_tokens([AddedToken(name, normalized=False) for name in family.plain.split()])
    if family.adds_start:
        start = (family.start, core.token_to_id(family.start))
        core.post_processor = processors.TemplateProcessing(single=f"{family.start} $A", special_tokens=[start])
    return core


def _byte_level(name, ids, merges):
    core = Tokenizer(models.BPE(ids, merges, ignore_merges=name != "qwen35"))
    split = pre_tokenizers.Split(Regex(_SPLITS[name]), "isolated")
    core.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    core.decoder = decoders.ByteLevel()
    return core


def _harmony():
    subprocess.run([ROOT / "scripts/servers/serve", "harmony", "--install"], check=True)
    sys.path.append(str(SERVERS / "harmony"))
    import openai_harmony

    encoding = openai_harmony.load_harmony_encoding(openai_harmony.HarmonyEncodingName.HARMONY_GPT_OSS)
    letters = bytes_to_unicode()
    ids = {"".join(map(letters.get, encoding._inner.decode_bytes([token]))): token for token in range(199_998)}
    halves = ((name[:at], name[at:]) for name in ids for at in range(1, len(name)))
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    merges.sort(key=lambda pair: (ids["".join(pair)], ids[pair[0]], ids[pair[1]]))
    core = _byte_level("harmony", ids, merges)
    named = {199998: "startoftext", 199999: "endoftext", 200002: "return", 200003: "constrain", 200005: "channel"}
    named |= {200006: "start", 200007: "end", 200008: "message", 200012: "call", 200018: "endofprompt"}
    core.add_special_tokens([f"<|{named.get(token, f'reserved_{token}')}|>" for token in range(199_998, 200_019)])
    return core


def write_vocabulary(family, tokenizer, size, writer):
    is_gemma = family.vocabulary == "gemma-4"

    def kind(token, name):
        if added := added_tokens.get(token):
            return Kind.CONTROL if added.special and name not in family.plain_in_gguf.split() else Kind.USER_DEFINED
        return Kind.BYTE if is_gemma and name.startswith("<0x") else Kind.NORMAL

    added_tokens = tokenizer.added_tokens_decoder
    names, padding = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))), range(len(tokenizer), size)
    writer.add_tokenizer_model("gemma4" if is_gemma else "gpt2")
    if is_gemma:
        writer.add_add_space_prefix(False)
    else:
        writer.add_tokenizer_pre("gpt-4o" if family.vocabulary == "harmony" else family.vocabulary)
    writer.add_token_list(names + [f"[PAD{token}]" for token in padding])
    writer.add_token_types([kind(token, name) for token, name in enumerate(names)] + [Kind.UNUSED] * len(padding))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_add_bos_token(family.adds_start)
    if "<|observation|>" in family.ends:  # llama.cpp knows the other families' further end tokens by name
        writer.add_eot_token_id(tokenizer.convert_tokens_to_ids("<|user|>"))
        writer.add_eom_token_id(tokenizer.convert_tokens_to_ids("<|observation|>"))
