import os

import browsers
import pytest
from hypothesis import settings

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
    if not (browsers.PROGRAM and browsers.DRIVER):
        pytest.skip("chromium and chromedriver are not on the PATH")
    with browsers.chromium() as opened:
        yield opened
