"""The Annotate view preserves unsaved edits and stores the displayed landmarks."""

import re
from itertools import pairwise

import numpy as np
import pytest
from playwright.sync_api import expect

from ctloc_db.anatomy.scale import LANDMARK_HEIGHTS_MM
from tests.support.contrast import write_abdomen
from tests.support.ingestion import write_phantom_series
from tests.support.phantom import load_grid, make_nifti
from tests.web.browser.gestures import expect_slice, get_pane, list_clipped_texts

READ_ROWS_SCRIPT = """rows => Object.fromEntries(rows.map(row =>
    [row.firstChild.ariaLabel, parseFloat(row.querySelector(".z").textContent.replace("\u2212", "-"))]))"""


def read_displayed_landmarks(page):
    """Returns each listed landmark's z, after the pending preview completes."""
    expect(page.locator("ul[aria-label=Landmarks]")).to_have_attribute("aria-busy", "false")
    rows = page.locator("ul[aria-label=Landmarks] li:visible").evaluate_all(READ_ROWS_SCRIPT)
    return {name.lower().replace(" ", "_"): z_mm for name, z_mm in rows.items()}


def read_stored_landmarks(client):
    view = client.view(client.volumes("atlas")[-1].volume)
    return {annotation.landmark: annotation.z_mm for annotation in view.read_annotations()}


def get_checkbox(page, landmark):
    return page.get_by_label(landmark, exact=True)


def drag_landmark(page, landmark, down_px, selector=".grip", x_fraction=0.5):
    pane = page.get_by_role("group", name="Sagittal")
    expect(pane).to_have_attribute("aria-busy", "false")
    read_displayed_landmarks(page)
    bounds = pane.locator(f"[data-landmark={landmark}] {selector}").bounding_box()
    x, y = bounds["x"] + x_fraction * bounds["width"], bounds["y"] + bounds["height"] / 2
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x, y + down_px, steps=2)
    page.mouse.up()


@pytest.mark.slow
def test_edits_persist_until_saved_and_are_stored_as_displayed(visit, serve, torsos, torso_scans):
    running_server = serve(torsos)
    page = visit(running_server, "annotate")
    page.locator("input[webkitdirectory]").set_input_files(torso_scans / "abdomen")
    expect(page.get_by_role("button", name="Nothing is confirmed")).to_be_disabled()
    predicted, (_, z_mm) = read_displayed_landmarks(page), load_grid(torso_scans / "abdomen")
    second_page = visit(running_server, page.url.partition("#/")[2])
    assert read_displayed_landmarks(second_page) == predicted

    drag_landmark(page, "t12", 20)
    page.keyboard.press("ArrowDown")
    mm_per_px = np.ptp(z_mm) / page.locator(".frame").nth(1).bounding_box()["height"]
    edited = read_displayed_landmarks(page)
    assert edited["t12"] == pytest.approx(predicted["t12"] - 20 * mm_per_px - 1, abs=1)

    page.get_by_role("link", name="Jobs").click()
    page.get_by_role("link", name="Unsaved labels").click()
    assert read_displayed_landmarks(page) == edited
    page.evaluate("sessionStorage.setItem('ctloc-token', 'stale')")
    dialog_types = []
    page.on("dialog", lambda dialog: (dialog_types.append(dialog.type), dialog.accept()))
    page.reload()
    page.get_by_label("Token").fill(running_server.token)
    page.keyboard.press("Enter")
    expect(page.locator(".saved")).to_contain_text("1 unsaved change")
    assert (read_displayed_landmarks(page), dialog_types) == (edited, ["beforeunload"])

    # An edit during a save stays unsaved, and the dashed lines equal the stored labels.
    pending_routes = []
    page.route("**/labels*", lambda route: pending_routes.append(route), times=1)
    page.get_by_role("button", name="with 1 label").click()
    get_checkbox(page, "L2").check()
    pending_routes[0].continue_()
    expect(page.locator(".notice")).to_contain_text(re.compile("Added to the atlas.*not saved yet"))
    assert read_stored_landmarks(torsos) == {"t12": edited["t12"]}
    labels = torsos.stored_location(torsos.volumes("atlas")[-1].volume).slices
    for name, z in edited.items():
        height_mm = np.interp(z, z_mm, [located_slice.height_mm for located_slice in labels])
        assert height_mm == pytest.approx(LANDMARK_HEIGHTS_MM[name], abs=0.3)
    page.locator(".save-bar").get_by_role("button", name="Discard").click()
    expect(page.get_by_role("button", name="Saved", exact=True)).to_be_disabled()
    expect(page.locator(".drafts")).to_be_hidden()

    # The second page has a stale ETag, so its save does not overwrite the first.
    get_checkbox(second_page, "L3").check()
    second_page.get_by_role("button", name="with 1 label").click()
    expect(second_page.locator(".notice")).to_contain_text("someone has changed")
    assert list(read_stored_landmarks(torsos)) == ["t12"]
    drag_landmark(second_page, "t10", 170)
    expect(second_page.get_by_role("alert")).to_contain_text("Out of order")
    second_page.get_by_label("Remove T10").click()
    second_page.get_by_role("button", name="with 2 labels").click()
    expect(second_page.locator(".notice")).to_contain_text("Updated in the atlas")
    assert read_stored_landmarks(torsos) == {"t12": edited["t12"], "l3": predicted["l3"]}
    second_page.locator(".notice a").click()
    added = torsos.volumes("atlas")[-1].volume
    expect(second_page.locator(".neighbours li").first).to_contain_text(re.compile(f"volume {added}", re.I))
    expect(second_page.locator(".thumbnail")).to_have_attribute(
        "height", str(len(torsos.view(added).slice(0).hu))
    )


