"""Drawing one scene: textured things, in any colour, scattered over regions of stuff."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Field = NDArray[np.floating]
Region = NDArray[np.bool_]
Random = np.random.RandomState  # its streams are frozen across numpy versions

SHORT_SIDE, LONG_SIDES = 192, (192, 224, 256, 320)
LEAST_VISIBLE = 0.6  # no thing is hidden beyond this share of itself
SMALLEST_AREA = 80


class Scene(NamedTuple):
    image: NDArray[np.uint8]  # (H, W, 3)
    ids: NDArray[np.int32]  # (H, W): segment ids, from 1
    classes: dict[int, int]  # segment id to index in CLASSES


def _star(u: Field, v: Field) -> Region:
    return np.hypot(u, v) < 0.85 + 0.3 * np.cos(5 * np.arctan2(v, u))


# Outlines take coordinates in radii, and textures in pixels. Colour says nothing about the class.
_THINGS: dict[str, tuple[Callable[[Field, Field], Region], Callable[[Field, Field], Field]]] = {
    "ball": (lambda u, v: np.hypot(u, v) < 0.9, lambda x, y: np.cos(x) + np.cos(y) - 0.9),
    "crate": (
        lambda u, v: (abs(u) < 0.95) & (abs(v) < 0.7),
        lambda x, y: np.sin(0.6 * x) * np.sin(0.6 * y),
    ),
    "sail": (lambda u, v: (v > -0.65) & (1.6 * abs(u) < 1.15 - v), lambda x, y: np.sin(1.1 * x)),
    "ring": (
        lambda u, v: abs(np.hypot(u, v) - 0.78) < 0.26,
        lambda x, y: np.sin(10 * np.arctan2(y, x)),
    ),
    "star": (_star, lambda x, y: np.sin(np.hypot(x, y))),
    "rod": (lambda u, v: (abs(u) < 1.3) & (abs(v) < 0.14), lambda x, y: np.sin(0.7 * x)),
}
_RADII = {"ring": (14, 40), "star": (12, 40), "rod": (24, 44)}
_DEFAULT_RADII = 9, 40


def _noise(random: Random, x: Field, y: Field, across: float, down: float) -> Field:
    """Smooth noise of about unit size, with the given frequencies in radians per pixel."""
    waves = random.normal(size=(8, 3)) * (across, down, 10)
    return sum((np.sin(a * x + b * y + c) for a, b, c in waves.tolist()), np.zeros_like(x)) / 2


def _bricks(random: Random, x: Field, y: Field) -> Field:
    height = random.uniform(9, 14)
    joint = (y % height < 2) | ((x + height * (y // height)) % (2 * height) < 2)
    return 2.0 * joint + 0.3 * _noise(random, x, y, 0.2, 0.2)


_STUFF: dict[str, tuple[tuple[int, int, int], Callable[[Random, Field, Field], Field]]] = {
    "sky": ((150, 175, 205), lambda random, x, y: _noise(random, x, y, 0.025, 0.05)),
    "water": ((80, 125, 160), lambda random, x, y: _noise(random, x, y, 0.08, 0.7)),
    "grass": ((95, 135, 85), lambda random, x, y: _noise(random, x, y, 1.2, 0.2)),
    "wall": ((150, 110, 95), _bricks),
}

THINGS, STUFF = tuple(_THINGS), tuple(_STUFF)
CLASSES = THINGS + STUFF


def draw_scene(random: Random) -> Scene:
    height, width = random.permutation([SHORT_SIDE, random.choice(LONG_SIDES)])
    y, x = np.mgrid[:height, :width].astype(np.float32)
    scene = Scene(np.zeros((height, width, 3), np.uint8), np.zeros((height, width), np.int32), {})
    _draw_stuff(random, scene, x, y)
    full_areas: dict[int, int] = {}
    for _ in range(random.randint(5, 12)):
        _try_thing(random, scene, x, y, full_areas)
    grain = random.normal(0, 4, scene.image.shape)
    visible = {index: scene.classes[index] for index in np.unique(scene.ids).tolist()}
    return Scene((scene.image + grain).clip(0, 255).astype(np.uint8), scene.ids, visible)


def _draw_stuff(random: Random, scene: Scene, x: Field, y: Field) -> None:
    """Lay two or three bands with wavy borders, at any tilt."""
    kinds = random.permutation(len(STUFF))[: random.randint(2, 4)].tolist()
    angle = random.normal(0, 0.6)
    depth = y * np.cos(angle) + x * np.sin(angle) + 8 * _noise(random, x, y, 0.025, 0.025)
    for index, kind in enumerate(kinds):
        share = (index + random.uniform(-0.25, 0.25)) / len(kinds) if index else 0
        region = depth >= np.quantile(depth, share)
        colour, texture = _STUFF[STUFF[kind]]
        shade = 20 * texture(random, x[region], y[region])
        _paint(
            scene, region, colour + random.uniform(-30, 30, 3) + shade[:, None], len(THINGS) + kind
        )


def _try_thing(random: Random, scene: Scene, x: Field, y: Field, areas: dict[int, int]) -> None:
    """Draw a thing, unless too little would show of it or of one beneath it."""
    kind = random.randint(len(THINGS))
    outline, texture = _THINGS[THINGS[kind]]
    radius = np.exp(random.uniform(*np.log(_RADII.get(THINGS[kind], _DEFAULT_RADII))))
    angle = random.uniform(0, 2 * np.pi)
    x, y = x - random.uniform(0.06, 0.94) * x.max(), y - random.uniform(0.06, 0.94) * y.max()
    x, y = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    region = outline(x / radius, y / radius)
    showing = np.bincount(scene.ids[~region], minlength=len(scene.classes) + 1)
    if region.sum() < SMALLEST_AREA or any(showing[i] < LEAST_VISIBLE * areas[i] for i in areas):
        return
    pattern = np.clip(0.5 + 2 * texture(x[region], y[region]), 0, 1)[:, None]
    base = random.uniform(20, 255, 3)
    contrast = random.uniform(50, 110) * (-1 if base.mean() > 128 else 1)
    areas[_paint(scene, region, base + contrast * pattern, kind)] = int(region.sum())


def _paint(scene: Scene, region: Region, colours: Field, category: int) -> int:
    segment = len(scene.classes) + 1
    scene.image[region], scene.ids[region] = colours.clip(0, 255), segment
    scene.classes[segment] = category
    return segment
