"""Evaluation runs of synthetic predictions."""

import numpy as np

from ctloc_db.store import runs
from ctloc_db.store.database import Database
from ctloc_db.store.runs import NewRun, Predictions, RunVolume

SLICES, NEIGHBOURS = 250, 3


def store_run(database: Database, scans: int) -> int:
    rng, index = np.random.default_rng(0), np.arange(SLICES)
    volumes = [
        RunVolume(scan, None, str(scan), str(scan), None, "AB"[scan % 2], 2.5) for scan in range(scans)
    ]
    predictions = []
    for scan in range(scans):
        true = rng.uniform(0, 1000) + 2.5 * index
        predicted = true + 8 * rng.standard_t(3, SLICES)
        slices = index.repeat(NEIGHBOURS)
        ranks = np.tile(np.arange(1, NEIGHBOURS + 1), SLICES)
        neighbour_scans, heights = rng.integers(0, scans, len(slices)), predicted.repeat(NEIGHBOURS).round(2)
        values_mm = np.array([2.5 * index, true, predicted, predicted - 20, predicted + 20])
        votes = [slices, ranks, neighbour_scans, slices, heights, ranks / 10]
        predictions.append(
            Predictions(
                scan,
                "slice",
                index,
                values_mm,
                index > 9,
                np.full(SLICES, None),
                votes,
                np.full(SLICES, None),
            )
        )
    run = NewRun(method="test", model="synthetic", model_version=1, settings={}, contexts=["slice"], swept=[])
    with database.transaction() as connection:
        run_id = runs.insert_run(connection, run, volumes, predictions)
        runs.analyse_tables(connection)
    return run_id
