"""Actions and assertions that the browser tests share."""

from playwright.sync_api import expect

from tests.support.ingestion import wait_until


def get_pane(page, name):
    return page.get_by_role("group", name=name, exact=True)


def expect_slice(pane, index):
    expect(pane).to_contain_text(f"Slice {index + 1} of")
    expect(pane).to_have_attribute("aria-busy", "false")


def expect_window(page, name):
    expect(get_pane(page, "Window").get_by_role("button", pressed=True)).to_have_text(name)


def drop_files(page, *paths, on=".drop"):
    """Simulates a drop from a file manager, the only source that can drop a directory."""
    box = page.locator(on).first.bounding_box()
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    session = page.context.new_cdp_session(page)
    for event_type in ("dragEnter", "dragOver", "drop"):
        session.send(
            "Input.dispatchDragEvent",
            {"type": event_type, "x": box["x"] + 10, "y": box["y"] + 10, "data": data},
        )


def hold_request(page, pattern, method="GET"):
    """Returns a list that receives the first matching request's route, which the caller must continue."""
    routes = []
    page.route(
        pattern,
        lambda route: (
            routes.append(route) if route.request.method == method and not routes else route.fallback()
        ),
    )
    return routes


def wait_for_condition(page, condition):
    """Polls `condition` while Playwright dispatches its events."""
    wait_until(lambda: page.wait_for_timeout(10) or condition())


def list_clipped_texts(page):
    """The titles, hints and tables that are cut off horizontally."""
    return page.locator(".titles > *, .toolbar .hint, .caption, .card:has(table), main").evaluate_all(
        "all => all.filter(one => one.scrollWidth > one.clientWidth + 1).map(one => one.innerText)"
    )
