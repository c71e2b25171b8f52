import json


def test_db_commands_manage_embedded_server(ctloc, tmp_path, monkeypatch):
    monkeypatch.setenv("CTLOC_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("CTLOC_STARTER", "0")
    try:
        assert json.loads(ctloc("db", "status", "--json").stdout)["running"] is False
        assert json.loads(ctloc("db", "upgrade", "--json").stdout)["atlas_volumes"] == 0
        assert ctloc("db", "url").stdout.startswith("postgresql://")
        assert (
            ctloc("db", "psql", "-Atc", "SELECT count(*) FROM volumes", "-o", tmp_path / "count").status == 0
        )
        assert (tmp_path / "count").read_text() == "0\n"
    finally:
        assert ctloc("db", "stop").status == 0
    assert json.loads(ctloc("db", "status", "--json").stdout)["running"] is False


def test_url_and_status_create_no_schema_on_external_server(ctloc, database_url, monkeypatch):
    monkeypatch.setenv("CTLOC_DATABASE_URL", database_url)
    assert ctloc("db", "url").stdout == database_url + "\n"
    assert json.loads(ctloc("db", "status", "--json").stdout)["schema"] is None
