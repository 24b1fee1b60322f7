import os
import shutil

import pytest
from hypothesis import settings
from selenium import webdriver

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=200, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_settings(tmp_path_factory):
    """Keep the user's settings out of the tests, and the tests' files out of the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        for name in os.environ:
            if name.startswith("SUREFOOT_") and not name.startswith("SUREFOOT_TEST_"):
                patch.delenv(name)
        patch.setenv("SUREFOOT_HOME", str(tmp_path_factory.mktemp("home")))
        patch.chdir(tmp_path_factory.mktemp("cwd"))
        yield


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("chromium and chromedriver are not on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    quiet = ("background-networking", "component-update", "sync", "quic", "gpu", "dev-shm-usage")
    for flag in ("--headless", "--no-first-run", "--window-size=1280,900", *(f"--disable-{each}" for each in quiet)):
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened
