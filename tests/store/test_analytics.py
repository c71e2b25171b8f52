import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import psycopg
import pytest
from psycopg.conninfo import make_conninfo
from scipy import stats

import ctloc_db
from ctloc_db.anatomy.regions import REGIONS_MM, get_region
from ctloc_db.store import runs
from ctloc_db.store.runs import NewRun, OrganCase, Predictions, RunVolume

ANALYTICS_PAGE = (Path(__file__).parents[2] / "docs" / "analytics.md").read_text(encoding="utf-8")
CONTEXTS = ["slice", "volume"]
SLICE_COUNT = 150


def store_random_run(client, seed, scans=range(1, 7), organs=()):
    """Returns the run's id, and its predictions as dicts."""
    rng, records, predictions = np.random.default_rng(seed), [], []
    volumes = [
        RunVolume(
            scan_number,
            None,
            f"fingerprint{scan}",
            "p",
            None,
            ["GE", None][scan % 2],
            1.0 + scan % 3,
            0,
            scan == 6,
        )
        for scan_number, scan in enumerate(scans, 1)
    ]
    region_borders_mm = [low for low, _ in REGIONS_MM.values()]
    for volume, context in product(volumes, CONTEXTS):
        true = np.r_[region_borders_mm, rng.uniform(0, 1700, SLICE_COUNT - len(region_borders_mm))]
        predicted = np.where(
            rng.random(SLICE_COUNT) < 0.1, np.nan, true + 15 * rng.standard_t(2, SLICE_COUNT)
        )
        low, high = predicted - rng.uniform(5, 40, SLICE_COUNT), predicted + rng.uniform(5, 40, SLICE_COUNT)
        slice_indices, is_between_landmarks = np.arange(SLICE_COUNT), rng.random(SLICE_COUNT) < 0.6
        voter, height = (
            rng.integers(1, 6, SLICE_COUNT),
            (true + rng.normal(0, 25, SLICE_COUNT)).astype(np.float32),
        )
        votes = [
            slice_indices,
            np.ones_like(slice_indices),
            voter,
            slice_indices,
            height,
            np.zeros(SLICE_COUNT),
        ]
        values_mm = np.array([slice_indices, true, predicted, low, high])
        vertebrae = np.where(rng.random(SLICE_COUNT) < 0.05, "l3", None)
        predictions.append(
            Predictions(
                volume.scan,
                context,
                slice_indices,
                values_mm,
                is_between_landmarks,
                np.full(SLICE_COUNT, None),
                votes,
                vertebrae,
                organs,
            )
        )
        records += [
            vars(volume)
            | {"context": context, "slice_index": i, "true": true[i], "predicted": predicted[i]}
            | {"low": low[i], "high": high[i], "error": abs(predicted[i] - true[i]), "voter": voter[i]}
            | {
                "height": height[i],
                "region": get_region(true[i]),
                "between_landmarks": is_between_landmarks[i],
            }
            | {"vertebra": vertebrae[i]}
            for i in slice_indices
        ]
    run = NewRun(method="test", model="synthetic", model_version=1, settings={}, contexts=CONTEXTS, swept=[])
    with client._context.database.transaction() as connection:
        return runs.insert_run(connection, run, volumes, predictions), records


def select_columns(records, *names, **conditions):
    selected = [
        record for record in records if all(record[key] == value for key, value in conditions.items())
    ]
    return np.array([[record[name] for name in names] for record in selected], float).T


