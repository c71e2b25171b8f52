"""The share of a series' bytes that `fetch` transfers from Orthanc for 40 mm."""

from benchmarks.bench import Bench, print_header, print_row
from tests.support.orthanc import run_orthanc

_SERIES = {"uncompressed": "chest-implicit", "JPEG-LS": "chest-jpegls"}
_RANGE = (1298 / 1700, "carina")


def measure(bench: Bench) -> None:
    print_header(
        "Fetching 40 mm from Orthanc", "series", "slices", "fetched", "bytes moved if indexed", "if not"
    )
    directory = bench.reset_temp_directory()
    with (
        run_orthanc(directory / "pacs") as pacs,
        bench.copy_database(bench.ensure_starter_database()) as database,
        bench.connect(database) as client,
    ):
        for label, name in _SERIES.items():
            url = pacs.upload(series := bench.get_series_path(name))
            size = sum(file.stat().st_size for file in series.iterdir())
            (unindexed,) = client.fetch(url, range=_RANGE, out=directory / name)
            (indexed,) = client.fetch(client.index(url)[0].volume, range=_RANGE, out=directory / name)
            shares = (f"{fetched.bytes_moved / size:.1%}" for fetched in (indexed, unindexed))
            print_row(label, indexed.volume_slice_count, indexed.slice_count, *shares)
