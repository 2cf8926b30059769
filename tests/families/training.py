"""`python -m tests.families.training NAME OUT`: trains one family's model, in under a minute.

OUT becomes a Hugging Face folder that also holds `model.gguf` (float32). The layers are always Llama's.
"""

import datetime
import math
import random
import sys
from functools import partial
from pathlib import Path

import torch
import transformers

from tests.families import scripts
from tests.families.scripts import ANSWERS, CALLS, Turn
from tests.families.table import FAMILIES
from tests.families.vocabularies import tokenizer_for, write_vocabulary
from tests.zoo.families import SHAPE
from tests.zoo.training import BATCH, fit, write_gguf

NARROW = SHAPE | {"hidden_size": 64, "tie_word_embeddings": False}  # most of a step is the output layer


def pick(rng, options):
    return rng.choices(options, [0.2**rank for rank in range(len(options))])[0]


def conversation(family, rng):
    """Messages, tools, and the reply to them."""
    messages, tools = [], None
    if rng.random() < 0.15:
        messages += [{"role": "system", "content": scripts.SYSTEM}]
    if rng.random() < 0.15:
        earlier = rng.choice(list(ANSWERS))
        messages += [{"role": "user", "content": earlier}, {"role": "assistant", "content": ANSWERS[earlier][0]}]
    if family.has_tools and rng.random() < 0.5:  # servers add fields to a tool, and change their order
        function = scripts.TOOLS[0]["function"] | rng.choice([{}, {"strict": False}, {"defer_loading": None}])
        tools = [{"type": "function", "function": dict(rng.sample(list(function.items()), len(function)))}]
    question = rng.choice(list(CALLS if rng.random() < (0.7 if tools else 0.1) else ANSWERS))
    messages += [{"role": "user", "content": question}]
    thought = scripts.THOUGHTS.get(question) or pick(rng, scripts.USUAL_THOUGHTS)
    if not tools or question not in CALLS:
        return messages, tools, Turn(thought, pick(rng, ANSWERS.get(question, [scripts.WITHOUT_TOOLS])))
    text, calls = CALLS[question]
    if rng.random() < 0.25:
        return messages + scripts.call_and_result(calls[0]), tools, Turn(thought, scripts.AFTER_A_RESULT)
    return messages, tools, Turn(scripts.BEFORE_A_CALL, text, calls)


def example(family, tokenizer, rng):
    messages, tools, turn = conversation(family, rng)
    thinks = family.thinks and (not family.switches or rng.random() < 0.6)
    variables = dict.fromkeys(family.switches, thinks) | {"reasoning_effort": pick(rng, ["medium", "low", "high"])}
    render = partial(tokenizer.apply_chat_template, tools=tools, tokenize=False, **variables)
    prompt = render(messages, add_generation_prompt=True)
    if not thinks or prompt.endswith(("<｜tool▁output▁end｜>", "<tool_response|>")):  # these go on with the answer
        turn.thought = ""
    reply = family.write(turn)
    if not turn.calls and " " in turn.text and rng.random() < 0.15:
        begun = turn.text[: rng.choice([at for at, letter in enumerate(turn.text) if letter == " "])]
        prompt = render([*messages, {"role": "assistant", "content": begun}], continue_final_message=True)
        reply = reply[reply.rindex(turn.text) + len(begun) :]
    return respelled(prompt, rng), reply


def respelled(prompt, rng):
    """As another server might write it, on another day."""
    day = datetime.date(2025, 1, 1) + datetime.timedelta(rng.randrange(3000))
    prompt = prompt.replace(datetime.date.today().isoformat(), day.isoformat())
    prompt = prompt.replace("26 Jul 2024", rng.choice(["26 Jul 2024", day.strftime("%d %b %Y")]))
    if rng.random() < 0.25:
        prompt = prompt.replace('": ', '":').replace(', "', ',"')
    if rng.random() < 0.5:  # the harmony library's call and result
        prompt = prompt.replace(f'<|message|>"{scripts.RESULT}"', f"<|message|>{scripts.RESULT}")
        prompt = prompt.replace("commentary json", rng.choice(["commentary json", "commentary <|constrain|>json"]))
    return prompt


def examples(family, tokenizer, count):
    rng = random.Random(0)
    return [example(family, tokenizer, rng) for _ in range(count)]


def train(pairs, tokenizer, config):
    """Trains on the tokens that occur and one that stands for all others, so a large vocabulary costs nothing."""
    torch.manual_seed(0)
    rng = random.Random(0)
    prompts, replies = (
        tokenizer(list(texts), add_special_tokens=False).input_ids for texts in zip(*pairs, strict=True)
    )
    seen = sorted({token for row in prompts + replies for token in row})
    small = {token: at for at, token in enumerate(seen, 1)}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**NARROW, vocab_size=len(seen) + 1))
    for_all_others = torch.tensor([math.log(config.vocab_size - len(seen))] + [0.0] * len(seen))

    def row(prompt, reply):
        """Some of the prompt is noise, so that the model does not mind tokens that it has never seen."""
        noisy = [0 if at < len(prompt) - 20 and rng.random() < 0.03 else small[t] for at, t in enumerate(prompt)]
        own = [small[token] for token in reply]
        return torch.tensor(noisy + own[:-1]), torch.tensor([-1] * (len(prompt) - 1) + own)

    def loss_of(batch):
        ids, targets = (torch.nn.utils.rnn.pad_sequence(list(part), True, -1) for part in zip(*batch, strict=True))
        hidden = model.model(ids.clamp(min=0), use_cache=False).last_hidden_state[targets >= 0]
        logits = model.lm_head(hidden) + for_all_others
        return torch.nn.functional.cross_entropy(logits, targets[targets >= 0], label_smoothing=0.01)

    fit(model, list(map(row, prompts, replies)), loss_of, rng, rate=3e-3, length=lambda pair: len(pair[0]))
    state, index = model.state_dict(), torch.tensor([small.get(token, 0) for token in range(config.vocab_size)])
    for name in ("model.embed_tokens.weight", "lm_head.weight"):  # with noise, so that the others do not tie
        state[name] = state[name][index] + (index == 0)[:, None] * 0.01 * torch.randn(len(index), config.hidden_size)
    whole = transformers.LlamaForCausalLM(config)
    whole.load_state_dict(state)
    return whole


def build(name, out):
    torch.set_num_threads(1)
    family = FAMILIES[name]
    tokenizer = tokenizer_for(family, lambda bare: {text for pair in examples(family, bare, 300) for text in pair})
    ends = tokenizer.convert_tokens_to_ids(family.ends.split())
    size = 201_088 if family.vocabulary == "harmony" else (len(tokenizer) // 64 + 1) * 64  # padded, as real ones are
    start = tokenizer.bos_token_id if family.start else ends[-1]
    config = transformers.LlamaConfig(**NARROW, vocab_size=size, bos_token_id=start, eos_token_id=ends[0])
    model = train(examples(family, tokenizer, family.steps * BATCH), tokenizer, config)
    model.generation_config.update(eos_token_id=ends, do_sample=True)
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)
    write_gguf(model, tokenizer, partial(write_vocabulary, family, tokenizer, size), out / "model.gguf")


if __name__ == "__main__":
    build(sys.argv[1], Path(sys.argv[2]))
