"""What users' programs and stored data rely on. `contracts.json` holds the expected values.

After an intended addition, run `CTLOC_UPDATE_CONTRACTS=1 pytest tests/test_contracts.py` and review the diff.
"""

import inspect
import json
import os
from annotationlib import Format
from pathlib import Path

import numpy as np
import pytest
import typer

import ctloc_db
from ctloc_db.cli.main import app
from ctloc_db.web.app import create_app
from tests.support.ingestion import LANDMARKS, query_rows, write_phantom_series
from tests.support.phantom import make_nifti, make_phantom

SNAPSHOT_PATH = Path(__file__).with_name("contracts.json")
IS_UPDATE = bool(os.environ.get("CTLOC_UPDATE_CONTRACTS"))
# Of these classes, only the members that the manual shows are contracts.
DOCUMENTED_MEMBERS = {
    "Volume": ["read", "read_grid", "spacing_mm"],
    "OpenedVolume": ["read", "read_grid", "spacing_mm"],
    "View": ["location", "slice", "section", "neighbours", "landmarks"],
}
FIXED_TAGS = {
    "PatientID": "4711",
    "IssuerOfPatientID": "North",
    "StudyInstanceUID": "1.2",
    "SeriesInstanceUID": "1.2.3",
    "SOPInstanceUID": "1.2.3.{}".format,
    "StudyDate": "20200102",
}


def check_snapshot(section, actual, tolerance=None):
    snapshot = json.loads(SNAPSHOT_PATH.read_text())
    actual = json.loads(json.dumps(actual))
    if IS_UPDATE:
        SNAPSHOT_PATH.write_text(json.dumps(snapshot | {section: actual}, indent=1, sort_keys=True) + "\n")
    elif tolerance:
        assert actual == {
            key: pytest.approx(value, abs=tolerance) for key, value in snapshot[section].items()
        }
    else:
        assert actual == snapshot[section]


def describe_commands(command, name):
    options = (
        "/".join(each.opts + each.secondary_opts if each.param_type_name == "option" else ["ARGUMENT"])
        + "..." * (each.multiple or each.nargs == -1)
        + ("!" if each.required else f"={each.default}" if each.default is not None else "")
        for each in command.params
    )
    yield name, " ".join(sorted(options))
    for child_name, child in getattr(command, "commands", {}).items():
        yield from describe_commands(child, f"{name} {child_name}")


def describe_signature(function):
    if not inspect.isfunction(function):
        return "attribute"
    signature = inspect.signature(function, annotation_format=Format.STRING)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    positional = [str(each) for each in parameters if each.kind < each.KEYWORD_ONLY]
    keywords = sorted(str(each) for each in parameters if each.kind >= each.KEYWORD_ONLY)
    return ", ".join([*positional, ";", *keywords])


def describe_class(cls, member_names=None):
    field_names = getattr(cls, "__dataclass_fields__", {})
    names = member_names or [name for name in {*dir(cls), *field_names} if not name.startswith("_")]
    return {name: describe_signature(None if name in field_names else getattr(cls, name)) for name in names}


def test_commands_and_options():
    check_snapshot("commands", dict(describe_commands(typer.main.get_command(app), "ctloc")))


def test_python_names_and_signatures(empty_client):
    actual = {
        name: describe_signature(getattr(ctloc_db, name)) for name in ctloc_db.__all__ if name.islower()
    }
    actual["Reason"] = sorted(ctloc_db.Reason)
    for name in set(ctloc_db.__all__) - actual.keys():
        cls = getattr(ctloc_db, name)
        is_error = issubclass(cls, Exception)
        actual[name] = (
            cls.__base__.__name__ if is_error else describe_class(cls, DOCUMENTED_MEMBERS.get(name))
        )
    for name in ("model", "runs", "jobs", "routes", "db"):
        actual[f"Client.{name}"] = describe_class(type(getattr(empty_client, name)))
    check_snapshot("python", actual)


