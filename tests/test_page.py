"""The HTML report in a real browser."""

import shutil

import pytest

import gradrace

HOSTILE = "</script><img src=x onerror=alert(1)><b>$x$"
FIRST_PATH = "document.querySelector('#paths > div').data[1]"
# Headless Chromium has no graphics card, and must not call home.
FLAGS = ["--enable-unsafe-swiftshader", "--disable-background-networking", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    if not (program := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture
def open_page(browser):
    """Afterwards, checks that the page raised no error and asked for nothing."""
    page, faults = browser.new_page(viewport={"width": 1200, "height": 1000}), []
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on(
        "request", lambda r: r.url.startswith(("file:", "data:", "blob:")) or faults.append(r.url)
    )
    page.route("http*://**", lambda route: route.abort())

    def open_page(path):
        page.goto(path.as_uri())
        page.frames[-1].locator("body[data-ready]").wait_for(timeout=90_000)
        return page

    yield open_page
    page.close()
    assert faults == []


def test_the_controls(open_page, tmp_path):
    gradrace.race("rosenbrock", steps=500, report=tmp_path / "race.html")
    page = open_page(tmp_path / "race.html")
    assert page.locator("#conclusion p").first.inner_text().startswith("Winner: ")
    for name in ("paths", "alone", "surface", "loss", "rates", "four", "sizes", "step"):
        assert page.locator(f"#{name} .main-svg").count()
    assert page.locator("#four > div").count() == 4
    assert page.locator("#surface canvas").count()
    assert "gradrace race rosenbrock --steps 500" in page.locator("pre").last.inner_text()

    length = f"{FIRST_PATH}.x.length"
    whole = page.evaluate(length)
    page.click("#play")
    page.wait_for_function(f"() => {length} > 3 && {length} < {whole}")
    page.click("#play")
    paused = page.evaluate(length)
    page.wait_for_timeout(400)
    assert page.evaluate(length) == paused

    page.locator("#time").fill("2")
    assert (page.evaluate(length), page.inner_text("#clock")) == (3, "step 2")
    places = "document.querySelector('#paths > div').data.map((trace) => trace.x)"
    best = page.evaluate(places)
    page.check("input[name=mode][value='1']")
    assert page.evaluate(places) != best
    page.locator("#entrants button").first.click()
    assert page.evaluate(f"{FIRST_PATH}.visible") is False


def test_users_text_stays_text(open_page, tmp_path):
    (table := tmp_path / "table.csv").write_text(f"{HOSTILE},价格\n1,2\n2,5\n3,6\n5,9\n", "utf-8")
    race = gradrace.race(table, optimizer=f"gd:label={HOSTILE}", epochs=20)
    race.save(tmp_path / "race.html", title=HOSTILE)
    page = open_page(tmp_path / "race.html")
    assert page.inner_text("h1") == page.title() == HOSTILE
    assert page.locator("#paths .xtitle").last.text_content() == HOSTILE
    assert page.locator("#paths .ytitle").last.text_content() == "价格"
    assert page.locator("main img, main b").count() == 0


def test_in_a_notebook(open_page, tmp_path):
    race = gradrace.race("double-well", noise=1, seeds=2, optimizer=["gd", "sgd"], steps=100)
    (tmp_path / "notebook.html").write_text(f"<meta charset=utf-8>{race._repr_html_()}", "utf-8")
    frame = open_page(tmp_path / "notebook.html").frames[-1]
    assert frame.locator("#paths .scatterlayer .trace").count() > 2
