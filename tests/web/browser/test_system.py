"""The Errors, Jobs, sign-in and API reference views, in Chromium."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from tests.support.contrast import write_abdomen
from tests.support.destinations import DicomReceiver
from tests.support.ingestion import truncate_file, write_landmark_table, write_phantom_series
from tests.support.phantom import load_grid, write_series
from tests.web.browser.gestures import list_clipped_texts
from tests.worker.test_sources import poll_and_run_jobs
from tests.workflows.routing.test_deliveries import route_scans, write_routes


@pytest.mark.slow
def test_errors_view_opens_worst_slice_of_scan_that_is_not_indexed(
    visit, serve, torsos, torso_scans, tmp_path
):
    directory = write_series(tmp_path / "scan", *load_grid(torso_scans / "abdomen"))
    (tmp_path / "landmarks.csv").write_text("scan,landmark,z_mm\nscan,t12,-235.4\nscan,l3,-328.4\n")
    running_server = serve(torsos)
    page = visit(running_server, "errors")
    expect(page.get_by_role("heading", name="No evaluation yet")).to_be_visible()
    tables = {name: tmp_path / f"{name}.csv" for name in ("landmarks", "organs", "phases")}
    tables["organs"].write_text("scan,organ,low_z_mm,high_z_mm\nscan,spleen,-280,-200\n")
    tables["phases"].write_text("scan,phase\nscan,arterial\n")
    (tmp_path / "taught.csv").write_text("organ,low_z_mm,high_z_mm\nspleen,120,200\n")
    torsos.add(write_abdomen(tmp_path / "taught", "arterial"), organs=tmp_path / "taught.csv")
    torsos.evaluate(**tables, contexts=["slice", "volume"])
    (worst,) = torsos.runs.worst(1, limit=1)
    page.reload()
    expect(page.locator(".plot img")).to_have_count(2)
    vertebra_mean_mm = torsos.runs.summary(1)[0]["vertebra_mean_mm"]
    expect(page.locator(".plots td").nth(1)).to_have_text(f"{vertebra_mean_mm:.1f}")
    assert page.locator(".plot img").first.evaluate("image => image.decode().then(() => image.naturalWidth)")
    expect(page.get_by_role("region", name="Organs")).to_contain_text("Spleen")
    expect(page.get_by_role("region", name="Phases").locator("tbody tr")).to_have_text(
        [re.compile("Arterial.*1$")]
    )
    for width in (980, 1280):
        page.set_viewport_size({"width": width, "height": 720})
        assert list_clipped_texts(page) == []
    page.locator(".worst tbody tr").first.click()
    expect(page.locator("dialog header h2")).to_contain_text(f"{tmp_path.name}/scan, slice")
    expect(page.locator("dialog .neighbours li")).to_have_count(len(worst["neighbours"]))
    expect(page.locator("dialog .panes canvas")).to_be_visible()
    page.get_by_role("link", name="Open the scan").click()
    expect(page.get_by_role("group", name="Transverse")).to_contain_text(
        f"Slice {worst['slice_index'] + 1} of"
    )
    (directory / "0000.dcm").unlink()
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("moved or changed")


@pytest.mark.slow
def test_sweep_runs_have_distinct_labels_and_back_restores_dialog(visit, serve, empty_client, cohort, sql):
    empty_client.add(landmarks=cohort)
    empty_client.evaluate("paper", folds=2, sweep={"k2": [2, 3]}, contexts=["slice", "volume"])
    sql(empty_client, "DELETE FROM run_votes WHERE context = 'volume'")  # simulates unqueried slices
    page = visit(serve(empty_client), "errors?context=volume")
    expect(page.get_by_label("Run").locator("option")).to_contain_text(["k2 = 3", "k2 = 2"])
    page.locator(".worst tbody tr").nth(1).click()
    expect(page.locator("dialog")).to_contain_text("looks up only some slices")
    title = page.locator("dialog header h2").inner_text()
    page.get_by_role("link", name="Open the scan").click()
    page.locator(".answer").wait_for()
    page.go_back()
    expect(page.locator("dialog header h2")).to_have_text(title)
    page.get_by_role("button", name="Close").click()
    expect(page.get_by_label("Context")).to_have_value("volume")
    page.get_by_label("Context").select_option("slice")
    expect(page).to_have_url(re.compile(r"context=slice&run=2$"))


@pytest.mark.slow
def test_jobs_view_lists_queue_and_retries_failed_job(visit, serve, torsos, torso_scans, sql, tmp_path):
    page = visit(serve(torsos), "jobs")
    expect(page.get_by_role("heading", name="The queue is empty")).to_be_visible()
    grid, z_mm = load_grid(torso_scans / "pelvis")
    torsos.index(*(write_series(tmp_path / name, grid, z_mm) for name in ("present", "deleted")), queue=True)
    shutil.rmtree(tmp_path / "deleted")
    with ThreadPoolExecutor() as executor:  # Playwright's event loop occupies this thread
        executor.submit(torsos.worker, until_idle=True).result()
    expect(page.locator("tbody tr", has_text="deleted").locator(".badge")).to_have_text("Failed")
    expect(page.get_by_role("link", name=f"Volume {torsos.volumes('archive')[0].volume}")).to_be_visible()
    page.get_by_role("button", name="Failed").click()
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("button", name="Retry").click()
    expect(page.locator("[data-state=waiting] strong")).to_have_text("1")
    (job,) = torsos.jobs.list("waiting")
    expect(page.locator("[data-state=running]")).to_contain_text("Is ctloc worker running?")

    sql(
        torsos,
        "UPDATE procrastinate_jobs SET attempts = 2, scheduled_at = '2099-06-15' WHERE id = %s",
        job.job,
    )
    page.get_by_role("button", name="Waiting").click()
    expect(page.locator("tbody tr")).to_contain_text(
        re.compile(f"{tmp_path}/deleted.*Next attempt: .* Jun 2099")
    )
    expect(page.locator("[data-state=running]")).not_to_contain_text("worker")
    page.get_by_role("button", name="Retry").click()
    expect(page.locator("tbody tr")).not_to_contain_text("Next attempt")


@pytest.mark.slow
def test_jobs_view_names_sources_and_failed_files_and_closes_outdated_job(visit, serve, phantoms, tmp_path):
    watched = tmp_path / "watched"
    write_phantom_series(watched / "listed", 11)
    write_landmark_table(watched / "landmarks.csv", "listed")
    truncate_file(write_phantom_series(watched / "damaged", 12) / "0004.dcm")
    (write_phantom_series(watched / "mislabelled", 13) / "landmarks.csv").write_text("landmark,z_mm\nelbow,1")
    with ThreadPoolExecutor() as executor:
        executor.submit(poll_and_run_jobs, phantoms, watched).result()
    page = visit(serve(phantoms), "jobs")
    failed_rows = page.locator("tbody tr", has=page.locator(".badge.failed"))
    expect(failed_rows.filter(has_text="damaged").locator(".hint")).to_have_text("0004.dcm")
    expect(failed_rows.filter(has_text="mislabelled").locator(".hint")).to_have_text("landmarks.csv")
    expect(page.locator("tbody tr", has_text=re.compile(f"AddDone{watched}/listed"))).to_have_count(1)
    assert "not-a-scan" not in {job.reason for job in phantoms.jobs.list()}

    phantoms.add(watched / "mislabelled", landmarks={"t12": 20})
    page.reload()
    expect(page.locator("tbody tr", has_text="this job was closed").locator("button")).to_have_count(0)
    expect(failed_rows).to_contain_text(["damaged"])


def test_jobs_view_lists_deliveries_and_retries_them(visit, serve, phantoms, sql, tmp_path):
    page = visit(serve(phantoms), "jobs?list=deliveries")
    expect(page.get_by_role("heading", name="No deliveries yet")).to_be_visible()
    stopped_receiver = DicomReceiver("AI")
    routes_file = write_routes(tmp_path, local={"out": "delivered"}, node={"out": stopped_receiver.url})
    with ThreadPoolExecutor() as executor:
        executor.submit(
            route_scans, phantoms, routes_file, write_phantom_series(tmp_path / "scan", 11)
        ).result()
    sql(phantoms, "UPDATE procrastinate_jobs SET scheduled_at = '2099-06-15' WHERE status = 'todo'")
    page.reload()
    expect(page.locator("tbody tr", has_text="local")).to_contain_text(
        re.compile(r"SentVolume \d+.*12 slices")
    )
    page.get_by_role("button", name="Waiting").click()
    expect(page.locator("tbody tr")).to_contain_text([re.compile("node.*Next attempt")])
    page.get_by_role("button", name="Retry").click()
    expect(page.locator("tbody tr")).not_to_contain_text(["Next attempt"])


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_dicom_text_and_paths_are_escaped(visit, serve, torsos, torso_scans, tmp_path):
    page = visit(serve(torsos), "archive")
    expect(page.get_by_role("heading", name="The archive is empty")).to_be_visible()
    name = "<em>Müller & co"
    torsos.index(
        write_series(tmp_path / name, *load_grid(torso_scans / "abdomen"), BodyPartExamined="<B>LIVER")
    )
    page.get_by_role("button", name="Touches it").click()
    expect(page.locator("tbody tr")).to_contain_text(re.compile(f"{name}.*<B>LIVER"))
    page.get_by_role("link", name="Open").click()
    expect(page.locator(".heading p")).to_contain_text(name)
    assert not page.locator("main em, main b").count()


def test_sign_in_requires_token_and_api_page_lists_all_routes(visit, server):
    page = visit(server)
    page.locator(".known li").first.wait_for()
    page.evaluate("sessionStorage.clear()")
    page.goto(f"{server.url}docs")
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("refused")
    page.get_by_label("Token").fill(server.link)
    page.keyboard.press("Enter")
    paths = server.http.get("openapi.json").json()["paths"]
    expect(page.locator("summary > code")).to_have_text([path for path in paths for _ in paths[path]])

    page.context.set_offline(True)
    page.get_by_role("link", name="Jobs").click()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    page.context.set_offline(False)
    page.get_by_role("button", name="Try again").click()
    expect(page.locator("h1")).to_have_text("Jobs")
