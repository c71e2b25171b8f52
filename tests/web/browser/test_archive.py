"""The Archive view's ranges, organs, filters and downloads, and a volume on a PACS."""

import re
import zipfile

import pytest
from playwright.sync_api import expect

from ctloc_db.anatomy.organs import ORGANS
from ctloc_db.anatomy.scale import LANDMARK_HEIGHTS_MM
from ctloc_db.store import organs
from tests.support.contrast import write_abdomen
from tests.support.ingestion import read_file_set, write_phantom_series
from tests.support.orthanc import run_orthanc
from tests.web.browser.gestures import expect_slice, get_pane, list_clipped_texts

SCREEN_COORDINATES_SCRIPT = """(figure, height) => {
    const { x, y } = new DOMPoint(0, -height).matrixTransform(figure.getScreenCTM());
    return [x, y];
}"""


def download_range(page, row):
    """Downloads the range of `row`, and returns the contents of the zip's images."""
    with page.expect_download() as download_info:
        row.get_by_role("button", name="Download range").click()
    with zipfile.ZipFile(download_info.value.path()) as zip_file:
        return {zip_file.read(name) for name in zip_file.namelist() if name != "fetched.json"}


def test_range_selection_filters_rows_and_download_matches_row(visit, server, archive):
    page = visit(server, "archive?range=c1:c3")
    title, rows = page.locator("h1"), page.locator("tbody tr")
    expect(page.get_by_role("heading", name="No scan covers this range")).to_be_visible()
    for landmark, mouse_action in (("t9", page.mouse.down), ("t11", page.mouse.up)):
        page.mouse.move(
            *page.locator(".body").evaluate(SCREEN_COORDINATES_SCRIPT, LANDMARK_HEIGHTS_MM[landmark])
        )
        mouse_action()
    matches = archive.client.find("t9:t11")
    assert [match.volume for match in matches] == [archive.abdomen, archive.chest]
    expect(title).to_have_text("T9 to T11")
    expect(rows).to_contain_text(["/abdomen", "/chest"])
    page.get_by_role("link", name="Open").last.click()
    expect_slice(get_pane(page, "Transverse"), (matches[1].first_slice + matches[1].last_slice) // 2)
    page.go_back()
    expect(title).to_have_text("T9 to T11")

    for range_text, heading in (("elbow", "Elbow"), ("chest", "Chest"), ("T12:L2", "T12 to L2")):
        page.goto(f"{server.url}#/archive?range={range_text}")
        expect(title).to_have_text(heading)
        expect(page.get_by_role("alert")).to_have_count(int(range_text == "elbow"))
    for menu, end in (("From", "l3"), ("To", "l5")):
        page.get_by_label(menu, exact=True).select_option(end)
    expect(title).to_have_text("L3 to L5")

    page.get_by_label("From", exact=True).select_option("l2")
    page.get_by_role("button", name="Touches it").click()
    row = rows.filter(has_text="/abdomen")
    expect(row).to_contain_text("Partial")
    expect(page.locator(".scrolling")).to_have_attribute("aria-busy", "false")
    expected_count = int(re.search(r"(\d+) with the margin", row.inner_text())[1])
    assert (
        len(download_range(page, row)) == expected_count > archive.client.find(touches="l2:l5")[0].slice_count
    )
    expect(page.locator(".notice")).to_contain_text(
        re.compile(f"{expected_count} slices.*only part of the range")
    )


@pytest.mark.slow
def test_organs_and_series_metadata_are_displayed_and_searchable(visit, serve, phantoms, tmp_path):
    ids = {}
    for seed, (coverage, thickness) in enumerate((("whole", 1.25), ("whole", 5), ("unsure", 1), (None, 1))):
        directory = write_phantom_series(
            tmp_path / str(seed), seed, SliceThickness=thickness, ConvolutionKernel="B30f"
        )
        ids[seed] = phantoms.index(directory)[0].volume
        ends = {"low_z_mm": 0, "high_z_mm": 20, "organ": "liver", "coverage": coverage}
        for end in ("low", "high"):
            ends |= {f"{end}_half_interval_mm": 4, f"{end}_margin_mm": 5, f"{end}_cut": False}
        with phantoms._context.database.transaction() as connection:
            organ_arguments, small_view = ((ORGANS, [ends]), coverage == "unsure") if coverage else ((), None)
            organs.write_organ_rows(connection, ids[seed], *organ_arguments, small_view=small_view)
    page = visit(serve(phantoms), "archive")
    rows = page.locator("tbody tr")
    page.get_by_label("Organ or region").select_option("liver")
    expect(rows).to_contain_text(["1.25 mm · B30f", "5 mm · B30f"])
    expect(page.locator(".organ")).to_have_attribute("data-organ", "liver")
    expect(page.locator(".notice p")).to_contain_text(
        ["1 scan that may or may not", "4 scans that the current"]
    )
    page.get_by_label("Thickest").fill("2")
    page.keyboard.press("Enter")
    expect(rows).to_have_text([re.compile(f"volume {ids[0]} .*5 in range6 with the margin")])
    page.get_by_role("button", name="Show them").click()
    page.reload()
    expect(rows).to_have_text([re.compile(f"volume {ids[2]} .*small view")])

    page.get_by_role("link", name="Open").click()
    expect(page.locator(".heading p")).to_contain_text("small view")
    get_pane(page, "Transverse").press("Home")
    page.get_by_role("button", name="Liver perhaps cut").click()
    expect_slice(get_pane(page, "Transverse"), 2)
    low, high = (phantoms.stored_location(ids[2]).slices[index].height_mm for index in (0, 4))
    assert float(page.locator(".organ[data-organ=liver]").get_attribute("y")) == -max(low, high)


@pytest.mark.slow
def test_site_organs_and_phases_are_displayed_and_filtered(visit, serve, torsos, tmp_path):
    running_server, phases = serve(torsos), ("non_contrast", "arterial", "portal_venous")
    organ_ends = {f"segment_{index}": [80 + 10 * index, 110 + 10 * index] for index in range(15)}
    for phase in phases:
        scan = running_server.upload(write_abdomen(tmp_path / "atlas" / phase, phase, 1))
        body = {"organs": organ_ends, "phase": phase}
        running_server.http.put(f"scans/{scan}/labels?target=atlas", json=body).raise_for_status()
    torsos.index(write_abdomen(tmp_path / phase, phase, 6) for phase in phases[1:])
    page = visit(running_server, "archive")
    page.set_viewport_size({"width": 980, "height": 720})
    page.get_by_label("Organ or region").select_option("segment_7")
    expect(page.locator("h1")).to_have_text("Segment 7")
    expect(page.locator("tbody tr")).to_contain_text(["Arterial", "Portal venous"])
    assert float(page.locator(".organ-frame").get_attribute("y")) == pytest.approx(-1180, abs=10)
    page.get_by_label("Phase").select_option("arterial")
    expect(page.locator("tbody tr")).to_have_count(1)
    assert list_clipped_texts(page) == []

    page.get_by_role("link", name="Open").click()
    expect(page.locator(".phase")).to_contain_text(re.compile(r"Arterial.*aorta 3\d\d HU"))
    buttons = page.get_by_role("list", name="Organs").get_by_role("button")
    expect(buttons).to_have_count(15)
    expect(buttons.last).to_be_in_viewport(ratio=1)
    button = buttons.filter(has_text="Segment 7")
    button.click()
    expect(button).to_contain_class("in-slice")
    expect(page.locator(".organ-band")).to_be_visible()
    expect(page.locator(".organ-frame")).to_be_visible()
    assert list_clipped_texts(page) == []


@pytest.mark.slow
def test_pacs_volume_is_opened_compared_reviewed_annotated_and_downloaded(visit, serve, phantoms, tmp_path):
    directory = write_phantom_series(tmp_path / "now", PatientID="P1", StudyDate="20210101")
    prior_directory = write_phantom_series(tmp_path / "before", 1, PatientID="P1", StudyDate="20200101")
    with run_orthanc(tmp_path / "orthanc") as orthanc:
        volume_id, _ = (
            phantoms.index(orthanc.upload(series_directory))[0].volume
            for series_directory in (directory, prior_directory)
        )
        page = visit(serve(phantoms), "archive?range=leg:head&mode=touches")
        row = page.locator("tbody tr", has_text="2021-01-01")
        assert download_range(page, row) == read_file_set(directory)
        row.get_by_role("link", name="Open").click()
        expect_slice(get_pane(page, "Transverse"), 5)
        expect(get_pane(page, "Coronal").locator("canvas")).to_be_visible()

        page.get_by_role("button", name="Compare with…").click()
        page.get_by_role("list", name="Priors").get_by_role("button").click()
        for side in ("Scan A", "Scan B"):
            expect_slice(get_pane(page, side), 5)
            expect(get_pane(page, side).locator("canvas")).to_be_visible()

        page.go_back()
        page.go_back()
        page.get_by_role("link", name="Review").click()
        for name in ("Spine", "Ribs"):
            expect(get_pane(page, name).locator("canvas")).to_be_visible()
        page.keyboard.press("Enter")
        expect(page.locator(".queue .badge.accepted")).to_have_count(1)

        page.go_back()
        page.get_by_role("button", name="Annotate this").click()
        page.get_by_label("L4", exact=True).check()
        page.get_by_role("button", name="A label for the atlas").click()
        page.get_by_role("button", name="Add to the atlas").click()
        expect(page.locator(".notice")).to_contain_text(f"Added to the atlas as volume {volume_id}")
    page.locator(".notice a").click()
    expect(get_pane(page, "Transverse").locator("canvas")).to_be_visible()  # from the stored working grid
    assert [annotation.landmark for annotation in phantoms.view(volume_id).read_annotations()] == ["l4"]
