"""`--dry-run`: a row as the model would read it. Nothing is scored."""

import re

from logparity._datasets.fields import Fields
from logparity._datasets.pictures import Pictures, images_in
from logparity._errors import LogparityError
from logparity._labelling.task import Task
from logparity._reports.text import counted, quoted, visible
from logparity._requests.asking import Asker
from logparity_contract import paths
from logparity_contract.entries import Json

_SLOT = "[option]"
_LONGEST_NAME = 200
_IMAGE_TOKENS = re.compile(r"(<[^<>\s]+>|\[[A-Z]+\])\1{7,}")


async def preview(row: Fields, task: Task, asker: Asker, pictures: Pictures) -> list[str]:
    question, *turned = task.questions(row)
    (body,), _ = pictures.attached([question.body])
    text, remarks = await _as_read(body, task, asker)
    options = (quoted(option + body.get("terminator", "")) for option in body["options"])
    lines = [*map(visible, text.split("\n")), "", f"{_SLOT} is each of: {', '.join(options)}"]
    lines += [visible(f"It is shown {quoted(image[:_LONGEST_NAME])}.") for image in images_in(question.body)]
    if question.labels != [option.removeprefix(task.separator) for option in body["options"]]:
        lines.append(f"They stand for: {', '.join(map(quoted, question.labels))}")
    if task.thinks:
        lines.append("The model writes a thought before it.")
    if turned:
        lines.append(f"It is also asked in {counted(len(turned), 'other order')}.")
    if (answer := task.known_answer(row)) is not None:
        lines.append(f"The known answer is {quoted(answer)}.")
    return lines + list(map(visible, remarks))


async def _as_read(body: Json, task: Task, asker: Asker) -> tuple[str, list[str]]:
    """The proxy is asked only for what it alone knows: a chat template, and whether a row fits."""
    if "prompt" in body:
        text, asked = body["prompt"] + _SLOT, {"prompt": body["prompt"]}
        if task.shortening is None:
            return text, []
    else:
        messages = _with_slot(body["messages"])
        text = "\n".join(f"[{message['role']}]\n{_as_text(message['content'])}" for message in messages)
        asked = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
        asked |= {key: body[key] for key in body.keys() & {"chat_template_kwargs", "reasoning_effort"}}
    try:
        split = await asker.ask_once(paths.TOKENIZE, asked)
        if "messages" in body:
            text = (await asker.ask_once(paths.DETOKENIZE, {"tokens": split["tokens"]}))["prompt"]
            text = _IMAGE_TOKENS.sub(lambda run: f"{run[1]}*{len(run[0]) // len(run[1])}", text)
    except LogparityError as error:
        return text, [f"{'Its length' if 'prompt' in body else 'The chat template'} is not known here: {error.message}"]
    if split["count"] < split["max_model_len"]:
        return text, []
    fate = f"{'.'.join(task.shortening.path)!r} will be shortened" if task.shortening else "it will be a bad row"
    return text, [f"It has {split['count']:,} tokens and the context holds {split['max_model_len']:,}, so {fate}."]


def _as_text(content: str | list[Json] | None) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "[image]") for part in content or ())


def _with_slot(messages: list[Json]) -> list[Json]:
    *earlier, last = messages
    if last["role"] == "assistant":
        return [*earlier, last | {"content": (last["content"] or "") + _SLOT}]
    return [*messages, {"role": "assistant", "content": _SLOT}]
