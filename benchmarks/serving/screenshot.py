"""Make docs/page.png: the top of the page in Chromium, over made-up traffic.

python benchmarks/serving/screenshot.py [FOLDER]

With a folder, it puts the whole page there instead, as the operator sees it on a desktop and on a phone.
"""

import asyncio
import base64
import io
import sys
import tempfile
from pathlib import Path

import aiohttp
from PIL import Image
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait
from stored import MODELS, fill, served

# isort: split
from browsers import chromium, resized
from fickle import ADMIN, Fickle
from parts import QUESTION

PICTURE = Path(__file__).parents[2] / "docs" / "page.png"


def _picture(browser, until):
    """Down to the end of that element."""
    box = browser.execute_script("return document.querySelector(arguments[0]).getBoundingClientRect()", until)
    clip = {"x": 0, "y": 0, "width": browser.execute_script("return innerWidth"), "scale": 1}
    clip["height"] = browser.execute_script("return scrollY") + box["bottom"] + 14
    shot = browser.execute_cdp_cmd("Page.captureScreenshot", {"clip": clip, "captureBeyondViewport": True})
    return Image.open(io.BytesIO(base64.b64decode(shot["data"])))


def shoot(url, folder):
    with chromium() as browser:
        browser.get(f"{url}/surefoot/")
        WebDriverWait(browser, 30).until(lambda _: browser.find_element(By.ID, "saved").text)
        if not folder:
            browser.execute_script("document.getElementById('mode').append(' · made-up traffic')")
            with resized(browser, 1200):
                _picture(browser, "[aria-labelledby=trends-name]").quantize(128).save(PICTURE, optimize=True)
            return
        browser.find_element(By.ID, "sign").click()
        browser.find_element(By.ID, "key").send_keys(f"{ADMIN}\n")
        WebDriverWait(browser, 30).until(lambda _: browser.find_elements(By.CSS_SELECTOR, "#texts summary"))[0].click()
        for name, width in (("desktop", 1200), ("phone", 375)):
            with resized(browser, width):
                _picture(browser, "footer").save(Path(folder) / f"{name}.png")


async def main(folder=None):
    with tempfile.TemporaryDirectory() as scratch:
        fill(state := f"{scratch}/state.db", 120_000, days=8, models=MODELS[:1])
        async with (
            Fickle(models=MODELS[:1]) as upstream,
            served(upstream, state=state, audit=1 if folder else 0.05, admin_key=ADMIN, keep_text=7) as url,
            aiohttp.ClientSession(raise_for_status=True) as session,
        ):
            body = {"model": MODELS[0], "messages": [{"role": "user", "content": QUESTION}]}
            for _ in range(2):
                await (await session.post(f"{url}/v1/chat/completions", json=body)).read()
            await asyncio.to_thread(shoot, url, folder)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:2]))
