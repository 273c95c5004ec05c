"""Conversations with images, for a vision-language model. Only the assistant's turns have a loss."""

import copy
import math
import re
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from torch import Tensor

from snugfit.batching import ForwardOptions, Rows
from snugfit.config import Generation, Recipe
from snugfit.data.conversations import Conversation, Turn, is_trained
from snugfit.data.media import images
from snugfit.data.splits import DatasetSplits
from snugfit.errors import DataError, ModelError, SettingsError
from snugfit.metrics import Array
from snugfit.models import positions
from snugfit.models.media import MediaSource
from snugfit.models.saving import set_generation
from snugfit.models.source import Model
from snugfit.runtime.device import upload
from snugfit.speedups.media import MediaNetwork
from snugfit.tasks.language.generator import Partial, Watch
from snugfit.tasks.media.inputs import Entry, Inputs, decoding_threads, sizes_of
from snugfit.tasks.media.problem import MediaProblem, Prediction, generate_options, token_losses
from snugfit.tasks.media.reader import image_parts
from snugfit.tasks.preview import marked
from snugfit.utils.rng import RngKey

_PLACES = "target_places"
_NEW_TOKENS = 256
# An answer is found among the processor's tokens by its own, and so many before them.
_CONTEXT = 3


class ImageChat(MediaProblem):
    """Rows differ in their number of tiles, so each takes a pass of its own."""

    def __init__(self, source: MediaSource, most: int = _NEW_TOKENS, smoothing: float = 0.0) -> None:
        self.source, self.processor, self.tokenizer = source, source.tokenizer, source.tokenizer.tokenizer
        self.smoothing, self.usage = smoothing, {"max_new_tokens": most}
        if not getattr(self.processor, "chat_template", None):
            raise source.refusal(source.head, "has no chat template")
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, special)))
        self._image_cost = lru_cache(4096)(self._cost_of_image)
        self._most_values = 0

    @staticmethod
    def configure(source: MediaSource, splits: DatasetSplits, recipe: Recipe) -> tuple[MediaSource, Recipe]:
        """Left to itself, SmolVLM's processor would blow a thumbnail up to 17 tiles."""
        processor = copy.deepcopy(source.tokenizer)
        if tile := dict(getattr(processor.image_processor, "max_image_size", None) or {}).get("longest_edge"):
            enough = min(
                dict(processor.image_processor.size)["longest_edge"], max(1, int(sizes_of(splits)[:, 0].max()))
            )
            recipe = replace(recipe, image_size=recipe.image_size or tile * math.ceil(enough / tile))
            size = processor.image_processor.size
            processor.image_processor.size = type(size)(longest_edge=recipe.image_size)
        elif recipe.image_size:
            raise SettingsError(f"{source.name} does not scale images by their longest side. Leave out --image-size.")
        return replace(source, tokenizer=processor), replace(recipe, lora=True)

    @classmethod
    def for_training(cls, source: MediaSource, recipe: Recipe) -> MediaProblem:
        return cls(source, smoothing=recipe.label_smoothing)

    @classmethod
    def stored(cls, source: MediaSource, usage: dict[str, Any]) -> MediaProblem:
        return cls(source, usage.get("max_new_tokens", _NEW_TOKENS))

    def measure(self, entry: Entry) -> tuple[int, int]:
        turns = Conversation.from_text(entry[0][0]).turns
        costs = np.array([(0, 0), *(self._image_cost(*part["size"]) for part in image_parts(turns))]).sum(0)
        self._most_values = max(self._most_values, int(costs[1]))
        length = len(self._ids(self._rendered(turns))) + int(costs[0])
        if length > (limit := positions.limit(self.source.config) or math.inf):
            raise DataError(
                f"A conversation has {length:,} tokens with its images, and {self.source.name} reads up to {limit:,}. "
                "Shorten it, give it fewer images, or train with a lower --image-size."
            )
        return length, sum(len(answer) - _CONTEXT for answer in self._answers(turns))

    def host_bytes(self, sizes: Array, rows: int) -> int:
        """Of the rows that have been measured."""
        largest = min(int(sizes[:, 0].max()) ** 2, images.MOST_PIXELS)
        return (
            decoding_threads() * (images.BYTES_A_PIXEL * largest + 24 * self._most_values)
            + 7 * rows * self._most_values
        )

    def device_bytes(self, sizes: Array) -> int:
        """One layer of the vision tower, on all the patches of a row."""
        config = getattr(self.source.config, "vision_config", None)
        width, patch = getattr(config, "hidden_size", 1024), getattr(config, "patch_size", 14)
        return 4 * 16 * width * self._most_values // (3 * patch**2)

    def decode(self, entry: Entry, draws: Sequence[float] | None = None) -> Inputs:
        turns = Conversation.from_text(entry[0][0]).turns
        inputs, places, at = self._inputs(turns), list[int](), 0
        ids = inputs["input_ids"][0].tolist()
        for answer in self._answers(turns):
            start = next(
                (n for n in range(at, len(ids)) if ids[n] == answer[0] and ids[n : n + len(answer)] == answer), None
            )
            if start is None:
                raise self._untrainable()
            places += range(start + _CONTEXT, at := start + len(answer))
        return inputs | {_PLACES: np.array(places, np.int64)}

    def losses(
        self, network: MediaNetwork, rows: list[Inputs], rng_key: RngKey | None, options: ForwardOptions
    ) -> Tensor:
        states, targets, caught = [], [], list[Tensor]()

        def catch(module: object, given: tuple[Tensor, ...]) -> Tensor:
            caught.append(given[0][0])
            return given[0][:, :1].detach()

        for place, row in enumerate(rows):
            inputs = {name: upload(array, network.device) for name, array in row.items()}
            places, key = inputs.pop(_PLACES), rng_key and replace(rng_key, slots=rng_key.slots[place : place + 1])
            with (
                network.model.get_output_embeddings().register_forward_pre_hook(catch),
                network.image_features.reused() if network.image_features else nullcontext(),
            ):
                network.stock.run({**inputs, "use_cache": False}, key, options.recompute)
            states.append(caught.pop().index_select(0, places - 1))
            targets.append(inputs["input_ids"][0].index_select(0, places))
        return token_losses(network, states, targets, self.smoothing * bool(rng_key), options)

    def writing_tokens(self, lengths: Rows, how: Generation) -> Rows:
        """A layer's keys and values are under a sixth of what it holds as it runs."""
        layers = self.source.config.get_text_config().num_hidden_layers
        return lengths + how.beams * (lengths + (how.max_new_tokens or self.usage["max_new_tokens"])) * layers // 6

    def write(
        self, network: MediaNetwork, entries: Sequence[Entry], how: Generation, watch: Watch | None
    ) -> list[Prediction]:
        return [self._answer(network, entry, how, watch, place) for place, entry in enumerate(entries)]

    def _answer(
        self, network: MediaNetwork, entry: Entry, how: Generation, watch: Watch | None, place: int
    ) -> Prediction:
        turns = Conversation.from_text(entry[0][0]).question().turns
        inputs = {name: upload(array, network.device) for name, array in self._inputs(turns, asks=True).items()}
        read, most = inputs["input_ids"].shape[1], how.max_new_tokens or self.usage["max_new_tokens"]

        def text_of(ids: Tensor) -> str:
            return self.tokenizer.decode(ids[0, read:].tolist(), skip_special_tokens=True).lstrip()

        def stops(ids: Tensor, scores: object, **_: object) -> Tensor:
            assert watch
            return ids.new_full((len(ids),), watch(place, Partial(text_of(ids), read, ids.shape[1] - read))).bool()

        more = {"stopping_criteria": [stops]} if watch and how.beams == 1 else {}
        ids = network.model.generate(**inputs, **generate_options(how), **more, max_new_tokens=most)
        has_ended = int(ids[0, -1]) in np.atleast_1d(network.model.generation_config.eos_token_id)
        return {"text": text_of(ids), "finish_reason": "stop" if has_ended else "length"}

    def show(self, entry: Entry) -> str:
        inputs = self.decode(entry)
        ids, places = inputs["input_ids"][0], {*inputs[_PLACES].tolist()}
        return marked(self.tokenizer, ids, ["" if place in places else None for place in range(len(ids))])

    def ready(self, model: Model) -> None:
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "."}]
        known, last = np.atleast_1d(model.generation_config.eos_token_id).tolist(), self._answers(turns)[0][-1]
        stops = [*known, *[last] * (last in self.tokenizer.added_tokens_decoder)]
        set_generation(
            model, [*dict.fromkeys(stop for stop in stops if stop is not None)], self.usage["max_new_tokens"]
        )

    def _cost_of_image(self, width: int, height: int) -> tuple[int, int]:
        """The tokens that the processor adds for one, and the numbers in its pixels."""
        from PIL import Image

        text = self._rendered([{"role": "user", "content": [{"type": "image"}]}])
        found = self._processed(text, [Image.new("RGB", (width, height))])
        return found["input_ids"].shape[1] - len(self._ids(text)), found["pixel_values"].size

    def _inputs(self, turns: list[Turn], asks: bool = False) -> Inputs:
        return self._processed(self._rendered(turns, asks), [images.read(part["image"]) for part in image_parts(turns)])

    def _processed(self, text: str, pictures: list[Any]) -> Inputs:
        """Here each array has an axis for the batch, where the processor gives it one."""
        found = self.processor(
            text=[text], images=[pictures] if pictures else None, add_special_tokens=False, return_tensors="np"
        )
        return {name: np.asarray(array) for name, array in found.items()}

    def _rendered(self, turns: list[Turn], asks: bool = False) -> str:
        def part_of(part: dict[str, Any]) -> dict[str, str]:
            if part["type"] == "image":
                return {"type": "image"}
            # A zero-width space keeps a special token's name plain text.
            return {
                "type": "text",
                "text": self._special.sub(lambda name: f"{name[0][0]}\u200b{name[0][1:]}", part["text"]),
            }

        def parts(content: Any) -> list[dict[str, str]]:
            return [*map(part_of, content if isinstance(content, list) else [{"type": "text", "text": content}])]

        given = [{"role": turn["role"], "content": parts(turn["content"])} for turn in turns]
        return self.processor.apply_chat_template(given, tokenize=False, add_generation_prompt=asks)

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _answers(self, turns: list[Turn]) -> list[list[int]]:
        """The tokens of each that is trained, up to its end-of-turn token, after a few of its prompt's."""
        answers = []
        for place in (place for place, turn in enumerate(turns) if place and is_trained(turn)):
            prompt, whole = (
                self._ids(self._rendered(turns[:place], True)),
                self._ids(self._rendered(turns[: place + 1]).rstrip()),
            )
            shared = next(
                (n for n, pair in enumerate(zip(prompt, whole, strict=False)) if pair[0] != pair[1]), len(prompt)
            )
            if not _CONTEXT <= shared < len(whole):
                raise self._untrainable()
            answers.append(whole[shared - _CONTEXT :])
        return answers

    def _untrainable(self) -> ModelError:
        return self.source.refusal(
            self.source.head, "has a chat template that rewrites answers, so they cannot be marked"
        )