def test_conflicting_edit_must_be_resolved_and_save_status_is_true(visit, serve, phantoms, tmp_path):
    second_id, first_id = (
        phantoms.add(write_phantom_series(tmp_path / str(seed), seed), landmarks={"t12": 20})[0].volume
        for seed in (11, 12)
    )
    running_server, stored = serve(phantoms), read_stored_landmarks(phantoms)
    page, other_page = (visit(running_server, f"annotate?scan={first_id}") for _ in range(2))
    save_button, notice = page.locator(".save-bar .primary"), page.locator(".marking .notice")
    get_checkbox(other_page, "T12").press("ArrowUp")
    get_checkbox(page, "T12").press("ArrowDown")
    other_page.locator(".save-bar .primary").click()
    expect(other_page.locator(".notice.done")).to_be_visible()
    save_button.click()
    page.on("dialog", lambda dialog: dialog.accept())
    for _ in range(2):  # the conflict outlasts a reload, which fetches the new ETag
        expect(notice.get_by_role("button")).to_have_text(
            [f"Theirs: {stored['t12'] + 1:.1f} mm", f"Mine: {stored['t12'] - 1:.1f} mm"]
        )
        expect(page.locator(".conflict text").first).to_have_text("Their T12")
        expect(save_button).to_be_disabled()
        page.reload()
    page.get_by_role("button", name="Mine").click()

    # The save succeeds, but its response is lost.
    page.route("**/labels*", lambda route: (route.fetch(), route.abort()), times=1)
    save_button.click()
    expect(notice).to_have_text("Saved.")
    assert read_stored_landmarks(phantoms) == stored | {"t12": stored["t12"] - 1}

    # The save succeeds, and later requests fail.
    get_checkbox(page, "T12").press("ArrowDown")
    page.route(
        "**/labels*", lambda route: route.abort() if route.request.method == "GET" else route.fallback()
    )
    save_button.click()
    expect(notice).to_contain_text("Updated in the atlas")
    page.unroute("**/labels*")

    get_checkbox(page, "T12").press("ArrowDown")
    page.goto(f"{running_server.url}#/annotate?scan={second_id}")
    expect(page.locator(".heading p")).to_contain_text(f"volume {second_id}")
    get_checkbox(page, "T12").press("ArrowDown")
    page.locator(".drafts button").dblclick()
    expect(page.locator(".drafts")).to_contain_text(f"volume {first_id}")


