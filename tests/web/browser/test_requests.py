"""A response is shown only for the request that asked for it."""

import re
import threading

from playwright.sync_api import expect

from ctloc_db.web.scan_cache import ScanCache
from tests.support.ingestion import write_phantom_series
from tests.web.browser.gestures import drop_files, hold_request, wait_for_condition


def test_drop_opens_its_own_upload_and_cancel_deletes_it(visit, serve, phantoms, tmp_path, monkeypatch):
    scans = [write_phantom_series(tmp_path / f"scan{seed}", seed, slices=3) for seed in range(10, 15)]
    running_server = serve(phantoms)
    page = visit(running_server)
    title, stored_scan = page.locator(".heading p"), page.locator(".stored .entry").first

    # The user opens a stored scan during the upload, which is then only listed.
    routes = hold_request(page, "**/uploads", "POST")
    stored_scan.wait_for()
    drop_files(page, scans[0])
    stored_scan.click()
    expect(title).to_contain_text("atlas volume")
    with page.expect_response(lambda response: response.status == 201):
        routes[0].continue_()
    drop_files(page, scans[1], on="h1")
    expect(title).to_contain_text("scan11")

    # A second drop replaces a running upload.
    routes = hold_request(page, "**/uploads", "POST")
    drop_files(page, scans[2], on="h1")
    wait_for_condition(page, lambda: routes)
    drop_files(page, scans[3], on=".drop")
    expect(title).to_contain_text("scan13")

    add_upload, is_locating, may_finish = ScanCache.add_upload, threading.Event(), threading.Event()
    uploads = []

    def add_upload_slowly(*arguments):
        uploads.append(add_upload(*arguments))
        is_locating.set()
        may_finish.wait(60)
        return uploads[0]

    monkeypatch.setattr(ScanCache, "add_upload", add_upload_slowly)
    drop_files(page, scans[4], on="h1")
    wait_for_condition(page, is_locating.is_set)
    page.get_by_role("button", name="Cancel").click()
    page.get_by_role("button", name="Choose files").wait_for()
    running_server.http.get("about")  # the server has then noticed the closed connection
    may_finish.set()
    wait_for_condition(page, lambda: not uploads[0].directory.exists())
    assert len(running_server.http.get("uploads").json()) == 3


def test_rows_of_previous_search_cannot_be_downloaded(visit, server):
    page = visit(server, "archive?range=t9:t11")
    button = page.locator("tbody button").first
    button.wait_for()
    routes = hold_request(page, re.compile("/find"))
    page.get_by_label("From", exact=True).select_option("t10")
    wait_for_condition(page, lambda: routes)
    box = button.bounding_box()
    page.mouse.click(box["x"] + 5, box["y"] + 5)
    routes[0].continue_()
    with page.expect_download():
        button.click()
    expect(page.locator(".notice")).to_contain_text("T10 to T11")
    assert [url.partition("range=")[2] for url in visit.requests if "/fetch?" in url] == ["t10%3At11"]
