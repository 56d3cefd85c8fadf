import pytest
from playwright.sync_api import expect
from support import browser, reports

SHOW = "from support import reports\nreports.{}"


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def lab(chromium, tmp_path_factory):
    with browser.jupyterlab(chromium, tmp_path_factory.mktemp("lab")) as running:
        yield running


@pytest.fixture
def opened(chromium, tmp_path):
    """Open a report's page from a file. It must fetch nothing and raise nothing."""
    page = chromium.new_page(offline=True)
    problems = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda r: r.is_navigation_request() or problems.append(r.url))

    def open_page(report):
        path = tmp_path / "report.html"
        path.write_text(report.to_html(), encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert problems == []


def values(view):
    return view.locator("td:nth-child(2)")


def assert_markup_is_text(view):
    expect(view.locator(".barlayer .point")).to_have_count(2)
    expect(values(view)).to_have_count(1)
    expect(view.locator(".nbcuda-summary")).to_contain_text(f"warning: {reports.MARKUP}")
    expect(view.locator(".xtick").last).to_have_text(reports.MARKUP)
    drawn = view.locator(".nbcuda-summary, .nbcuda-explorer")
    assert drawn.locator("img, a, script, mjx-container").count() == 0


def test_clicking_a_bar_filters_the_table_in_jupyterlab(lab):
    cell = lab.run("click.ipynb", SHOW.format("violation()"))
    expect(cell.locator(".barlayer .point")).to_have_count(27)
    expect(cell.locator(".nbcuda-bars")).to_be_hidden()
    expect(cell.get_by_role("status")).to_have_text("1\N{EN DASH}6 of 14")
    browser.click_bar(cell, trace=1, index=1)
    expect(values(cell)).to_have_text(["1003"] * 4)


def test_a_saved_notebook_keeps_the_verdict_and_a_histogram(lab):
    cell = lab.run("live.ipynb", SHOW.format("violation(reports.GARBAGE)"))
    expect(cell.locator(".barlayer")).to_be_visible()
    lab.command("docmanager:save")
    saved = (lab.folder / "live.ipynb").read_text(encoding="utf-8")
    assert len(saved) < 200_000
    # An edited copy has another kernel, and is not trusted, so its HTML is sanitised.
    (lab.folder / "copy.ipynb").write_text(saved.replace("import", "import "), encoding="utf-8")
    cell = lab.open("copy.ipynb")
    expect(cell.locator(".nbcuda-bars")).to_be_visible()
    expect(cell.locator(".nbcuda-bars")).to_contain_text(f"{reports.INT64_MAX} ▏ 1 out of range")
    expect(cell.locator(".nbcuda-summary")).to_contain_text(reports.GARBAGE.message)


def test_markup_stays_text_in_jupyterlab(lab):
    assert_markup_is_text(lab.run("markup.ipynb", SHOW.format("marked_up()")))


def test_markup_stays_text_on_the_page(opened):
    assert_markup_is_text(opened(reports.marked_up()))


def test_the_page_is_interactive_offline(opened):
    page = opened(reports.violation(reports.GARBAGE))
    browser.click_bar(page, trace=1, index=2)
    expect(values(page)).to_have_text([str(reports.INT64_MAX)])
    assert page.locator(".modebar-btn").count() == 0


def test_the_keyboard_chooses_a_finding_pages_and_filters(opened):
    page = opened(reports.violation(reports.GARBAGE, reports.LABELS))
    status = page.get_by_role("status")
    page.get_by_label("finding").press("ArrowDown")
    page.get_by_label("next page").press("Enter")
    expect(status).to_have_text("7\N{EN DASH}12 of 100 listed, of 696 in all")
    page.get_by_label("filter the offenders").press("End")
    expect(status).to_have_text("1 not listed: the report lists the first 100 offenders")


def test_a_narrow_page_does_not_scroll_sideways(opened):
    page = opened(reports.violation(reports.GARBAGE))
    expect(page.locator(".barlayer")).to_be_visible()
    page.set_viewport_size({"width": 360, "height": 800})
    page.wait_for_function("document.documentElement.scrollWidth <= 360")


def test_the_page_of_an_error_has_its_message(opened):
    page = opened(reports.stopped("error", "ValueError", "boom"))
    expect(page.locator("main")).to_contain_text("ValueError: boom")


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("true", pytest.fail)])
def test_a_missing_browser_skips_except_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setenv("CHROMIUM", "no-such-browser")
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="no browser") as info:
        browser.find_chromium()
    assert info.type is outcome.Exception
