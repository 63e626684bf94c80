"""The status page in real Chromium. The stories share one browser, since it takes seconds to start."""

import asyncio
import re
from contextlib import asynccontextmanager

import pytest
import pytest_asyncio
from playwright.async_api import expect

from tests.fleet.site import Site
from tests.observe.browser import chromium
from tests.observe.traffic import CHAT, admin, chat, two_replicas
from tests.replicas.processes import Fleet
from tests.support.redis import RedisServer
from tests.support.rig import Rig

MARKUP = "<img src=x onerror=alert(1)>"
PATIENCE_MS = 20_000

pytestmark = pytest.mark.asyncio(loop_scope="module")
expect.set_options(timeout=PATIENCE_MS)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as browser:
        yield browser


@asynccontextmanager
async def status_page(browser, proxy, **options):
    """On the way out it checks that no script failed, no policy was broken, and nothing else was asked."""
    admin_url = getattr(proxy, "admin_url", None) or f"http://127.0.0.1:{proxy.app.admin_port}"
    page, errors, urls = await browser.new_page(**options), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: "Security Policy" in message.text and errors.append(message.text))
    page.on("request", lambda request: urls.append(request.url))
    try:
        await page.goto(admin_url)
        yield page
    finally:
        await page.close()
    assert errors == []
    paths = {url.removeprefix(admin_url).partition("?")[0] for url in urls}
    assert paths <= {"/", "/admin/state", "/admin/activity", "/admin/requests"}


async def test_it_follows_requests_and_endpoints_and_keeps_names_as_text(browser):
    async with (
        Rig(decodes=2, sim={"model": MARKUP}, disaggregate="always") as rig,
        status_page(browser, rig) as page,
    ):
        await expect(page.locator("#requests")).to_contain_text("No requests yet")
        await expect(page.locator("#headline")).to_have_text("Ready")
        for request_id in ("first", MARKUP):
            await rig.post(
                CHAT, chat(model=MARKUP), {"x-session-affinity": MARKUP, "x-request-id": request_id}
            )
        await rig.post(CHAT, chat(model=MARKUP, max_tokens=10**9))
        await rig.decodes[1].kill()

        rows = page.locator("#requests tbody tr")
        await expect(rows).to_contain_text(["400 engine refused", "Its session is there", "Least loaded"])
        await expect(rows.nth(1)).to_contain_text(MARKUP[:8])
        await expect(rows.nth(1)).to_contain_text(f"127.0.0.1:{rig.prefill.port}")
        await expect(page.locator(".pool .heading").first).to_contain_text(MARKUP)
        await expect(page.locator(".role").last).to_contain_text("1 of 2 up")
        await expect(page.locator(".role tr", has_text=str(rig.decodes[1].port))).to_contain_text("down")
        ratio = (await admin(rig, "/admin/activity"))["summary"]["hit_ratio"]
        await expect(page.locator(".tile", has_text="Cache hits")).to_contain_text(f"{ratio:.0%}")
        assert await page.locator("img").count() == 0

        await page.get_by_text("Errors and retries only").click()
        await expect(rows).to_contain_text(["400 engine refused"])
        await expect(rows).to_have_count(1)

        await page.route("**/admin/state", lambda route: route.abort())
        await expect(page.locator("#problems")).to_contain_text("pdproxy does not answer")
        await page.unroute("**/admin/state")
        await expect(page.locator("#problems")).not_to_contain_text("pdproxy does not answer")


async def test_with_an_admin_token_it_shows_nothing_until_it_is_given(browser):
    async with Rig(admin_token="open-sesame") as rig, status_page(browser, rig) as page:
        token = page.get_by_label("Admin token")
        await token.fill("wrong ✓")
        await token.press("Enter")
        await expect(page.locator("#problems")).to_contain_text("That token is wrong")
        assert str(rig.prefill.port) not in await page.content()
        await token.fill(" open-sesame ")
        await token.press("Enter")
        await expect(page.locator(".pool")).to_contain_text(str(rig.prefill.port))
        await expect(page.locator("#filter")).to_be_focused()
        await page.reload()
        await expect(page.locator(".pool")).to_contain_text(str(rig.prefill.port))
        assert "sesame" not in page.url


