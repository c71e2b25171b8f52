"""The Locate and Compare views, in Chromium."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.ingestion import write_phantom_series
from tests.support.phantom import load_grid, write_series
from tests.web.browser.gestures import drop_files, expect_slice, expect_window, get_pane, list_clipped_texts

MATCHES_GREY_LEVELS_SCRIPT = """(canvas, expected) => {
    const row = canvas.getContext("2d").getImageData(0, 128, canvas.width, 1).data;
    return row.length === 4 * expected.length
        && expected.every((grey, i) => Math.abs(row[4 * i] - grey) <= 1);
}"""


def test_dropped_directory_is_located_scrolled_and_windowed(visit, server, archive, torso_scans):
    (location,) = archive.client.locate(torso_scans / "chest")
    page = visit(server)
    drop_files(page, torso_scans / "chest")
    expect(page.locator("h1")).to_have_text(location.summary, ignore_case=True)
    transverse, middle = get_pane(page, "Transverse"), len(location.slices) // 2
    expect_slice(transverse, middle)
    expect(get_pane(page, "Coronal").locator("canvas")).to_be_visible()

    transverse.hover()
    page.mouse.wheel(0, 100)
    expect_slice(transverse, middle - 1)
    page.keyboard.press("PageUp")
    page.keyboard.press("ArrowUp")
    index = middle + 10
    expect_slice(transverse, index)
    located_slice = location.slices[index]
    assert float(page.locator(".body line.level").get_attribute("y1")) == -located_slice.height_mm
    assert float(page.locator(".body .interval").get_attribute("y")) == pytest.approx(
        -located_slice.high_mm, abs=3
    )
    assert float(page.locator(".covered").get_attribute("y")) == pytest.approx(-location.range_mm[1])
    expect(page.locator(".voters")).to_have_attribute("aria-busy", "false")
    assert page.locator(".ruler .dot").count() == page.locator(".neighbours li").count() > 0

    scan = re.search(r"scan=([\w-]+)", page.url)[1]
    hu = np.frombuffer(server.http.get(f"scans/{scan}/slices/{index}").content, "<i2").reshape(256, 256)[128]
    for key, level, width in (("1", 40, 400), ("2", -600, 1500)):
        page.keyboard.press(key)
        expected = (255 * ((hu - level) / width + 0.5)).clip(0, 255)
        for _ in range(50):  # rendering may lag behind the key press
            if is_rendered := transverse.locator("canvas").evaluate(
                MATCHES_GREY_LEVELS_SCRIPT, expected.tolist()
            ):
                break
            page.wait_for_timeout(100)
        assert is_rendered

    get_pane(page, "Coronal").locator(".frame").click(position={"x": 50, "y": 0.2})
    expect_slice(transverse, len(location.slices) - 1)
    page.keyboard.press("ArrowDown")
    expect_slice(transverse, len(location.slices) - 2)
    page.get_by_label("Slice", exact=True).press("End")
    expect_slice(transverse, 0)
    expect(page).to_have_url(re.compile("slice=0"))
    page.reload()
    expect_slice(transverse, 0)
    expect_window(page, "Lung")

    drop_files(page, torso_scans / "pelvis" / "0005.dcm", on=".answer")
    expect(page.locator("h1")).to_contain_text("pelvis")


def test_non_scan_file_shows_error(visit, server):
    page = visit(server)
    name = "<b>letter.txt"
    page.locator("input[type=file]").first.set_input_files(
        {"name": name, "mimeType": "text/plain", "buffer": b"x"}
    )
    expect(page.get_by_role("alert")).to_contain_text(f"{name}: The file is not DICOM")


@pytest.mark.slow
def test_compare_synchronises_scrolling_and_loads_only_displayed_slices(visit, server, archive):
    matched = [
        aligned_slice.matched_slice
        for aligned_slice in archive.client.align(archive.abdomen, archive.chest).slices
    ]
    common = [index for index, matched_index in enumerate(matched) if matched_index is not None]
    start = common[len(common) // 2]
    page = visit(server, "compare")
    page.get_by_label("Scan A").get_by_role("button", name=f"volume {archive.abdomen}").click()
    page.locator(".chosen").wait_for()
    page.get_by_label("Scan B").get_by_role("button", name=f"volume {archive.chest}").click()
    a, b = get_pane(page, "Scan A"), get_pane(page, "Scan B")
    for index in (start, start + 1):
        if index > start:
            a.press("ArrowUp")
        expect_slice(a, index)
        expect_slice(b, matched[index])
    requested_slices = [
        match.groups() for url in visit.requests if (match := re.search(r"(\d+)/slices/(\d+)", url))
    ]
    expected_slices = [(archive.abdomen, start + step) for step in (0, 1)]
    expected_slices += [(archive.chest, matched[start + step]) for step in (0, 1)]
    assert sorted(requested_slices) == sorted((str(volume), str(index)) for volume, index in expected_slices)

    b.press("PageDown")
    expect_slice(b, matched[start + 1] - 10)
    index_in_a = int(re.search(r"Slice (\d+)", a.inner_text())[1]) - 1
    assert abs(matched[index_in_a] - (matched[start + 1] - 10)) <= 1
    page.keyboard.press("3")
    page.get_by_role("button", name="Swap").click()
    for _ in range(2):
        expect_slice(a, matched[start + 1] - 10)
        expect_window(page, "Bone")
        page.reload()
    page.go_back()
    expect_slice(b, matched[start + 1] - 10)
    for leader, key, follower in ((a, "End", b), (b, "Home", a)):
        leader.press(key)
        expect(follower).to_contain_text("Not covered")
        expect(follower.locator("canvas")).to_be_hidden()

    # A level that the other scan lacks stays on show.
    page.goto(f"{server.url}#/compare?a={archive.abdomen}&b={archive.chest}&slice_a=0")
    expect_slice(a, 0)
    expect(b).to_contain_text("Not covered")
    page.get_by_role("button", name="Go to the nearest common level").click()
    expect_slice(a, common[0])
    page.set_viewport_size({"width": 980, "height": 720})
    assert list_clipped_texts(page) == []

    page.goto(f"{server.url}#/compare?a={archive.chest}&b={archive.pelvis}")
    expect(page.locator("h1")).to_have_text("Not covered")


def test_uploaded_slice_of_indexed_scan_opens_prior_at_match_of_priors(
    visit, serve, torsos, torso_scans, tmp_path
):
    hu, z_mm = load_grid(torso_scans / "abdomen")
    today = write_series(tmp_path / "today", hu[10:40], z_mm[10:40], PatientID="a", StudyDate="20200101")
    prior = write_series(tmp_path / "prior", hu[::2], z_mm[::2] + 50, PatientID="a", StudyDate="20190101")
    torsos.index(today, prior)
    (expected,) = torsos.priors(today / "0003.dcm", follow="organs")
    running_server = serve(torsos)
    page = visit(running_server, f"compare?a={running_server.upload(today / '0003.dcm')}&follow=organs")
    page.get_by_role("list", name="Priors").get_by_role("button").click()
    expect_slice(get_pane(page, "Scan B"), expected.matched_slice)
    expect(page.locator("h1")).to_have_text(f"Aligned to within about {expected.uncertainty_mm:.0f} mm")


def test_page_discards_cached_slices_of_forgotten_volume(visit, serve, phantoms, tmp_path):
    (stored,) = phantoms.index(write_phantom_series(tmp_path / "scan"))
    page = visit(serve(phantoms), f"locate?scan={stored.volume}&slice=5")
    axial = get_pane(page, "Transverse")
    expect_slice(axial, 5)
    axial.press("ArrowUp")
    expect_slice(axial, 6)
    phantoms.forget(stored)
    axial.press("ArrowDown")
    expect(page.get_by_role("alert")).to_contain_text(f"no volume {stored.volume}")
    expect(page.locator("canvas")).to_have_count(0)