def test_summaries_equal_numpy(empty_client):
    store_random_run(empty_client, seed=0)
    run, records = store_random_run(empty_client, seed=1)
    keys = {None: "apart", "volume": "scan", "thickness": "slice_thickness_mm"}
    keys |= {"region": "region", "manufacturer": "manufacturer", "labelling": "between_landmarks"}
    for breakdown, key in keys.items():
        rows = empty_client.runs.summary(run, breakdown)
        assert sum(row["slices"] for row in rows) == len(records)
        for row in rows:
            group = {name: row[name] for name in ("context", "apart", key)}
            values = select_columns(records, "error", "true", "low", "high", **group)
            error, true, low, high = values[:, np.isfinite(values[0])]
            (vertebra_errors,) = select_columns(records, "error", vertebra="l3", **group).reshape(1, -1)
            vertebra_errors = vertebra_errors[np.isfinite(vertebra_errors)]
            expected = {
                "vertebrae": len(vertebra_errors) or None,
                "vertebra_mean_mm": vertebra_errors.mean() if len(vertebra_errors) else None,
                "vertebra_over_14_mm": (vertebra_errors > 14).mean() if len(vertebra_errors) else None,
                "slices": values.shape[1],
                "refused": np.isnan(values[0]).mean(),
                "mean_mm": error.mean(),
                "sd_mm": error.std(),
                "median_mm": np.median(error),
                "p95_mm": np.percentile(error, 95),
                "over_50_mm": (error > 50).mean(),
                "coverage": ((low <= true) & (true <= high)).mean(),
                "interval_mm": (high - low).mean(),
            }
            assert {name: row[name] for name in expected} == pytest.approx(expected)


def test_organ_cases_are_summarised_printed_and_deleted(empty_client, ctloc, sql):
    cases = [
        OrganCase(0, "liver", "whole", 10, 110, "whole", 14, 100, 5, 5),
        OrganCase(1, "liver", "whole", 10, 110, "unsure", 10, 112, 5, 5),
        OrganCase(2, "liver", "partial", None, 110, "whole", 50, 109, 5, 5),
        OrganCase(3, "liver", "partial", 10, None),
        OrganCase(4, "liver", "absent", None, None, "partial", 200, 210, 5, 5),
        OrganCase(0, "lungs", "partial", 100, None, "partial", 107, 200, 5, 5),
    ]
    run, _ = store_random_run(empty_client, 0, scans=[1], organs=cases)
    liver, lungs, total = (row for row in empty_client.runs.organs(run) if row["context"] == "volume")
    assert {name: liver[name] for name in list(liver)[4:]} == pytest.approx(
        {"ends": 5, "mean_mm": 3.4, "low_end_mm": 2, "high_end_mm": 13 / 3, "coverage": 0.8}
        | {"whole": 2, "whole_called_whole": 0.5, "partial": 2, "partial_called_whole": 0.5}
        | {"unsure": 0.25, "missed": 0.25, "absent_found": 1}
    )
    assert (lungs["whole_called_whole"], total["organ"], total["ends"], total["mean_mm"]) == (
        None,
        "all",
        6,
        4,
    )
    output = ctloc("runs", "show", run).stdout
    assert re.search(r"^context +at vertebrae mm +over 14 mm +mean mm", output, re.M)
    for text in (output, ctloc("runs", "organs", run).stdout, empty_client.runs.report(run)):
        assert "wrongly whole" in text and "33.3%" in text
    with empty_client._context.database.transaction() as connection:
        assert runs.delete_predictions(connection, patients=["p"]) == 1
    assert not sql(empty_client, "SELECT FROM run_organs")
    assert "scored no organ" in ctloc("runs", "organs", run).stderr


def test_compare_uses_slices_predicted_in_both_runs(empty_client):
    run_a, records_a = store_random_run(empty_client, 1, scans=[1, 2, 3, 4, 5])
    run_b, records_b = store_random_run(empty_client, 2, scans=[7, 8, 9, 4, 2])
    a, b = (
        np.hstack(
            [
                select_columns(records, "error", context="slice", fingerprint=f"fingerprint{scan}")[0]
                for scan in (2, 4)
            ]
        )
        for records in (records_a, records_b)
    )
    a, b = a[np.isfinite(a + b)], b[np.isfinite(a + b)]
    row = empty_client.runs.compare(run_a, run_b)[0]
    assert list(row.values())[4:11] == pytest.approx(
        [len(a), a.mean(), b.mean(), (a > 50).mean(), (b > 50).mean(), (b < a).mean(), (b > a).mean()]
    )


