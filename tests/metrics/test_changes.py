import torch

from token_adapter.metrics.ap import Objects
from token_adapter.metrics.changes import object_changes, summarise_changes


def objects(*rows):
    """A row is a class, a square's corner and side, and a score."""
    kinds, corners, sides, scores = torch.tensor(rows).t()
    return Objects(kinds.long(), torch.stack([corners] * 2 + [corners + sides] * 2, dim=1), scores)


def test_objects_lost_and_gained_equal_a_count_by_hand():
    metric = object_changes(lambda found: found, 0.5)
    before = objects((0, 0, 10, 0.9), (1, 50, 50, 0.8), (2, 200, 100, 0.6), (0, 400, 10, 0.1))
    # The first is found twice, the second changes its class, and the third fades.
    after = objects((0, 1, 10, 0.9), (0, 0, 10, 0.7), (2, 50, 50, 0.8), (2, 200, 100, 0.4))
    burst = objects((0, 0, 10, 0.9), *((1, 20 * place, 10, 0.6) for place in range(1, 8)))
    tallies = [metric.match(one, metric.as_truth(before)) for one in (after, burst)]
    changes = summarise_changes(tallies[:1])
    assert changes[:5] == (0.5, 3, 2, 2, 0)
    assert changes.by_class == {2: (1, 1), 1: (1, 0), 0: (0, 1)}
    assert changes.by_size == {"small": (0, 1), "medium": (1, 1), "large": (1, 0)}
    assert metric.score(tallies, torch.ones(1, 2)) == 50
