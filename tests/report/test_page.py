import re

import pytest
from selenium.webdriver.common.by import By
from support.browser import element, open_browser
from support.judged import SHOWN

from calibrant.report.page import render_report
from calibrant.store.objects import Store

SECTIONS = [
    *("FP32 against INT8", "Error along the depth", "Layers", "Activation ranges"),
    *("The search", "What each pass changed", "The graph"),
]


@pytest.fixture(scope="module")
def pages(judged):
    home, *results = judged
    return [render_report(Store(home), result) for result in results]


def test_the_page_refers_to_nothing_outside(pages):
    for page in pages:
        assert not re.search(r"<(link|img|iframe|script) [^>]*(href|src)|url\(|@import", page)


def test_both_verdicts_in_a_browser(pages, judged, tmp_path):
    _, good, bad = judged
    with open_browser() as browser:

        def texts(selector):
            return [found.get_attribute("textContent") for found in browser.find_elements(By.CSS_SELECTOR, selector)]

        for page, result, verdict in zip(pages, (good, bad), ("Passed", "Failed"), strict=True):
            (tmp_path / "report.html").write_text(page, encoding="utf-8")
            browser.get((tmp_path / "report.html").as_uri())
            assert texts("h1") == [f"{verdict} the gate"]
            assert texts("h2") == SECTIONS
            assert set(texts("#checks td + td")) == {check.message for check in result.checks}
            assert texts("#layers .name") == [SHOWN, "second"]
            assert texts(".drawing .static title") == [SHOWN, "second"]
            assert len(texts("[aria-label^=SQNR] circle")) == 2
            assert len(texts(".chart .kept")) == len(texts("#scales .name")) == 2
            assert "-1 Identity" in element(browser, "#passes").text
            assert not texts("img") and browser.title.startswith(verdict)
            assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")

        assert texts("#checks td")[0] == "FAIL"
        assert "layers.exclude" in texts("li")[0]
        for _ in range(2):  # By weights: up, then down.
            before = texts("#layers .name")
            element(browser, "#layers th:nth-child(4) button").click()
            assert texts("#layers .name") == before[::-1]
        browser.set_window_size(500, 800)
        assert element(browser, "#layers td.wide").size["width"] >= 180
        element(browser, "#filter").send_keys("SECOND")
        assert [row.is_displayed() for row in browser.find_elements(By.CSS_SELECTOR, "#layers tbody tr")] == [0, 1]
        assert browser.get_log("browser") == []
