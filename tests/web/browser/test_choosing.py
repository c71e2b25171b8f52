"""Scan labels and drag-and-drop uploads, on phantoms."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from ctloc_db.store import copies, volumes
from tests.support.ingestion import truncate_file, write_phantom_series
from tests.support.phantom import generate_uid, make_phantom, write_series
from tests.web.browser.gestures import drop_files, expect_slice, expect_window, get_pane


def write_two_phases(directory, **tags):
    common_tags = {
        key: generate_uid() for key in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
    }
    common_tags |= {"PatientID": "P1", "StudyDate": "20200305", "SeriesNumber": 4} | tags
    return [
        write_phantom_series(
            directory / f"phase{acquisition}", acquisition, AcquisitionNumber=acquisition, **common_tags
        )
        for acquisition in (1, 2)
    ]


def write_empty_series(directory):
    return write_series(directory, np.full((20, 64, 64), -1000))


@pytest.mark.slow
def test_stored_scans_are_listed_with_distinct_labels(visit, serve, phantoms, tmp_path):
    z_mm = np.zeros(1)
    with phantoms._context.database.transaction() as connection:
        for number in map(str, range(50)):
            volume_fields = {"role": "archive", "origin": "site", "patient": "filler", "slice_count": 1}
            slices = volumes.Slices(z_mm, z_mm + 0.2, z_mm + 330, z_mm + 350, [None], [None])
            volume_id = volumes.insert_volume(
                connection, volumes.NewVolume(fingerprint=number, **volume_fields), slices
            )
            copies.write_copy(connection, copies.Copy(volume_id, "", "", "", "old", "/old", None, None, None))
    write_two_phases(tmp_path / "ARCHIVE" / "one", SeriesDescription="<i>Liver")
    write_phantom_series(
        tmp_path / "ARCHIVE" / "two", 3, PatientID="P1", StudyDate="20190101", SeriesNumber=2
    )
    write_empty_series(tmp_path / "ARCHIVE" / "three")
    phantoms.index(tmp_path / "ARCHIVE")
    running_server = serve(phantoms)
    uploaded_scan = running_server.upload(write_phantom_series(tmp_path / "sent", 4))
    atlas_volume_id = running_server.http.put(f"scans/{uploaded_scan}/landmarks", json={"l5": 0}).json()[
        "volume"
    ]
    prior, *phases = sorted(phantoms.find(patient="P1"), key=lambda match: match.acquisition_number or 0)
    titles = [
        f"{prior.patient[:6]} · 2020-03-05 · series 4 · acq. {acquisition} · <i>Liver"
        for acquisition in (1, 2)
    ]

    page = visit(running_server)
    stored_buttons = page.get_by_role("list", name="Stored").get_by_role("button")
    expect(stored_buttons.first).to_contain_text(f"atlas volume {atlas_volume_id}")
    page.get_by_role("button", name="Show more").click()
    expect(stored_buttons).to_have_count(len(phantoms.volumes()))
    page.get_by_role("button", name="Not placed", exact=True).click()
    expect(stored_buttons).to_have_text([re.compile("ARCHIVE/three")])
    page.get_by_role("button", name="All", exact=True).click()
    for text, count in (("series 2", 1), ("Series 4", 2), (titles[0], 1), ("series 103", 0)):
        page.get_by_label("Search the stored scans").fill(text)
        expect(page.locator(".stored .scrolling")).to_have_attribute("aria-busy", "false")
        expect(stored_buttons).to_have_count(count)
    page.get_by_label("Search the stored scans").fill("2020 LIVER")
    expect(stored_buttons).to_have_count(2)
    stored_buttons.filter(has_text=titles[1]).click()
    expect(page.locator(".heading p")).to_contain_text(f"{titles[1]} · volume {phases[1].volume}")
    expect(page.locator(".neighbours .name").first).to_contain_text(re.compile(r"Volume \d+ · \w{6}"))

    page.get_by_role("button", name="Compare with…").click()
    page.get_by_role("list", name="Priors").get_by_role("button", name="2019-01-01").click()
    expect(page.get_by_label("Priors of A")).to_have_value(str(prior.volume))
    expect(page.locator(".side-by-side strong").first).to_have_text(titles[1])
    page.goto(f"{running_server.url}#/archive?range=abdomen&mode=touches&since=2020-01-01")
    expect(page.locator("tbody a.name")).to_have_text(titles)
    assert not page.locator("main i").count()


def test_first_upload_has_patient_label_and_starter_names_are_whole(
    visit, serve, client, tmp_path, monkeypatch
):
    monkeypatch.delenv("CTLOC_PATIENT_KEY")
    running_server = serve(client)
    for seed in range(4):
        scan = write_phantom_series(tmp_path / str(seed), seed, slices=2, PatientID=f"P{seed}")
        running_server.upload(scan)
    client.index(scan)
    page = visit(running_server)
    expect(page.locator(".uploads strong")).to_have_text([re.compile("^[0-9a-f]{6} · ")] * 4)
    expect(page.locator(".stored .entry")).to_be_in_viewport(ratio=1)
    starter_volume = client.volumes("atlas")[0]
    page.goto(f"{running_server.url}#/locate?scan={starter_volume.volume}")
    expect(page.locator(".heading p")).to_contain_text(starter_volume.patient.removeprefix("starter:"))


@pytest.mark.slow
def test_drop_works_on_any_element_and_reports_skipped_files(visit, serve, phantoms, tmp_path):
    phases, empty = write_two_phases(tmp_path / "study"), write_empty_series(tmp_path / "study" / "empty")
    for number in range(5):
        write_series(tmp_path / "study" / f"mr{number}", make_phantom(2), Modality="MR")
    truncate_file(truncated_path := write_phantom_series(tmp_path / "cut", slices=1) / "0000.dcm")
    running_server = serve(phantoms)
    page = visit(running_server)
    page.locator(".drop").wait_for()
    drop_files(page, truncated_path, on="h1")
    expect(page.get_by_role("alert")).to_contain_text(
        re.compile("No scan could be used.*0000.dcm.*truncated")
    )
    drop_files(page, empty)
    expect(page.locator("h1")).to_have_text("This scan cannot be placed")
    expect(page.locator(".level-now")).to_contain_text(re.compile("no body in the image.*annotate it"))
    expect(page.get_by_text("Atlas neighbours")).to_be_hidden()

    drop_files(page, tmp_path / "study", on=".pane")
    expect(page.locator(".heading p")).to_contain_text("acq. 1")
    for summary in ("And 2 more", "mr4/0000.dcm and 1 more"):
        page.locator("summary", has_text=summary).click()
    expect(page.get_by_text("study/mr4/0001.dcm")).to_be_visible()
    get_pane(page, "Transverse").press("End")
    page.keyboard.press("2")
    second_volume = page.locator("option", has_text="acq. 2").get_attribute("value")
    page.get_by_label("Volume", exact=True).select_option(second_volume)
    expect(page.locator(".heading p")).to_contain_text("acq. 2")
    expect_slice(get_pane(page, "Transverse"), 0)
    expect_window(page, "Lung")
    page.get_by_role("link", name="Open another").click()
    page.get_by_role("button", name="Delete all 3 volumes").click()
    expect(page.get_by_role("button", name="Delete")).to_have_text(["Delete"])
    page.go_back()
    expect(page.get_by_role("alert")).to_contain_text("no such scan")

    # Upload B completes while upload A is pending.
    page.get_by_role("link", name="Compare").click()
    page.get_by_label("Scan B").wait_for()
    pending_routes = []
    page.route(
        "**/uploads",
        lambda route: pending_routes.append(route) if is_first_upload(route) else route.continue_(),
    )

    def is_first_upload(route):
        return route.request.method == "POST" and not pending_routes

    drop_files(page, *phases, on=".letter.a")
    page.get_by_text("Uploading").wait_for()
    drop_files(page, phases[0], on=".letter.b")
    page.locator(".chosen").wait_for()
    pending_routes[0].continue_()
    expect(page.get_by_label("Volume", exact=True).locator("option")).to_contain_text(["1 of 2", "2 of 2"])
    get_pane(page, "Scan B").wait_for()