def test_json_keys(phantoms, ctloc, tmp_path):
    scan = write_phantom_series(tmp_path / "scan", **FIXED_TAGS)
    phantoms.index(
        write_phantom_series(
            tmp_path / "prior", **FIXED_TAGS | {"StudyInstanceUID": "1.3", "StudyDate": "20100102"}
        )
    )
    commands = [
        ["index", scan],
        ["locate", scan],
        ["find", "--touches", "0:1"],
        ["align", scan, scan],
        ["priors", scan],
        ["audit"],
        ["volumes"],
        ["fetch", scan, "--range", "0:1", "--out", tmp_path / "out"],
        ["model", "list"],
        ["forget", scan],
    ]
    actual = {}
    for arguments in commands:
        row = json.loads(ctloc(*arguments, "--json").stdout.splitlines()[0])
        slices = row["slices"] if isinstance(row.get("slices"), list) else [{}]
        actual[arguments[0]] = " ".join([*sorted(row), *(f"slices.{key}" for key in sorted(slices[0]))])
    check_snapshot("json", actual)


def test_http_routes(empty_client, tmp_path):
    paths = create_app(empty_client, tmp_path, "token").openapi()["paths"]
    actual = {
        f"{method.upper()} {path}": " ".join(
            sorted(
                each["name"] + "..." * ('"array"' in json.dumps(each["schema"])) + "!" * each["required"]
                for each in operation.get("parameters", ())
            )
        )
        for path, operations in paths.items()
        for method, operation in operations.items()
    }
    check_snapshot("http", actual)


def test_sql_views_and_functions(empty_client):
    views = """SELECT relname::text,
                      string_agg(attname || ' ' || format_type(atttypid, NULL), ', ' ORDER BY attnum)
               FROM pg_class JOIN pg_attribute ON attrelid = oid AND attnum > 0
               WHERE obj_description(oid, 'pg_class') = 'Published' GROUP BY 1"""
    functions = """SELECT proname || '(' || pg_get_function_arguments(oid) || ')', pg_get_function_result(oid)
                   FROM pg_proc WHERE pronamespace = 'ctloc'::regnamespace AND proname = ANY(%s)"""
    manual = "".join(path.read_text() for path in (Path(__file__).parents[1] / "docs").glob("*.md"))
    names = [
        name
        for (name,) in query_rows(empty_client, "SELECT proname::text FROM pg_proc")
        if f"`{name}(" in manual
    ]
    check_snapshot("sql", dict(query_rows(empty_client, views) + query_rows(empty_client, functions, names)))


def test_stored_digests(client, tmp_path):
    client.index(write_phantom_series(tmp_path / "dicom", **FIXED_TAGS, PatientName="Doe^Jane"))
    make_nifti(make_phantom()).to_filename(tmp_path / "scan.nii")
    client.index(tmp_path / "scan.nii")
    volumes = """SELECT fingerprint, patient, bare_patient, demographics FROM volumes
                 WHERE role = 'archive' ORDER BY id"""
    actual = {
        "models": dict(query_rows(client, "SELECT name, digest FROM models")),
        "volumes": query_rows(client, volumes),
        "contents": query_rows(client, "SELECT identities[1], checksums[1] FROM contents"),
    }
    check_snapshot("digests", actual)


def test_heights_of_phantoms_and_the_example(phantoms, tmp_path):
    def get_heights(location):
        return (
            np.array([(each.low_mm, each.height_mm, each.high_mm) for each in location.slices])
            .ravel()
            .tolist()
        )

    phantoms.add(write_phantom_series(tmp_path / "atlas", size=48), landmarks=LANDMARKS)
    actual = {
        f"phantom of size {size}": get_heights(
            *phantoms.locate(write_phantom_series(tmp_path / str(size), 7, 4, size))
        )
        for size in (40, 56, 64)
    }
    for model in ("learned", "paper"):
        actual[f"example, {model}"] = get_heights(*ctloc_db.Locator().locate(example=True, model=model))
    check_snapshot("heights", actual, tolerance=0.3)
