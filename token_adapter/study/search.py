"""Narrowing many candidates down to a short list, for an accuracy budget or for a speed.

Candidates race on a few images, ranked by speed and by their metric against the unreduced
predictions. Only those that last are scored in full, and only that score decides.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from operator import attrgetter

from token_adapter.setting import Setting
from token_adapter.study.candidates import SearchSpace
from token_adapter.study.screening import Screening

logger = logging.getLogger(__name__)

ROUNDS = ((4, 20), (12, 10), (32, 6))  # images, and how many candidates go on at least
WORTHWHILE = 1.03  # the smallest ratio of times that counts as a gain
WORTH_SCORING = 1.06  # over the best so far: scoring in full is most of a search's time
SURE_IMAGES = 12  # from here on an interval is trusted to rule a candidate out
REFINEMENTS, FINALISTS = 2, 3
PROBED = 0.25  # of the grid


class Search:
    """`effort`, up to 1, thins the candidates and the images when time is short."""

    def __init__(
        self, trial: Screening, space: SearchSpace, images: Sequence[int], effort: float = 1.0
    ) -> None:
        self.trial, self.space, self.images, self.effort = trial, space, images, effort
        self.base = trial.base
        self.rounds = [
            (images[: max(3, round(count * effort))], max(3, round(kept * effort)))
            for count, kept in ROUNDS
        ]
        self.seen: dict[Setting, Sequence[int]] = {}  # every candidate, and its images
        self.scored: list[Setting] = []  # those that lasted

    def measure(
        self, settings: Sequence[Setting], images: Sequence[int], verb: str
    ) -> Sequence[int]:
        subject = settings[0].name if len(settings) == 1 else f"{len(settings)} settings"
        images = self.trial.measure(settings, images, f"{verb} {subject}")
        for setting in settings:
            self.seen[setting] = max(self.seen.get(setting, ()), images, key=len)
        return images

    def _scoring_images(self) -> tuple[Sequence[int], Sequence[int]]:
        """Return those of a first look, and all."""
        count = max(SURE_IMAGES, round(len(self.images) * self.effort))
        return self.images[: max(SURE_IMAGES, count // 3)], self.images[:count]

    def speed(self, setting: Setting) -> float:
        return 1.0 if setting == self.base else self.trial.speed(setting, self.seen[setting])

    def reaching(self, settings: Iterable[Setting], speed_up: float) -> list[Setting]:
        return [setting for setting in settings if self.speed(setting) >= speed_up]

    def untried_neighbours(self, settings: Sequence[Setting]) -> list[Setting]:
        neighbours = (near for setting in settings for near in self.space.near(setting))
        return [near for near in neighbours if near not in self.seen]

    def damages(self, settings: Sequence[Setting]) -> dict[Setting, float]:
        """Measure all on the screening images that all have seen."""
        common = set(self.rounds[-1][0]).intersection(*(self.seen[s] for s in settings))
        images = [image for image in self.rounds[-1][0] if image in common]
        return {setting: self.trial.damage(setting, images) for setting in settings}

    def race(self, settings: Sequence[Setting]) -> list[Setting]:
        settings = self.trial.in_time(list(dict.fromkeys(settings)), self.rounds[0][0])
        for images, kept in self.rounds:
            if settings:
                self.measure(settings, images, "Screening")
                settings = self.promising(settings, kept)
        self.scored += settings
        return settings

    def promising(self, settings: Sequence[Setting], kept: int) -> list[Setting]:
        raise NotImplementedError

    def frontier(self, settings: Sequence[Setting]) -> list[Setting]:
        """Return those that no faster setting beats, slowest first."""
        frontier: list[Setting] = []
        damages = self.damages(settings)
        for setting in sorted(settings, key=self.speed, reverse=True):
            if not frontier or damages[setting] < damages[frontier[-1]]:
                frontier.append(setting)
        return frontier[::-1]

    def precisions(self) -> list[Setting]:
        """Return those that gain, fastest first. Of two about as fast, the gentler leads."""
        settings = [self.space.exact] if self.space.exact != self.base else []
        settings += [replace(self.space.exact, precision=name) for name in self.space.precisions]
        while settings:
            try:
                self.measure(settings, self.rounds[1][0], "Screening")
                break
            except FloatingPointError as error:
                if self.trial.running not in settings:
                    raise
                logger.warning("%s is left out: %s", self.trial.running.name, error)
                settings.remove(self.trial.running)
        settings = [setting for setting in settings if self.speed(setting) > WORTHWHILE]
        self.scored += settings
        damages, fastest = self.damages(settings), max(map(self.speed, settings), default=1.0)
        return sorted(settings, key=lambda s: (-min(self.speed(s), fastest / 1.1), damages[s]))


class WithinBudget(Search):
    """The fastest setting that loses at most `budget`, or the gentlest that is fast `enough`."""

    def run(self, budget: float, enough: float, suggested: Sequence[Setting]) -> list[Setting]:
        """Return the winner, and then what to fall back on."""
        self.budget, self.enough, precisions = budget, enough * WORTHWHILE, self.precisions()
        exact = [setting for setting in precisions if setting.precision == self.base.precision]
        sufficient = self.reaching(exact, self.enough)
        first = next(filter(self._leaves_room, sufficient + precisions), self.base)
        self.accepted = [self.base, *exact, first]
        if not self._is_done():
            self._reduce(replace(self.space.exact, precision=first.precision), suggested)
        return list(dict.fromkeys(reversed(self.accepted)))

    @property
    def best(self) -> Setting:
        return self.accepted[-1]

    def _reduce(self, base: Setting, suggested: Sequence[Setting]) -> None:
        """Try fewer tokens, then smaller inputs, and then the neighbours of the best."""
        frontier = self._climb([*on_base(suggested, base), *self._grid(base)])
        for _, sizes in groupby(self._smaller_inputs(base), attrgetter("zoom")):
            for setting in filter(self._is_worth_scoring, sizes):
                if not self.keeps_budget(setting):
                    break
                self.accepted.append(setting)
        for _ in range(REFINEMENTS):
            earlier = self.best
            beyond = [setting for setting in frontier if self.speed(setting) > self.speed(earlier)]
            frontier = self._climb(self.untried_neighbours([earlier, *beyond[:1]]))
            if self.best == earlier:
                break

    def _is_worth_scoring(self, setting: Setting) -> bool:
        return self.speed(setting) > self.speed(self.best) * WORTH_SCORING

    def _is_done(self) -> bool:
        return self.speed(self.best) >= self.enough or self.trial.is_late()

    def _leaves_room(self, precision: Setting) -> bool:
        """A third of the images will do if it loses little: what is built on it is scored too."""
        self.measure([precision], self._scoring_images()[0], "Scoring")
        drop, _ = self.trial.drop(precision, self.seen[precision])
        has_bursts = self.trial.has_bursts(precision, self.seen[precision])
        return (not has_bursts and drop <= self.budget / 2) or self.keeps_budget(precision)

    def _grid(self, base: Setting) -> list[Setting]:
        """Probe each method at a few points. One that is always far behind gets no more."""
        probes, grid = (self.space.grid(base, share) for share in (PROBED, self.effort))
        if len(self.space.methods) < 2 or self.trial.is_late():
            return grid
        self.measure(probes, self.rounds[0][0], "Screening")
        leading = self.frontier(probes)
        leading += self.frontier([setting for setting in probes if setting not in leading])[1:-1]
        families = {setting.family_beside(self.base) for setting in leading}
        return [
            setting
            for setting in grid
            if setting.family_beside(self.base) in families or not setting.spans
        ]

    def _smaller_inputs(self, base: Setting) -> list[Setting]:
        """They skip the race: a smaller input changes predictions more than it harms them."""
        settings = [] if self._is_done() else self.space.smaller_inputs(base)
        if settings:
            self.measure(settings, self.rounds[0][0], "Screening")
        return settings

    def _climb(self, pool: Sequence[Setting]) -> list[Setting]:
        """Bisect the pool's frontier for the last setting that keeps the budget."""
        frontier = [] if self._is_done() else self.frontier(self.race(pool))
        left = frontier
        while left and not self._is_done():
            fast = self.reaching(left, self.enough)
            middle = left.index(fast[0]) if fast else len(left) // 2
            if self.keeps_budget(left[middle]):
                self.accepted.append(left[middle])
                left = list(filter(self._is_worth_scoring, left[middle + 1 :]))
            else:
                left = left[:middle]
        return frontier

    def promising(self, settings: Sequence[Setting], kept: int) -> list[Setting]:
        left = list(filter(self._is_worth_scoring, settings))
        survivors: list[Setting] = []
        while left and len(survivors) < kept:
            layer = self.frontier(left)
            survivors += [setting for setting in layer if not self._is_ruled_out(setting)]
            left = [setting for setting in left if setting not in layer]
        return survivors

    def _is_ruled_out(self, setting: Setting) -> bool:
        if len(self.seen[setting]) < SURE_IMAGES:
            return False
        drop, margin = self.trial.drop(setting, self.seen[setting])
        return drop - margin > self.budget

    def keeps_budget(self, setting: Setting) -> bool:
        """Leave a standard error to spare, since the best of many looks better than it is."""
        self.scored.append(setting)
        first, images = self._scoring_images()
        drop, margin = self.trial.drop(setting, self.measure([setting], first, "Scoring"))
        if drop - margin / 4 > self.budget:  # the other images would seldom make up for that
            return False
        self.measure([setting], images, "Scoring")
        drop, margin = self.trial.drop(setting, self.seen[setting])
        has_bursts = self.trial.has_bursts(setting, self.seen[setting])
        return not has_bursts and drop + min(margin / 2, self.budget / 2) <= self.budget


