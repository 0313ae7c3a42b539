import pytest

from token_adapter.io.threads import prefetch


@pytest.mark.parametrize("threads", [0, 1, 3])
def test_results_come_in_order_and_little_is_read_ahead(threads):
    read = []
    sources = (read.append(number) or number for number in range(50))
    for number, square in enumerate(prefetch(lambda x: x * x, sources, threads, 4)):
        assert square == number**2 and len(read) <= number + 4
    assert len(read) == 50


@pytest.mark.parametrize("in_work", [False, True])
def test_what_came_before_a_fault_is_not_lost(in_work):
    def invert(number):
        return 6 // number

    sources, found = [3, 2, 1, 0, 1], []
    results = prefetch(invert, sources, 2) if in_work else prefetch(int, map(invert, sources), 2)
    with pytest.raises(ZeroDivisionError):
        found.extend(results)
    assert found == [2, 3, 6]
