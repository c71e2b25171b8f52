"""The search, and `add`, as the atlas grows. The queries are the held-out patients of dicom/."""

import statistics
from functools import partial

import numpy as np

from benchmarks.bench import Bench, print_header, print_row, time_median_ms, time_once_ms
from benchmarks.synthetic.atlas import ensure_atlas_database, get_atlas_sizes
from benchmarks.synthetic.series import THICK, write_series_batch
from ctloc_db.anatomy.labels import Annotation, label_slices
from ctloc_db.anatomy.scale import BODY_HEIGHT_MM
from ctloc_db.catalog.context import Context
from ctloc_db.imaging.read import read_scans
from ctloc_db.inference.pipeline import extract_features
from ctloc_db.prediction.neighbours import MemoryAtlas, Neighbours, rerank_neighbours
from ctloc_db.prediction.vote import compute_votes
from ctloc_db.store import atlas_search
from tests.support.truth import read_landmarks

_SERIES = ("chest-implicit", "abdomen-5mm", "chest-jpegls", "pelvis-prone")


def measure(bench: Bench) -> None:
    columns = []
    for size in get_atlas_sizes(bench):
        with bench.open_context(ensure_atlas_database(bench, size)) as context:
            columns.append(_measure_search(bench, context))
        columns[-1] |= _measure_client_calls(bench, ensure_atlas_database(bench, size))
    print_header(
        "The starter atlas, and a site's of this size",
        "",
        *(f"{size:,} slices" for size in get_atlas_sizes(bench)),
    )
    for name in columns[0]:
        print_row(name, *(column[name] for column in columns))


def _measure_search(bench: Bench, context: Context) -> dict[str, float]:
    model, vectors, true_mm = context.get_model(), [], []
    k1, k2 = model.settings.k1, model.settings.k2
    for name in _SERIES:
        (volume,) = read_scans(bench.get_series_path(name))
        vectors.append(
            model.compute_vectors(extract_features(volume, model.descriptor, np.arange(len(volume))).values)
        )
        landmarks = [
            Annotation.from_landmark(*pair) for pair in read_landmarks(bench.shared / "dicom", name).items()
        ]
        true_mm.append(
            BODY_HEIGHT_MM * (label_slices(volume.z_mm, landmarks) if landmarks else volume.z_mm * np.nan)
        )
    queries = np.concatenate(vectors)

    with context.database.snapshot() as connection:
        memory_atlas = MemoryAtlas(**atlas_search.read_atlas_vectors(connection, model.id, queries.shape[1]))
        exact = memory_atlas.search(queries, k1, k2)
        indexed = atlas_search.search_stage_one_indexed(connection, model.id, queries, k1, k2)
    actual = rerank_neighbours(Neighbours.from_rows(len(queries), **indexed), k1, k2)

    def compute_error_mm(neighbours: Neighbours) -> float:
        return float(np.nanmean(np.abs(compute_votes(neighbours, True).height_mm - np.concatenate(true_mm))))

    return {
        "exact neighbours that the HNSW index finds (%)": f"{_compute_recall(actual, exact):.2f}",
        "a slice's mean error, exact search (mm)": compute_error_mm(exact),
        "a slice's mean error, HNSW index (mm)": compute_error_mm(actual),
    }


def _measure_client_calls(bench: Bench, database: str) -> dict[str, float]:
    chest = bench.get_series_path("chest-implicit")
    landmarks = read_landmarks(chest.parent, chest.name)
    with bench.copy_database(database) as copy, bench.connect(copy) as client:
        return {
            "`locate` one slice (ms)": time_median_ms(partial(client.locate, min(chest.iterdir()))),
            "`locate` 99 slices (ms)": time_median_ms(partial(client.locate, chest)),
            "`find --like` a slice, 10 matches (ms)": time_median_ms(
                partial(client.find, like=min(chest.iterdir()))
            ),
            "`add` 99 slices (ms)": statistics.median(
                time_once_ms(partial(client.add, directory, landmarks=landmarks))
                for directory in write_series_batch(bench, 3, THICK[:1])
            ),
        }


def _compute_recall(actual: Neighbours, exact: Neighbours) -> float:
    same_volume = actual.volume_id[:, :, None] == exact.volume_id[:, None, :]
    same_slice = actual.slice_index[:, :, None] == exact.slice_index[:, None, :]
    return float(100 * (same_volume & same_slice).any(1).mean())