@pytest.mark.parametrize("patient_count", [4, 12])
def test_compare_treats_patients_as_samples(empty_client, ctloc, sql, patient_count):
    run_a, run_b = (store_random_run(empty_client, seed, scans=range(7, 19))[0] for seed in (1, 2))
    sql(
        empty_client, "UPDATE predictions SET predicted_mm = true_mm + 20 + (run_id - 1) * sin(scan); ANALYZE"
    )
    assert empty_client.runs.compare(run_a, run_b)[0]["verdict"] == "too few patients"
    sql(empty_client, "UPDATE run_volumes SET patient = mod(scan, %s)", patient_count)
    differences, patient_indices = np.sin(np.arange(1, 13)), np.arange(1, 13) % patient_count
    residuals = np.bincount(patient_indices, differences - differences.mean())
    expected_margin_mm = (
        stats.t.ppf(0.975, patient_count - 1) * residuals.std(ddof=1) * patient_count**0.5 / 12
    )
    row = empty_client.runs.compare(run_a, run_b)[0]
    assert (row["patients"], row["verdict"]) == (patient_count, "no clear difference")
    assert row["difference_mm"] == pytest.approx(differences.mean(), abs=1e-4)
    assert row["difference_high_mm"] - row["difference_mm"] == pytest.approx(expected_margin_mm, rel=0.005)
    sql(empty_client, "UPDATE predictions SET predicted_mm = predicted_mm - 10 WHERE run_id = %s", run_b)
    for pair in ((run_a, run_b), (run_b, run_a)):
        assert f"slice: run {run_b} is better" in ctloc("runs", "compare", *pair).stdout


def test_worst_slices_and_suspects_equal_numpy(empty_client):
    run, records = store_random_run(empty_client, seed=3)
    scored = [record for record in records if record["context"] == "volume" and not record["apart"]]
    expected_worst = sorted(
        (record for record in scored if np.isfinite(record["error"])), key=lambda record: -record["error"]
    )[:7]
    assert [
        (row["scan"], row["slice_index"], [neighbour["scan"] for neighbour in row["neighbours"]])
        for row in empty_client.runs.worst(run, "volume", limit=7)
    ] == [(record["scan"], record["slice_index"], [record["voter"]]) for record in expected_worst]
    suspects = empty_client.runs.suspects(run, "volume")
    assert len(suspects) == 5
    for row in suspects:
        vote_offsets = np.subtract(*select_columns(scored, "height", "true", voter=row["scan"]))
        label_offsets = np.subtract(*select_columns(scored, "true", "predicted", scan=row["scan"]))
        assert list(row.values())[3:] == pytest.approx(
            [
                np.nanmedian(label_offsets),
                np.nanmedian(abs(label_offsets)),
                len(vote_offsets),
                (abs(vote_offsets) > 20).mean(),
                np.median(vote_offsets),
            ]
        )


def test_suspects_ranks_mislabelled_volume_first(empty_client, cohort, write_cohort_table):
    table = write_cohort_table({number: f"p{number}" for number in range(7)})
    text = table.read_text().replace("p3,t12", "p3,t11").replace("p3,t8", "p3,t7")
    table.write_text(text)
    (run,) = empty_client.evaluate(landmarks=table, folds="all", contexts=["slice"]).runs
    top_suspect = empty_client.runs.suspects(run)[0]
    assert (
        top_suspect["scan"] == 4 and top_suspect["own_offset_mm"] > 15 and top_suspect["vote_offset_mm"] > 15
    )


def test_atlas_coverage_equals_numpy(client, sql):
    labels = sql(client, "SELECT position FROM slices WHERE position IS NOT NULL")
    expected_counts, _ = np.histogram([row["position"] * 34 for row in labels], np.arange(35))
    bands = sql(client, "SELECT * FROM atlas_coverage ORDER BY from_mm")
    assert [band["slices"] for band in bands] == expected_counts.tolist()
    assert (bands[5]["from_mm"], bands[5]["patients"]) == (250, 6)  # few volumes include the shin


