import json

import numpy as np

from ctloc_db.errors import WarningCode
from tests.support.phantom import make_nifti
from tests.support.torso import render_torso


def test_warnings_are_stored_and_survive_a_new_prediction(torsos, ctloc, sql, tmp_path):
    hu = render_torso(np.arange(1000.0, 1300, 5), 21)
    make_nifti(hu).to_filename(tmp_path / "clean.nii")
    hu[:8] = -1000
    image = make_nifti(hu, 10.0)
    image.set_qform(np.diag([1.0, 1, 1, 1]), 1)
    image.to_filename(tmp_path / "faulty.nii")
    clean, faulty = torsos.index(tmp_path / "clean.nii", tmp_path / "faulty.nii")
    expected = ["conflicting-orientation", "padding", "spacing-corrected"]
    assert [location.warnings for location in torsos.locate(tmp_path / "faulty.nii", faulty)] == [
        expected
    ] * 2

    torsos.model.apply(everything=True)
    for arguments in (["find", "--at", "t12"], ["volumes", "--role", "archive"]):
        rows = map(json.loads, ctloc(*arguments, "--json").stdout.splitlines())
        assert {row["volume"]: row["warnings"] for row in rows} == {clean.volume: [], faulty.volume: expected}
        assert ", ".join(expected) in ctloc(*arguments).stdout
    assert torsos.stored_location(faulty).warnings == expected
    assert sql(torsos, "TABLE warnings") == [
        {"volume_id": faulty.volume, "warning": code} for code in expected
    ]


def test_every_warning_is_documented(pytestconfig):
    page = (pytestconfig.rootpath / "docs/reasons.md").read_text()
    assert [code for code in WarningCode if f"| `{code}` |" not in page] == []
