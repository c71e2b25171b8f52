"""`review` on a large archive."""

from functools import partial

from benchmarks.bench import Bench, print_header, print_row, time_median_ms
from benchmarks.synthetic.archive import ensure_review_database

_QUERIES: dict[str, dict[str, object]] = {
    "the whole archive": {},
    "at l3, the best of each study": {"at": "l3", "best_per_study": True},
    "touches liver": {"touches": "liver"},
    "covers t12:l3, in one month": {"covers": "t12:l3", "since": "2020-01-01", "until": "2020-01-31"},
    "covers head:pelvis, which nothing does": {"covers": "head:pelvis"},
}


def measure(bench: Bench) -> None:
    volume_count = bench.choose_size(50_000, 500)
    with bench.connect(ensure_review_database(bench, volume_count)) as client:
        print_header("Review: ms (and results)", "first 100", f"{volume_count:,} volumes")
        for name, query in _QUERIES.items():
            job = partial(client.review, limit=100, **query)
            print_row(name, f"{time_median_ms(job, 0.3):.0f} ({len(job())})")