@pytest.mark.slow
def test_organ_and_phase_are_saved_as_correction_then_as_labels_and_removed(visit, serve, torsos, tmp_path):
    scan = write_abdomen(tmp_path / "scan", "arterial")  # z runs from 70 to 265 mm
    volume_id = torsos.index(scan)[0].volume
    running_server = serve(torsos)
    page = visit(running_server, f"annotate?scan={volume_id}&slice=10")
    save_button, notice = page.locator(".save-bar .primary"), page.locator(".marking .notice")
    expect(page.locator(".save-bar")).to_contain_text("It does not vote")
    page.get_by_role("button", name="Organs").click()
    page.get_by_label("Another organ").fill("Caudate lobe 1")  # a digit must not select a window
    page.keyboard.press("Enter")
    expect_slice(get_pane(page, "Transverse"), 14)
    get_checkbox(page, "Caudate lobe 1").press("PageUp")
    get_pane(page, "Transverse").press("End")
    page.get_by_role("button", name="Bottom here").click()
    expect(page.get_by_role("list", name="Organs")).to_contain_text("cut to 150")
    page.get_by_label("Phase").select_option("arterial")
    save_button.click()
    expect(notice).to_contain_text(f"Corrected volume {volume_id}")
    location = torsos.stored_location(volume_id)
    organ = location.organs["caudate_lobe_1"]
    assert (location.corrected, location.phase) == (True, "arterial")
    assert (organ.high_z_mm, organ.coverage) == (150, "partial") and not torsos.organs()

    page.get_by_label("Phase").select_option("")
    save_button.click()
    expect(save_button).to_have_text("Saved")
    correction = torsos.get_correction(volume_id)
    assert (correction.phase, list(correction.organs)) == (None, ["caudate_lobe_1"])

    page.get_by_label("Phase").select_option("arterial")
    page.get_by_role("button", name="A label for the atlas").click()
    page.get_by_role("button", name="Add to the atlas with 2 labels").click()
    expect(notice).to_contain_text("Added to the atlas")
    expect(page.get_by_role("button", name="A correction")).to_be_disabled()
    assert [info.organ for info in torsos.organs()] == ["caudate_lobe_1"]
    page.set_viewport_size({"width": 980, "height": 720})
    assert list_clipped_texts(page) == []
    get_checkbox(page, "Caudate lobe 1").uncheck()
    save_button.click()
    expect(notice).to_contain_text("Updated in the atlas")
    assert not torsos.organs() and "caudate_lobe_1" not in torsos.stored_location(volume_id).organs

    page.get_by_role("button", name="Take out of the atlas").click()
    page.get_by_role("button", name="Delete the labels").click()
    expect(page.locator(".save-bar")).to_contain_text("It does not vote")
    assert [volume.volume for volume in torsos.volumes("archive")] == [volume_id]
    assert [match.phase for match in torsos.find(at="l1")] == ["unknown"]

    uploaded_scan = running_server.upload(write_abdomen(tmp_path / "upload", "arterial", 1))
    path = f"scans/{uploaded_scan}/labels"
    for target, body in (("correction", {"phase": "arterial"}), ("atlas", {"organs": {"liver": [90, 80]}})):
        assert running_server.http.put(path, params={"target": target}, json=body).status_code in (400, 422)
    atlas_count = len(torsos.volumes("atlas"))
    running_server.http.put(
        path, params={"target": "atlas"}, json={"landmarks": {"t12": 165}}
    ).raise_for_status()
    assert running_server.http.delete(path).json() == {"volume": None}
    assert len(torsos.volumes("atlas")) == atlas_count


@pytest.mark.slow
def test_adjacent_landmarks_are_distinguishable_on_whole_body_scan(visit, serve, phantoms, tmp_path):
    make_nifti(np.full((85, 48, 48), -1000, np.int16), 20.0, 10.0).to_filename(tmp_path / "body.nii")
    running_server = serve(phantoms)
    page = visit(running_server, f"annotate?scan={running_server.upload(tmp_path / 'body.nii')}&slice=59")
    assert read_displayed_landmarks(page) == {}
    menu = page.get_by_label("Another landmark")
    menu.press("ArrowDown")
    expect(menu).to_have_value("vertex")
    assert read_displayed_landmarks(page) == {}
    for name in ("knee", "t12"):
        menu.select_option(name)
        page.get_by_role("button", name="Add here").click()
        if name == "knee":
            page.get_by_label("Remove Knee").click()
            assert read_displayed_landmarks(page) == {}
    assert read_displayed_landmarks(page)["t12"] == 1180
    expect(page.get_by_role("group", name="Coronal")).to_have_attribute("aria-busy", "false")
    tags = page.get_by_role("group", name="Coronal").locator(".tag rect")
    boxes = tags.evaluate_all(
        "tags => tags.map(tag => tag.getBBox()).map(box => [box.x, box.y, box.y + box.height])"
    )
    assert len(boxes) > 28
    assert all(bottom <= top for (x, _, bottom), (next_x, top, _) in pairwise(boxes) if x == next_x)

    for name, selector, x_fraction in (("carina", ".grip", 0.95), ("t6", ".grip", 0.05), ("c4", ".tag", 0.5)):
        drag_landmark(page, name, 3, selector, x_fraction)
        assert page.locator(".landmarks :checked").count() == 2
        get_checkbox(page, re.compile(f"^{name}$", re.I)).uncheck()

    def measure_gap_px():
        upper, lower = (page.locator(f"[data-landmark={name}] .grip").first for name in ("c4", "c5"))
        return lower.bounding_box()["y"] - upper.bounding_box()["y"]

    read_displayed_landmarks(page)
    initial_gap_px = measure_gap_px()
    page.get_by_role("button", name="4×").click()  # noqa: RUF001
    expect(page.locator("[data-landmark=knee]")).to_have_count(0)
    assert measure_gap_px() == pytest.approx(4 * initial_gap_px, rel=0.05)
