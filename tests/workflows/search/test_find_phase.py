import numpy as np
import pytest

from ctloc_db import UsageError
from ctloc_db.series_metadata import SeriesMetadata
from ctloc_db.store import details
from tests.support.ingestion import query_rows


@pytest.fixture
def store_series(empty_client, store_volume):
    def insert_series(phase, study_uid="1", kernel="B30f", thickness_mm=3):
        volume_id = store_volume(
            np.arange(1050, 1200, 10), study_uid=study_uid, slice_thickness_mm=thickness_mm
        )
        with empty_client._context.database.transaction() as connection:
            details.write_metadata(connection, volume_id, SeriesMetadata(kernel=kernel), range(15))
            connection.execute("UPDATE volumes SET phase = %s WHERE id = %s", [phase, volume_id])
        return volume_id

    return insert_series


def test_phase_filter_matches_sql_and_counts_unknown_volumes(empty_client, store_series, ctloc):
    stored_phases = ["non_contrast", "arterial", "portal_venous", "delayed", "enhanced", "unknown", None]
    for phase in stored_phases:
        store_series(phase)
    for phase, expected_phases, unknown_count in [
        ("non_contrast", ["non_contrast"], 2),
        ("arterial", ["arterial"], 3),
        ("enhanced", stored_phases[1:5], 2),
        ("unknown", ["unknown", "unknown"], 0),
        (["Portal venous", "native,delayed"], ["non_contrast", "portal_venous", "delayed"], 3),
    ]:
        assert [match.phase for match in empty_client.find(at="l3", phase=phase)] == expected_phases
        assert empty_client.count_unjudged(at="l3", phase=phase)["unknown"] == unknown_count
        if isinstance(phase, str):
            query = "SELECT phase FROM archive WHERE has_phase(phase, %s) ORDER BY volume_id"
            assert [row[0] for row in query_rows(empty_client, query, phase)] == expected_phases
    status, stdout, stderr = ctloc(
        "find", "--at", "l3", "--phase", "arterial", "--phase", "delayed", "--json"
    )
    assert (status, len(stdout.splitlines())) == (0, 2) and "phase is unknown: 3" in stderr
    for options in ({"phase": "late"}, {"phase": 1}, {"phase": ""}, {"prefer_phase": "arterial"}):
        with pytest.raises(UsageError, match="phase"):
            empty_client.find(at="l3", **options)


def test_best_per_study_ranks_by_phase_then_kernel_then_thickness(empty_client, store_series):
    non_contrast, arterial = store_series("non_contrast", thickness_mm=1), store_series("arterial")
    store_series("portal_venous", kernel="B70f", thickness_mm=2)
    portal_venous = store_series("portal_venous", thickness_mm=5)
    thin, enhanced = store_series("non_contrast", "2", thickness_mm=1), store_series("enhanced", "2")
    for preferred, expected_ids in {
        None: [portal_venous, enhanced],
        "arterial": [arterial, enhanced],
        "enhanced": [arterial, enhanced],
        "non_contrast": [non_contrast, thin],
    }.items():
        matches = empty_client.find(at="l3", best_per_study=True, prefer_phase=preferred)
        assert [match.volume for match in matches] == expected_ids
    query = "SELECT DISTINCT ON (study_uid) volume_id FROM series ORDER BY study_uid, preference"
    assert query_rows(empty_client, query) == [(portal_venous,), (enhanced,)]
