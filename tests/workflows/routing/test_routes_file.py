import pytest

from ctloc_db.errors import UsageError
from ctloc_db.workflows.routing import routes_file

SECRET = "s3cr3t"
VALID = 'match = {}\nout = "out"'
KEY_BY_ROUTE = {
    'out = "out"': "routes.a.match: ",
    'match = "chest"\nout = "out"': "routes.a.match: ",
    'mach = {}\nout = "out"': "routes.a.mach: Unknown key. Did you mean `match`?",
    'match = { cover = "chest" }\nout = "out"': "routes.a.match.cover: Unknown key. Did you mean `covers`?",
    'match = { covers = "chezt", max_thickness = 3 }\nout = "out"': "routes.a.match.covers: ",
    'match = { covers = "chest", phase = ["late night"] }\nout = "out"': "routes.a.match.phase: ",
    'match = { covers = "chest", phase = [] }\nout = "out"': "routes.a.match.phase: ",
    'match = { covers = "chest", at = "l3" }\nout = "out"': "match.covers and routes.a.match.at: ",
    'match = { max_thickness = "3" }\nout = "out"': "routes.a.match.max_thickness: The value must be a",
    'match = { max_thickness = 0 }\nout = "out"': "routes.a.match.max_thickness: ",
    'match = { max_thickness = 1, max_thickness_mm = 2 }\nout = "out"': "is given twice",
    'match = { best_per_study = "no" }\nout = "out"': "routes.a.match.best_per_study: ",
    'match = { since = "yesterday" }\nout = "out"': "routes.a.match.since: ",
    'match = { limit = 1 }\nout = "out"': "routes.a.match.limit: ",
    "match = {}": "exactly one of `out` and `notify`",
    f'{VALID}\nnotify = "http://127.0.0.1/{SECRET}"': "exactly one of `out` and `notify`",
    f'{VALID}\nrange = "t99"': "routes.a.range: ",
    f'{VALID}\nformat = "png"': "routes.a.format: ",
    f'{VALID}\nrange = "chest"\nat = "l3"': "routes.a.range and routes.a.at: ",
    'match = {}\nout = ""': "routes.a.out: ",
    'match = {}\nout = "~no-such-user/out"': "routes.a.out: ",
    'match = {}\nout = "routes.toml"': "routes.a.out: ",
    'match = {}\nout = "AI@127.0.0.1:104"': "routes.a.out: ",
    f'match = {{}}\nout = "dicom://AI:{SECRET}@127.0.0.1"': "routes.a.out: ",
    f'match = {{}}\nout = "http://127.0.0.1/{SECRET}"': "routes.a.out: ",
    f'match = {{}}\nnotify = "ftp://127.0.0.1/{SECRET}"': "routes.a.notify: ",
    f'match = {{}}\nnotify = "http://127.0.0.1:port/{SECRET}"': "routes.a.notify: ",
    "match = {}\nnotify = 5": "routes.a.notify: ",
    'match = {}\nnotify = "http://127.0.0.1"\nrange = "chest"': "routes.a.range: ",
    f'match = {{}}\nnotify = "http://127.0.0.1/{SECRET}': "not valid TOML",
}
MESSAGE_BY_FILE = {f"[routes.a]\n{route}": key for route, key in KEY_BY_ROUTE.items()} | {
    "": "routes: There must be",
    f"[route.a]\n{VALID}": "route: Unknown key",
    f"[[routes]]\n{VALID}": "routes: There must be",
    f"[routes]\n{VALID}": "routes.match.match: ",
    f'[routes."a/b"]\n{VALID}': "routes.a/b: ",
    "a = " + "[" * 5000: "routes file is",
    "#" * 2**21: "at most",
}


def test_invalid_file_is_refused_with_its_key(phantoms, ctloc, tmp_path):
    file = tmp_path / "routes.toml"
    for text, expected in MESSAGE_BY_FILE.items():
        file.write_text(text)
        with pytest.raises(UsageError) as error:
            phantoms.routes.test(file)
        assert expected in str(error.value) and SECRET not in str(error.value), text[:100]
    assert ctloc("worker", "--routes", file, "--until-idle").status == 2
    assert ctloc("routes", "test", tmp_path / "absent.toml").status == 2

    file.write_text(f"[routes.a]\n{VALID}")
    (tmp_path / "out/in").mkdir(parents=True)
    status, _, stderr = ctloc("worker", "--routes", file, "--watch", tmp_path / "out/in", "--until-idle")
    assert status == 2 and "routes.a.out: " in stderr


def test_file_accepts_bom_dates_and_flag_spellings(phantoms, tmp_path):
    text = (
        '[routes.a]\r\nmatch = { max-thickness = 3, since = 2020-01-31 }\r\nout = "out"\r\nrange = [0.6, 0.7]'
    )
    (file := tmp_path / "routes.toml").write_text(f"{text}\r\nmargin = 5", "utf-8-sig")
    (route,) = routes_file.read_routes(phantoms._context, file).values()
    assert (route.destination, route.request.margin_mm, route.request.all) == (tmp_path / "out", 5, False)
    assert not route.destination.exists()
