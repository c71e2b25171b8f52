import threading

import pytest

from ctloc_db.concurrency import map_in_threads


def test_results_keep_input_order():
    second_done = threading.Event()

    def process_item(number):
        assert second_done.wait(60) if number == 0 else not second_done.set()
        return number

    assert list(map_in_threads(process_item, range(20), 2)) == list(range(20))


def test_read_ahead_is_bounded():
    items = iter(range(1000))
    assert next(map_in_threads(str, items, 3)) == "0"
    assert next(items) < 10


def test_single_item_starts_no_thread():
    assert list(map_in_threads(lambda _: threading.get_ident(), [0], 4)) == [threading.get_ident()]


@pytest.mark.parametrize("count", [0, 1, 3])
def test_results_precede_iterator_exception(count):
    def iter_items():
        yield from range(count)
        raise KeyError

    results = []
    with pytest.raises(KeyError):
        results.extend(map_in_threads(abs, iter_items(), 2))
    assert results == list(range(count))