async def test_200_endpoints_fit_a_phone_in_the_dark_with_the_broken_one_on_top(browser):
    options = {"viewport": {"width": 390, "height": 800}, "color_scheme": "dark"}
    async with Rig(prefills=100, decodes=100, probe_interval_s=600, probe_timeout_s=60) as rig:
        broken = rig.decodes[57]
        await broken.kill()
        await asyncio.wait_for(rig.pool.is_dead(rig.pool.endpoints[broken.url]), 10)
        async with status_page(browser, rig, **options) as page:
            await expect(page.locator(".cell")).to_have_count(200)
            decodes = page.locator(".role").last
            rows = decodes.locator("tbody tr")
            await expect(rows).to_have_count(6)
            await expect(rows.first).to_contain_text(f"{broken.port}down")
            await expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 23)")
            assert await page.evaluate("document.documentElement.scrollWidth") <= 390
            await decodes.get_by_text("Show all 100").click()
            await expect(rows).to_have_count(100)
            await decodes.locator(".cell").nth(3).click()
            await expect(rows).to_have_count(1)
            await expect(rows).to_contain_text(str(rig.decodes[3].port))


async def test_by_keyboard_on_a_phone_it_explains_a_request_that_the_other_replica_served(browser):
    async def send(request_id, **headers):
        await second.call("POST", CHAT, chat(), {"x-request-id": request_id, **headers})

    async with Site() as site:
        redis = site.enter_context(RedisServer())
        first, second, _, decode = await two_replicas(site, redis_url=redis.url)
        await send("checkout-0001", session_id="cart")
        decode.inject("refuse", status=500, path=CHAT)
        await send("checkout-0002")
        finish = await second.held_stream(decode)
        async with status_page(browser, first, viewport={"width": 390, "height": 800}) as page:
            openers, requests = page.locator(".opener"), page.locator("#requests")
            await expect(openers).to_have_text(["checkout-0002", "checkout-0001"])
            await expect(page.locator("#badges")).to_contain_text("2 replicas")
            await expect(page.locator(".tile").first).to_contain_text("1 open")

            await page.get_by_text("Errors and retries only").focus()
            await page.keyboard.press("Tab")
            await page.keyboard.press("Enter")
            attempts = page.locator(".detail li")
            await expect(attempts).to_contain_text(
                [f"{decode.url} reported an error (HTTP 500)", "Succeeded"]
            )
            await finish()
            await expect(page.locator(".tile").first).to_contain_text("0 open")
            await expect(page.locator(":focus")).to_have_text("checkout-0002")
            overflows = (
                "[...document.querySelectorAll('html, .scroll')].some(e => e.scrollWidth > e.clientWidth)"
            )
            assert not await page.evaluate(overflows)
            await page.keyboard.press("Escape")
            await expect(openers).to_have_count(3)

            await page.keyboard.type("/cart")
            await expect(openers).to_have_text(["checkout-0001"])
            redis.kill()
            await expect(requests).to_contain_text(
                "1 found among 3 requests, with news from only this replica"
            )
            await expect(page.locator("#problems")).to_contain_text("shown for only this replica")


async def test_a_killed_replica_stays_on_the_page_with_its_requests(browser):
    async with Fleet() as fleet:
        await fleet.open(1, 1)
        redis = fleet.enter_context(RedisServer())
        steady, mortal = await asyncio.gather(fleet.replica(redis.url), fleet.replica(redis.url))
        async with fleet.http.post(mortal.url + CHAT, json=chat(), headers={"x-request-id": MARKUP}) as done:
            await done.read()
        fleet.hold_decodes()
        await fleet.http.post(mortal.url + CHAT, json=chat(), headers={"x-request-id": "cut-off"})
        async with status_page(browser, steady) as page:
            await expect(page.locator(".tile").first).to_contain_text("1 open")
            await page.get_by_text("Open now").click()
            await page.click(".opener")
            mortal.process.kill()
            await expect(page.locator("#requests tbody tr").first).to_contain_text("cut-offreplica silent")
            await page.get_by_text("Open now").click()
            await expect(page.locator("#headline .warn")).to_have_text("A replica is silent")
            await expect(page.locator("#problems")).to_contain_text(f":{mortal.url.rpartition(':')[2]} for")
            await expect(page.locator(".tile").first).to_contain_text("0 open")
            await expect(page.locator(".opener")).to_contain_text([MARKUP[:8]])
            assert await page.locator("img").count() == 0
            await page.get_by_text("Errors and retries only").click()
            await expect(page.locator("#requests tbody tr")).to_contain_text(["cut-offreplica silent"])


