import warnings


def test_main_suppresses_library_warnings(empty_client, ctloc, monkeypatch, recwarn):
    monkeypatch.setattr(
        "ctloc_db.workflows.search.list_volumes.list_volumes",
        lambda *arguments: warnings.warn("Roe^Jane", stacklevel=1) or [],
    )
    assert (ctloc("volumes"), list(recwarn)) == ((0, "", ""), [])
