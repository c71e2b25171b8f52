"""The Review view, and the corrections that Errors then shows."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.phantom import write_series
from tests.support.torso import render_torso
from tests.web.browser.gestures import get_pane, hold_request, list_clipped_texts, wait_for_condition


def test_keys_accept_shift_and_undo(visit, serve, torsos, tmp_path):
    z_mm = np.arange(50, 221, 5.0)
    study_tags = {"PatientID": "a", "StudyInstanceUID": "1.2", "FrameOfReferenceUID": "1.3"}
    for name, offset_mm, tags in (("first", 0, study_tags), ("second", 30, study_tags), ("other", 10, {})):
        torsos.index(write_series(tmp_path / name, render_torso(z_mm + 1000 + offset_mm, 21), z_mm, **tags))
    first_id, second_id, other_id = (entry.volume for entry in torsos.review())
    page = visit(serve(torsos))
    page.set_viewport_size({"width": 980, "height": 720})
    routes = hold_request(page, f"**/scans/{first_id}/sections/ribs")
    page.get_by_role("link", name="Review").click()
    statuses, current_row = page.locator(".queue .badge"), page.locator(".queue [aria-current]")

    def get_line_z(name):
        return get_pane(page, "Ribs").locator(f"[data-landmark={name}]").evaluate("element => element.line.z")

    def wait_for_images(volume_id):
        expect(page.locator(".case-details")).to_contain_text(f"volume {volume_id} ")
        for name in ("Spine", "Ribs"):
            expect(get_pane(page, name).locator("canvas")).to_be_visible()

    expect(get_pane(page, "Spine").locator("canvas")).to_be_visible()
    page.keyboard.press("Enter")  # ignored, since the ribs are not on show yet
    routes[0].continue_()
    wait_for_images(first_id)
    expect(current_row).to_contain_text("mm from another series of its study")
    assert list_clipped_texts(page) == []

    l1_z = get_line_z("l1")
    page.keyboard.press("ArrowUp")
    expect(statuses).to_have_text(["Corrected", "Corrected", ""])
    expect(page.locator(".notice")).to_contain_text(f"Carried over to volume {second_id}")
    wait_for_condition(page, lambda: get_line_z("l2") == pytest.approx(l1_z, abs=0.5))
    page.keyboard.press("Enter")
    wait_for_images(other_id)
    page.keyboard.press("Enter")
    expect(page.locator(".notice")).to_contain_text("last scan")
    assert torsos.review() == []

    page.keyboard.press("u")
    expect(statuses).to_have_text(["Corrected", "Corrected", ""])
    page.keyboard.press("u")
    expect(statuses).to_have_text([""] * 3)
    wait_for_images(first_id)
    assert len(torsos.review()) == 3
    page.keyboard.press("ArrowDown")
    expect(statuses.first).to_have_text("Corrected")

    page.get_by_role("link", name="Errors").click()
    expect(page.get_by_label("Corrections")).to_contain_text("0 of 1 reviewed scans")
    expect(page.get_by_label("Corrections").locator("tbody")).to_contain_text("L1")
    page.goto(page.url.replace("errors", "archive?range=l1"))
    expect(page.locator("tbody .badge.corrected")).to_have_count(2)
    page.get_by_role("button", name="Review these").click()
    wait_for_images(other_id)
