"""For the tests of the web page: what a user does in the browser."""

import time

from playwright.sync_api import expect

PHONE = {"width": 360, "height": 740}
TIMEOUT_MS = 60_000
expect.set_options(timeout=TIMEOUT_MS)


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True).first


def press(scope, name):
    button(scope, name).click()


def press_by_keyboard(scope, name):
    button(scope, name).press("Enter")


def go_to(page, view):
    link = page.get_by_role("link", name=view)
    link.click()
    expect(link).to_have_attribute("aria-current", "page")


def come_back(page):
    """Return to the tab, on which the page asks the server for news without waiting for its timer."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def results(page):
    return page.get_by_role("region", name="History").get_by_role("listitem")


def download(page, result):
    with page.expect_download() as started:
        result.get_by_role("link", name="Download").click()
    return started.value.path()


def plays(player):
    player.get_by_role("button", name="Play").first.click()
    expect(player.get_by_text("0:0").first).to_be_visible()


class Requests:
    """The page's requests of one method to some addresses. From number `hold_from` on, they wait for `release`."""

    def __init__(self, page, addresses, hold_from=None, method="POST"):
        self.bodies = []
        self._page = page
        self._method = method
        self._hold_from = hold_from
        self._held = []
        page.route(addresses, self._on_request)

    def _on_request(self, route):
        if route.request.method != self._method:
            route.continue_()
            return
        self.bodies.append(route.request.post_data_json)
        if self._hold_from is not None and len(self.bodies) > self._hold_from:
            self._held.append(route)
        else:
            route.continue_()

    def wait_until_held(self):
        deadline = time.monotonic() + TIMEOUT_MS / 1000
        while not self._held:
            assert time.monotonic() < deadline
            self._page.evaluate("new Promise(requestAnimationFrame)")  # Playwright handles requests only in a call.

    def release(self):
        self._hold_from = None
        while self._held:
            self._held.pop(0).continue_()