def test_reader_runs_documented_queries_without_private_data(empty_client, cohort, sql):
    list(empty_client.add(landmarks=cohort))
    empty_client.evaluate(sweep={"k2": [1, 3]})
    views = [
        row["name"]
        for row in sql(empty_client, "SELECT viewname AS name FROM pg_views WHERE schemaname = 'ctloc'")
    ]
    tables = sql(empty_client, "SELECT tablename AS name FROM pg_tables WHERE schemaname = 'ctloc'")
    queries = re.findall(r"```sql\n(SELECT .*?)```", ANALYTICS_PAGE, re.DOTALL)
    documented_views = re.findall(
        r"^\| `(\w+)` \|", ANALYTICS_PAGE.partition("## Views")[2].partition("\n## ")[0], re.M
    )
    assert len(queries) >= 4 and len(documented_views) >= 13 and set(documented_views) <= set(views)
    options = "-c search_path=ctloc -c role=ctloc_reader"
    with psycopg.connect(empty_client.url, options=options, autocommit=True) as reader:
        for query in queries:
            assert reader.execute(query).fetchall(), query
        for view in documented_views:
            text = str(reader.execute(f"SELECT * FROM {view}").fetchall()).lower()
            assert "secret" not in text and "scan-" not in text
        for statement in ["DELETE FROM run_settings", *(f"SELECT FROM {row['name']}" for row in tables)]:
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                reader.execute(statement)
    assert "secret" not in str(sql(empty_client, "SELECT * FROM run_volumes, runs")).lower()


@pytest.fixture
def server_without_reader(postgres):
    """Temporarily renames `ctloc_reader`, since roles are shared by all of a server's databases."""
    with psycopg.connect(postgres.url, autocommit=True) as admin:
        admin.execute("ALTER ROLE ctloc_reader RENAME TO ctloc_reader_saved")
        yield admin
        admin.execute("DROP ROLE IF EXISTS ctloc_reader")
        admin.execute("ALTER ROLE ctloc_reader_saved RENAME TO ctloc_reader")


def test_owner_without_createrole_migrates_and_grants_views(empty_template, postgres, server_without_reader):
    owner, analyst = (f"{name}_{uuid.uuid4().hex}" for name in ("owner", "analyst"))
    with postgres.create_database() as url, psycopg.connect(url, autocommit=True) as admin:
        admin.execute(f"CREATE ROLE {owner}; CREATE ROLE {analyst}; CREATE EXTENSION vector")
        admin.execute(f"GRANT CREATE ON DATABASE {admin.info.dbname} TO {owner}")
        ctloc_db.connect(make_conninfo(url, options=f"-c role={owner}"), starter=False).close()
        assert admin.execute("SELECT to_regrole('ctloc_reader')").fetchone() == (None,)
        admin.execute(f"SET ROLE {owner}; SELECT ctloc.grant_views('{analyst}'); SET ROLE {analyst}")
        assert admin.execute("SELECT count(*) FROM ctloc.atlas_coverage").fetchone() == (34,)


def test_migration_tolerates_concurrent_role_creation(empty_template, postgres, server_without_reader):
    blocked_locks_query = "SELECT FROM pg_locks WHERE NOT granted"
    with (
        postgres.create_database() as url,
        psycopg.connect(postgres.url) as other_connection,
        ThreadPoolExecutor() as pool,
    ):
        other_connection.execute("CREATE ROLE ctloc_reader")
        migration = pool.submit(ctloc_db.connect, url, starter=False)
        while not (migration.done() or server_without_reader.execute(blocked_locks_query).rowcount):
            server_without_reader.execute("SELECT pg_sleep(0.05)")
        other_connection.commit()
        migration.result().close()
        with psycopg.connect(url, options="-c role=ctloc_reader") as reader:
            assert reader.execute("SELECT count(*) FROM ctloc.run_summary").fetchone() == (0,)
