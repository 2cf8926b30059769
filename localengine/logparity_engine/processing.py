"""A vision model's processor, which turns a text with placeholders and its images into ids and pixels."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import transformers

from logparity_contract.errors import InvalidRequest, SetupError
from logparity_engine.data_urls import Parts, read_images
from logparity_engine.pictures import Pictures


class Processor:
    def __init__(self, loaded: Any, image_token: int) -> None:
        self.chat_template = loaded.chat_template
        self._loaded = loaded
        self._image_token = image_token
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="images")  # so that one request's are decoded at a time

    async def read(self, text: str, parts: Parts) -> tuple[list[int], Pictures]:
        """The prompt's ids, in which each image has as many tokens as the model gives it."""
        return await asyncio.wrap_future(self._worker.submit(self._read, text, parts))

    def _read(self, text: str, parts: Parts) -> tuple[list[int], Pictures]:
        images = read_images(parts)
        try:
            found = self._loaded(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")
        except (ValueError, LookupError, ArithmeticError, StopIteration) as error:
            problem = "the model's processor refused them, as it does if a text holds an image's placeholder"
            raise InvalidRequest("messages", f"{problem}. {str(error)[:300]}") from None
        shape, ids = found["input_ids"].shape, found.pop("input_ids")[0].tolist()
        if self._image_token not in ids:
            raise InvalidRequest("messages", "the model's chat template leaves their images out")
        end = len(ids) - ids[::-1].index(self._image_token)
        found.pop("attention_mask", None)
        by_token = {name: value[:, :end] for name, value in found.items() if value.shape == shape}
        whole = {name: value for name, value in found.items() if name not in by_token}
        return ids, Pictures(ids[:end], whole, by_token)


def load_processor(name: str, *, is_wanted: bool) -> Processor | None:
    """None for a model that is served for text alone.

    Unless images are wanted, that is any that can be loaded so, since it may then be batched.
    """
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError):
        return None  # loading the model names the fault
    image_token = getattr(config, "image_token_id", None)
    # A model that attends to its images from the side has no tokens that hold them.
    is_beside = config.is_encoder_decoder or hasattr(config.get_text_config(), "cross_attention_layers")
    if image_token is None or is_beside or type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        if is_wanted:
            raise SetupError(f"{name!r} does not read images as tokens of its prompt; leave out --images.")
        return None
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not is_wanted:
        return None
    try:
        return Processor(transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False), image_token)
    except (OSError, ValueError, ImportError) as error:
        raise SetupError(f"Cannot load the image processor of {name!r}. {' '.join(str(error).split())}") from error
