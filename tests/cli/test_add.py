import json

import pytest

from tests.support.ingestion import write_landmark_table
from tests.support.orthanc import find_free_port


def test_volumes_lists_added_scans(empty_client, ctloc, write_cohort_table):
    status, stdout, _ = ctloc("add", "--landmarks", write_cohort_table({0: "a", 1: "b", 2: "c"}))
    assert status == 0 and stdout.count(": added") == 3
    volumes = [json.loads(line) for line in ctloc("volumes", "--json").stdout.splitlines()]
    assert [(volume["role"], volume["slices"]) for volume in volumes] == [("atlas", 30)] * 3


@pytest.mark.parametrize("queue", [False, True])
def test_add_rejects_url_in_table_and_reports_it_unchanged(empty_client, tmp_path, queue):
    url = f"http://127.0.0.1:{find_free_port()}/dicom-web/studies/1/series/2"
    (result,) = empty_client.add(landmarks=write_landmark_table(tmp_path / "table.csv", url), queue=queue)
    assert (result.source, result.reason, "ctloc add URL" in result.message) == (url, "bad-annotation", True)
