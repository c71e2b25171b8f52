import sys

import ctloc_db
from ctloc_db import LocatedSlice, Location, Organ, Reason
from tests.support.ingestion import write_phantom_series


def test_results_become_flat_tables(phantoms, tmp_path):
    indexed = phantoms.index(scan := write_phantom_series(tmp_path / "scan", PatientID="007"))
    matches = phantoms.find(touches="0:1", tags="PatientID")
    assert ctloc_db.to_dataframe(matches).set_index("volume").PatientID[indexed[0].volume] == "007"
    for results in (
        indexed,
        matches,
        phantoms.iter_audit(),
        phantoms.summarise_audit("PatientID"),
        phantoms.volumes(),
        phantoms.model.list(),
        phantoms.locate(scan, neighbours=True),
        phantoms.align(scan, scan),
        phantoms.fetch(matches, all=True, out=tmp_path / "out"),
    ):
        values = [value for record in ctloc_db.to_records(results, slices=True) for value in record.values()]
        assert values and not any(isinstance(value, list | tuple | dict) for value in values)


def test_records_share_their_keys_and_need_no_pandas(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    located = Location(
        source="a",
        status="located",
        organs={"liver": Organ(0, 5, "partial", None, (2, 8))},
        slices=[LocatedSlice(z_mm, 0.5, 850 + z_mm, 840, 860) for z_mm in (0, 5)],
    )
    results = [Location(source="b", status="skipped", reason=Reason.NOT_CT, notes=("x y", "z")), located]
    first, second = ctloc_db.to_records(results)
    assert list(first) == list(second) and first["liver_coverage"] is None and first["notes"] == "x y; z"
    assert (second["liver_high_interval_max_mm"], second["highest_mm"]) == (8, 855)
    assert [record["z_mm"] for record in ctloc_db.to_records(results, slices=True)] == [None, 0, 5]
