"""The judgement of `make bench-cliffs`, on made-up times."""

import cliffs

SIZES = [1 << shift for shift in range(16, 24)]


def rows_of(times):
    return [
        {"op": "all_reduce", "type": "float32", "bytes": size, "results": [{"name": "goccl", "time_us": time}]}
        for size, time in times.items()
    ]


def count_cliffs(monkeypatch, first, later):
    monkeypatch.setattr(cliffs, "measure", lambda sizes, _: rows_of({size: later[size] for size in sizes}))
    rows = rows_of(first)
    return cliffs.report("a sweep", rows, cliffs.confirm(rows, []))


def test_a_busy_stretch_of_many_sizes_is_no_cliff(monkeypatch):
    quiet = {size: size for size in SIZES}
    busy = {size: size if size == SIZES[0] else 2 * size for size in SIZES}
    assert count_cliffs(monkeypatch, busy, quiet) == 0


def test_a_jump_that_every_run_has_is_a_cliff(monkeypatch):
    times = {size: size if size < SIZES[4] else 2 * size for size in SIZES}
    assert count_cliffs(monkeypatch, times, times) == 1


def test_a_machine_that_stays_slower_after_some_size_has_no_cliff(monkeypatch):
    slower = {size: 2 * size for size in SIZES}
    changing = {size: size if size < SIZES[4] else 2 * size for size in SIZES}
    assert count_cliffs(monkeypatch, changing, slower) == 0


def test_a_busy_moment_does_not_hide_the_cliff_after_it(monkeypatch):
    times = {size: size if size < SIZES[4] else 2 * size for size in SIZES}
    assert count_cliffs(monkeypatch, times | {SIZES[3]: 2 * SIZES[3]}, times) == 1
