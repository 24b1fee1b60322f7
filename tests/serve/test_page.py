"""The proxy's page, in Chromium."""

import asyncio
import json
import re

import pytest
from browsers import resized
from fickle import ADMIN, CUT, WHOLE, Fickle, audited, bearer, order
from harness import serving
from parts import QUESTION, RECHECK, SOLUTION
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from upstream import script


class Page:
    """The proxy runs in this loop, so the browser is driven from a thread."""

    def __init__(self, browser, proxy):
        self._browser, self._url = browser, proxy.url

    async def open(self):
        self._browser.get_log("browser")
        await asyncio.to_thread(self._browser.get, f"{self._url}/surefoot")
        return self

    async def run(self, script, *arguments):
        return await asyncio.to_thread(self._browser.execute_script, script, *arguments)

    async def each(self, selector, what="textContent"):
        return await self.run(f"return [...document.querySelectorAll(arguments[0])].map(each => each.{what})", selector)

    async def says(self, selector, words):
        for _ in range(400):
            if words in (text := " ".join(await self.each(selector, "checkVisibility() ? each.innerText : ''"))):
                return text
            await asyncio.sleep(0.025)
        pytest.fail(f"{selector} says {text!r}, and not {words!r}")

    async def press(self, *keys):
        await asyncio.to_thread(ActionChains(self._browser, duration=0).send_keys(*keys).perform)

    async def tab_to(self, selector):
        for _ in range(30):
            if await self.run("return document.activeElement.matches(arguments[0])", selector):
                return
            await self.press(Keys.TAB)
        pytest.fail(f"The keyboard does not reach {selector}")

    async def sign_in(self, key):
        await asyncio.to_thread(self._browser.find_element(By.ID, "sign").click)
        await self.press(key, Keys.ENTER)

    def complaints(self):
        return [each["message"] for each in self._browser.get_log("browser") if each["level"] != "DEBUG"]


async def test_each_empty_section_says_what_to_do_next(browser):
    async with serving(upstream := Fickle()) as proxy:
        page = await Page(browser, proxy).open()
        assert f"{proxy.url}/v1" in await page.says("#saved", "No traffic yet")
        assert (await page.each("h2"))[:2] == ["Tokens saved", "Answers changed"]
        for section, words in {"changed": "--audit 0.05", "texts": "--keep-text", "replicas": upstream.url}.items():
            await page.says(f"#{section}", words)
        await proxy.ask()
        await proxy.ask(logprobs=True)
        await proxy.logged(count=2)
        await page.open()
        await page.says("#saved", "2 replies took")
        await page.says("#changed", "Not measured yet")
        await page.says("#reasons", "leave out logprobs")
        assert not re.search("NaN|undefined|null", await page.says("main", "Trends"))
        assert page.complaints() == []
    await page.run("document.querySelector('[value=day]').click()")
    await page.says("#lost", "does not answer. The figures below are from before.")


async def test_an_operator_with_only_a_keyboard_sees_a_guards_step_and_undoes_it(browser):
    settings = {"own_key": "sk-ann", "admin_key": ADMIN, "keep_text": 1, "steering": {"max_loss": 0.08}}
    async with serving(Fickle(), audit=1, **settings) as proxy:
        for number in range(12):
            await audited(proxy, QUESTION + " " * number, headers=bearer("sk-ann"))
        page = await Page(browser, proxy).open()
        await page.says("#key-why", "Give the proxy’s key")
        await page.press("sk-eve", Keys.ENTER)
        await page.says("#key-why", "not this proxy’s")
        await page.press("sk-ann", Keys.ENTER)
        await page.says("#changed", "100.0%")
        saving = (await proxy.shown(headers=bearer(ADMIN)))["saving"]["value"]
        await page.says("#saved", f"{saving:.1%}".replace("-", "−"))
        await page.says("#notices", "tightened the steering for toy, short answer")
        await page.says("#tasks", "Tightened to 4.0%")
        await page.says("#texts", "only to the operator")
        assert len(await page.each("#trends svg")) == 3 and await page.each("#history button") == []

        await page.tab_to("#sign")
        await page.press(Keys.ENTER, ADMIN, Keys.ENTER)
        await page.says("#texts", QUESTION)
        await page.tab_to("#history button")
        await page.press(Keys.ENTER)
        await page.says("#outcome", "is now as set")
        await page.says("#tasks", "Limit 8.0%")
        await page.tab_to("#texts summary")
        await page.press(Keys.ENTER)
        await page.says("#texts details[open] mark", RECHECK)
        boxes = "#texts details[open] .pair:nth-of-type(2) .text"
        assert await page.each(boxes) == [CUT, WHOLE]
        assert len(set(await page.each(boxes, "getBoundingClientRect().top"))) == 1

        await page.run("document.getElementById('subject').focus()")
        await page.press(Keys.DOWN, Keys.TAB, Keys.TAB, "A complaint", Keys.ENTER)
        await page.says("#history", "A complaint")
        assert (await proxy.ask(headers=bearer("sk-ann"))).said == ("forwarded", "off")
        await page.says("#controls", "toy off")
        assert await page.run("return localStorage.length + sessionStorage.length + document.cookie") == "0"


async def test_hostile_text_stays_text_and_fits_a_phone(browser):
    async with Fickle() as other:
        evil = f"</script><img src={other.url}/leak onerror=document.title=1><b>`x`</b>"
        wide = evil + "W" * 150
        upstream = Fickle(models=[wide])
        upstream.texts = script(f"{wide} {CUT}", thought=f"{wide}\n\n{SOLUTION}{RECHECK}")
        upstream.texts[""] = upstream.texts[""].replace(CUT, WHOLE)
        settings = {"admin_key": ADMIN, "keep_text": 1, "steering": {"preset": "paper"}}
        async with serving(upstream, model=wide, audit=1, **settings) as proxy:
            await audited(proxy, f"{evil} {QUESTION}")
            await order(proxy, preset="off", model=wide, note=evil)
            page = Page(browser, proxy)
            with resized(browser, 320):
                await (await page.open()).says("#tasks", evil)
                await page.sign_in(ADMIN)
                for section in ("texts", "history", "controls", "replicas"):
                    await page.says(f"#{section}", evil)
                await page.each("details", "open = true")
                assert sum(evil in text for text in await page.each(".text")) >= 3
                assert await page.run("return [innerWidth, document.documentElement.scrollWidth]") == [320, 320]
                assert max(await page.each("#tasks td", "getBoundingClientRect().right")) < 320
            assert await page.each("img, b") == []
            assert await page.run("return document.title") == "surefoot" and page.complaints() == []
            fetched = await page.run("return JSON.stringify(performance.getEntriesByType('resource'))")
            assert {each["name"].split("/surefoot/")[0] for each in json.loads(fetched)} == {proxy.url}
            refused = f"return fetch('{other.url}/leak', {{mode: 'no-cors'}}).then(() => false, () => true)"
            assert await page.run(refused) and other.requests == []
