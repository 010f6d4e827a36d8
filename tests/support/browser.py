"""Headless Chromium, from the system's packages."""

import os
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import WebDriverWait


@contextmanager
def open_browser(width=1280, height=800):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = ["--headless=new", f"--window-size={width},{height}", "--disable-dev-shm-usage", "--no-proxy-server"]
    # Pages under test must work with loopback alone.
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost")
    flags += ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    flags += ["--no-first-run", "--disable-gpu"]
    # Prefect draws its graph with WebGL.
    flags.append("--enable-unsafe-swiftshader")
    for flag in flags + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def element(browser, selector):
    """Waits for the first element that a CSS selector matches."""
    return WebDriverWait(browser, 120).until(lambda _: browser.find_element(By.CSS_SELECTOR, selector))


def wait_for_text(browser, text):
    WebDriverWait(browser, 120).until(lambda _: text in element(browser, "body").text, f"{text!r} never appeared")