class AtSpeed(Search):
    """The setting with the best score of those that reach `target`."""

    def run(self, target: float, suggested: Sequence[Setting]) -> list[Setting]:
        """Return the finalists, best first, and then faster ones in case those fall short."""
        self.target = target
        pool, smaller = list[Setting](), list[Setting]()
        for base in (self.base, *self.precisions()[:1]):
            if self.speed(base) < target:
                pool += [*on_base(suggested, base), *self.space.grid(base, self.effort)]
                smaller += self.space.smaller_inputs(base)
        if smaller:
            self.measure(smaller, self.rounds[0][0], "Screening")
        # The gentlest of each kind is scored whatever the race says, as `WithinBudget` explains.
        controls: dict[str, Setting] = {}
        for setting in self.reaching([*self.scored, *smaller], target):
            controls.setdefault(setting.family_beside(self.base), setting)
        lasting = self.race(pool)
        for _ in range(REFINEMENTS):
            fastest = sorted(self.seen, key=self.speed)[-1:]
            if not self.trial.is_late():
                lasting = self.race([*lasting, *self.untried_neighbours(lasting[:2] or fastest)])

        finalists = list(dict.fromkeys([*lasting[:FINALISTS], *controls.values()]))
        if finalists:
            self.scored += finalists
            images = self.measure(finalists, self._scoring_images()[1], "Scoring")
            finalists.sort(key=lambda setting: _or_zero(self.trial.drop(setting, images)[0]))
            finalists.sort(key=lambda setting: self.trial.has_bursts(setting, images))
        spare = [other for other in self.reaching(self.seen, target) if other not in finalists]
        return finalists + sorted(spare, key=self.damages(spare).__getitem__)

    def promising(self, settings: Sequence[Setting], kept: int) -> list[Setting]:
        enough = self.reaching(settings, self.target)
        return sorted(enough, key=self.damages(enough).__getitem__)[:kept]


def on_base(settings: Sequence[Setting], base: Setting) -> list[Setting]:
    return [replace(setting, precision=base.precision) for setting in settings if setting.reduces]


def _or_zero(value: float) -> float:
    return 0.0 if math.isnan(value) else value
