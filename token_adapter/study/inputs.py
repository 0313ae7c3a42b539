"""Giving photos to another library's model, through its own preprocessing."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from importlib import import_module
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from token_adapter.errors import InputError
from token_adapter.io.photos import PACKAGED_PHOTOS, as_pixels, find_photos, read_photo
from token_adapter.patch.detectors import class_heads

POINTS_PER_SIDE = 4  # of the grid that prompts SAM
# What an open-vocabulary detector looks for, where the user's inputs do not say.
EVERYDAY_THINGS = (
    "person, face, hat, bag, car, bus, bicycle, boat, airplane, rocket, sign, flag, tower, cat, "
    "dog, horse, bird, wild animal, eye, plant, cup, plate, bottle, spoon, food, fruit, coin, "
    "ball, chair, table, bed, screen, camera, book, clock, lamp"
)


def packaged_photos() -> list[NDArray[np.uint8]]:
    """Return our few photos, and mosaics of four, which have smaller and more objects."""
    photos = [Image.fromarray(read_photo(path)) for path in find_photos([PACKAGED_PHOTOS])]
    tiles = [np.asarray(ImageOps.fit(photo, (320, 240))) for photo in photos]
    for first in range(0, len(tiles), 2):
        a, b, c, d = (tiles[(first + step) % len(tiles)] for step in (0, 1, 3, 6))
        photos.append(Image.fromarray(np.vstack([np.hstack([a, b]), np.hstack([c, d])])[:, ::-1]))
    return [np.asarray(photo) for photo in photos]


class Feeder:
    """Turns photos into inputs of `model`, and calls it on those or on the user's own inputs."""

    def __init__(self, model: Any, pipeline: Any = None, processor: Any = None) -> None:
        """`processor` is one of transformers, or any function from a PIL image to an input."""
        if processor is not None and not callable(processor):
            raise InputError(f"processor must be a processor or a function, got {processor!r}")
        self.model, self.pipeline, self.processor = model, pipeline, processor
        self.library = type(model).__module__.partition(".")[0]
        self._queries: Tensor | None = None  # of `EVERYDAY_THINGS`

    def input_of(self, given: Any) -> Any:
        """A tensor, a tuple of arguments or a dict of them is an input already."""
        if isinstance(given, Tensor | tuple | Mapping):
            return given
        model, pixels = self.model, as_pixels(given)
        if hasattr(model, "prepare"):
            return model.prepare(pixels)
        weight, picture = next(model.parameters()), Image.fromarray(pixels)
        if self.processor is not None and not hasattr(self.processor, "from_pretrained"):
            made = self.processor(picture)
            return made[None].to(weight) if isinstance(made, Tensor) and made.dim() == 3 else made
        if self.library == "transformers" or self.processor is not None:
            return {
                name: tensor.to(weight if tensor.is_floating_point() else weight.device)
                for name, tensor in self._for_transformers(picture).items()
            }
        if self.library == "timm":
            data = import_module("timm.data")
            config = data.resolve_model_data_config(model)
            if size := getattr(getattr(model, "patch_embed", None), "img_size", None):
                config["input_size"] = 3, *size
            return data.create_transform(**config)(picture)[None].to(weight)
        if self.library == "torchvision":  # all its Swins were trained alike
            presets = import_module("torchvision.models").Swin_T_Weights.DEFAULT.transforms()
            return presets(picture)[None].to(weight)
        raise InputError(
            f"{type(model).__name__} does not say how it takes a photo: pass processor=, or "
            "some of its inputs as photos, each a tensor, or a tuple or dict of arguments"
        )

    def call(self, model: Any, given: Any) -> Any:
        if hasattr(model, "prepare"):
            return model([given])
        if not isinstance(given, Mapping):
            return model(*given) if isinstance(given, tuple) else model(given)
        is_prompted = any(key.startswith("input_") for key in given)  # by words, points or boxes
        if hasattr(model, "get_image_features") and not is_prompted:  # as CLIP has
            return model.get_image_features(**given)
        return model(**given)

    def finish(self, model: Any, given: Any, output: Any) -> Any:
        """Score our prompts for all `EVERYDAY_THINGS`. Only one of them was timed."""
        if self._queries is not None and given["input_ids"] is self._prompt:
            tokens = output.image_embeds.flatten(1, 2)
            output["logits"], _ = model.class_predictor(tokens, self._queries)
        return output

    def _for_transformers(self, picture: Image.Image) -> Mapping[str, Tensor]:
        config: Any = getattr(self.model, "config", None)
        family, images = getattr(config, "model_type", ""), self._image_processor
        if family == "oneformer":
            pixels = images([picture], ["panoptic"], return_tensors="pt")["pixel_values"]
            task = self._tokens("the task is panoptic", config.task_seq_len, "max_length")
            return {"pixel_values": pixels, "task_inputs": task.input_ids * task.attention_mask}
        inputs = images(images=picture, return_tensors="pt")
        if family.endswith("grounding-dino"):
            phrases = EVERYDAY_THINGS.replace(",", ".") + "."
            return {**inputs, **self._tokens(phrases, config.max_text_len)}
        if hasattr(self.model, "prompt_encoder"):  # SAM
            stretched = inputs["pixel_values"].shape[2:]  # SAM 2 does not pad
            height, width = inputs.get("reshaped_input_sizes", [stretched])[0]
            steps = (torch.arange(POINTS_PER_SIDE) + 0.5) / POINTS_PER_SIDE
            points = torch.cartesian_prod(steps * width, steps * height)[None, :, None]
            return {"pixel_values": inputs["pixel_values"], "input_points": points}
        return {**inputs, "input_ids": self._prompt} if class_heads(self.model) else inputs

    def _tokens(self, text: Any, most: int | None = None, padding: str = "longest") -> Any:
        options = {"max_length": most, "truncation": bool(most), "padding": padding}
        return self._tokenizer(text, **options, return_tensors="pt")

    @cached_property
    def _image_processor(self) -> Any:
        if hasattr(self.processor, "preprocess"):
            return self.processor
        return self._loaded("image_processor", "AutoImageProcessor")

    @cached_property
    def _tokenizer(self) -> Any:
        return self._loaded("tokenizer", "AutoTokenizer")

    @cached_property
    def _prompt(self) -> Tensor:
        texts = [f"a photo of a {name}" for name in EVERYDAY_THINGS.split(", ")]
        tokens = self._tokens(texts).to(self.model.device)
        towers = next(self.model.children())
        with torch.no_grad():
            self._queries = towers.get_text_features(**tokens).pooler_output[None]
        return tokens["input_ids"][:1]

    def _loaded(self, part: str, loader: str) -> Any:
        for holder in (self.processor, self.pipeline):
            if getattr(holder, part, None) is not None:
                return getattr(holder, part)
        source = self.model.name_or_path
        advice = "pass its processor as processor=, or some of its inputs as photos"
        if not source:
            raise InputError(f"the model was built from a config, and names no {part}: {advice}")
        try:
            return getattr(import_module("transformers"), loader).from_pretrained(source)
        except (OSError, ValueError) as error:
            raise InputError(f"there is no {part} at {source!r}: {advice}") from error
