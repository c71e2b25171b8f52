import inspect
import io
import json
import pydoc
import subprocess
import sys
import zipfile
from dataclasses import fields

import pytest

from ctloc_db import Client, Match, UsageError
from ctloc_db.options import PREDICTED_ATTRIBUTES, FetchOptions, FetchRequest, FindOptions
from ctloc_db.parameters import get_option_fields
from ctloc_db.store.schema.volumes import volumes
from tests.support.ingestion import write_phantom_series
from tests.support.serving import run_http_server


@pytest.mark.parametrize(
    ("method", "options_type"), [(Client.find, FindOptions), (Client.fetch, FetchRequest)]
)
def test_signature_and_help_show_every_option(method, options_type):
    option_fields = get_option_fields(options_type)
    assert list(inspect.signature(method).parameters) == ["self", *(field.name for field in option_fields)]
    help_text = pydoc.render_doc(method)
    assert [field.name for field in option_fields if field.option.help not in help_text] == []


@pytest.mark.parametrize(
    ("options_type", "arguments", "name"),
    [
        (FindOptions, {"covers": "liver", "coverage": None}, "coverage"),
        (FindOptions, {"covers": "liver", "small_view": "yes"}, "small_view"),
        (FetchOptions, {"range": "liver", "format": "png"}, "format"),
        (FetchOptions, {"like": 1, "follow": "skin"}, "follow"),
    ],
)
def test_invalid_choice_error_names_the_parameter(options_type, arguments, name):
    with pytest.raises(UsageError, match=f"`{name}` must be one of"):
        options_type(**arguments)


def test_predicted_attributes_are_columns_and_match_fields():
    assert "small_view" in PREDICTED_ATTRIBUTES
    assert set(PREDICTED_ATTRIBUTES) <= set(volumes.c.keys()) & {field.name for field in fields(Match)}


def test_cli_help_does_not_import_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "ctloc_db", "--help"]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "ctloc_db.options" in import_log and "numpy" not in import_log


def test_http_repeats_covers_and_fetches_at_a_level(phantoms, tmp_path):
    (indexed,) = phantoms.index(write_phantom_series(tmp_path / "scan", PatientID="4711"))
    positions = [each.position for each in phantoms.stored_location(indexed).slices]
    low, middle, high = (str(positions[index]) for index in (2, 5, 9))
    (expected_match,) = phantoms.find([low, high], patient="4711")
    (expected_fetch,) = phantoms.fetch(indexed, at=middle, out=tmp_path / "out")
    with run_http_server(phantoms, tmp_path / "uploads") as server:
        parameters = {"covers": [low, high], "patient": "4711", "tags": "PatientID"}
        (match,) = server.http.get("find", params=parameters).json()
        parameters = {"volume": indexed.volume, "at": middle, "qc": True, "masks": str(tmp_path / "mask.nii")}
        response = server.http.get("fetch", params=parameters)
        assert server.list_stored_files() == []
    assert match["slice_count"] == expected_match.slice_count > 1
    assert "4711" not in match.values() and "PatientID" not in json.dumps(match)
    with zipfile.ZipFile(io.BytesIO(response.content)) as archive:
        report = json.loads(archive.read("fetched.json"))
        assert archive.namelist() == [*report["files"], "fetched.json"]
    assert (report["first_slice"], report["slice_count"]) == (expected_fetch.first_slice, 1)
    assert report["picture"] is None