async def test_each_pool_is_held_to_its_own_target_and_a_paused_page_still_tells_the_truth(browser):
    async with Site() as site:
        engines = {name: await site.engine("whole", model=name) for name in ("strict", "loose")}
        targets = {"strict": 0.001, "loose": 100}
        pools = {
            name: {"unsplit": [each.url], "ttft_target": targets[name]} for name, each in engines.items()
        }
        replica = await site.replica(pools=pools, max_attempts=1)
        engines["strict"].inject("delay", seconds=0.01, path=CHAT)
        await replica.call("POST", CHAT, chat(model="strict", stream_options=None))
        async with status_page(browser, replica) as page:
            headline = page.locator("#headline .badge")
            await expect(page.locator(".tile", has_text="Time to first")).to_contain_text(
                "1 pool over target"
            )
            await expect(page.locator(".pool > .facts")).to_contain_text(
                ["(target 1 ms)", "\N{EN DASH} (target 2 min)"]
            )
            await expect(page.locator(".tile", has_text="Cache hits")).to_contain_text("\N{EN DASH}unknown")
            await page.get_by_text("Pause").click()
            engines["loose"].inject("refuse", status=500, path=CHAT)
            await replica.call("POST", CHAT, chat(model="loose"))
            await expect(headline).to_have_text("Requests are failing")
            await expect(headline).to_have_css("background-color", "rgb(194, 43, 43)")
            await expect(page.locator(".opener")).to_have_count(1)
            await replica.stop()
            await expect(headline).to_have_text("No contact")


async def test_an_overload_on_one_replica_turns_the_others_page_amber_and_says_since_when(browser):
    async with Site() as site:
        redis = site.enter_context(RedisServer())
        one, other, prefill, _ = await two_replicas(site, redis_url=redis.url, ttft_target=0.5)
        async with status_page(browser, one, viewport={"width": 1280, "height": 800}) as page:
            await expect(page.locator("#headline .good")).to_have_text("Ready")
            hold = prefill.inject("hold", times=None, path=CHAT)
            calls = asyncio.gather(*(other.call("POST", CHAT, chat(f"{n} " * 2000)) for n in range(38)))
            await expect(page.locator("#headline .warn")).to_have_text("Users wait too long")
            await expect(page.locator("#since")).to_have_text(re.compile(r"since \d\d:\d\d, for \d+ s"))
            await expect(page.locator("#problems")).to_contain_text(
                "over the target of 0.5 s: 38, the oldest"
            )
            hold.release.set()
            await calls
            await expect(page.locator("#problems")).to_contain_text("the first token has a p90 of")
            await expect(page.locator("#misses thead")).to_contain_text("new conversation")
            for heading in ("Prefill", "Decode"):
                await expect(page.locator("#requests th", has_text=heading)).to_be_visible()
            for width in (1280, 375):
                await page.set_viewport_size({"width": width, "height": 800})
                assert await page.evaluate(
                    "[document.body, ...document.querySelectorAll('.scroll')]"
                    ".every((each) => each.scrollWidth <= each.clientWidth)"
                )


async def test_alike_ids_are_told_apart_and_escape_leaves_no_hidden_filter(browser):
    async with Rig() as rig, status_page(browser, rig) as page:
        for middle in "ab":
            await rig.post(CHAT, chat(), {"x-request-id": f"trace-0000-0000-{middle}-0000-0000-0000"})
        await expect(page.locator(".opener")).to_have_count(2)
        assert len(set(await page.locator(".opener").all_text_contents())) == 2
        await page.fill("#filter", "中" * 1000)
        await expect(page.locator("#requests")).to_contain_text("No request matches")
        await expect(page.locator("#headline")).to_have_text("Ready")
        await page.fill("#filter", "0-a-0")
        await expect(page.locator(".opener")).to_have_count(1)
        await page.click(".opener")
        await page.press("#filter", "Escape")
        await expect(page.locator("#filter")).to_have_value("")
        await expect(page.locator(".opener")).to_have_count(2)
