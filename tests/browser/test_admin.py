"""The operator's page, in Chromium."""

import contextlib
import sqlite3
import types

import pytest

import reasonix
from reasonix.broker import Broker
from reasonix.testing import ScriptedProvider, ScriptedServer, refuse

from ..broker.conftest import add_token

expect = pytest.importorskip("playwright.sync_api").expect

MODEL = "<img src=x onerror=alert(1)>"
USER = '"><script>alert(2)</script>' + "w" * 150


@pytest.fixture
def site(tmp_path):
    where = tmp_path / "broker.db"
    with ScriptedServer("hello") as server:
        price = reasonix.Price(1000, 1000)
        models = {
            MODEL: server.connect(price=price),
            "pool": reasonix.Pool([ScriptedProvider(refuse(503)), ScriptedProvider("well")]),
        }
        with Broker(models, store=where) as broker:

            def ask(token, model=MODEL):
                """Return the code of the error, if any."""
                options = {"api_key": token, "headers": {"Reasonix-User": USER}}
                try:
                    reasonix.connect(f"broker/{model}", base_url=broker.url, **options).complete(
                        "a"
                    )
                except reasonix.APIError as error:
                    return error.code

            app = add_token(where, "app", "--spend=0.06", "--user-spend=0.03", "--per=month")
            assert [ask(app) for _ in range(3)] == [None, None, "user_budget_spent"]
            assert ask(add_token(where, "plain"), "pool") is None
            admin = add_token(where, "boss", "--admin")
            yield types.SimpleNamespace(broker=broker, admin=admin, app=app, ask=ask, where=where)


def sign_in(page, token):
    page.get_by_label("Admin token").fill(token)
    page.keyboard.press("Enter")


@pytest.fixture
def opened(site, new_page):
    def opened(**options):
        page = new_page(site.broker.url, **options)
        page.goto("/admin")
        sign_in(page, site.admin)
        expect(page.locator("#tokens")).to_contain_text("app")
        return page

    return opened


@pytest.mark.parametrize("width", [1200, 340])
def test_it_shows_all_and_names_stay_text(site, opened, width):
    page, complaints = opened(width=width), []
    page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
    page.get_by_role("button", name="Refresh").click()
    for section, texts in {
        "#summary": ["$0.03", "1 unpriced request"],
        "#legend": [MODEL, "$0.03"],
        "#by-model": [MODEL, "unknown"],
        "#tokens": ["$0.03 of $0.06 this month"],
        "#users": [USER, "$0.03 of $0.03"],
        "#pools": ["at rest"],
        "#failures": [USER, MODEL, "user_budget_spent"],
    }.items():
        for text in texts:
            expect(page.locator(section)).to_contain_text(text)
    page.get_by_label("Split the chart").select_option("token")
    expect(page.locator("#legend")).to_contain_text("app")
    assert page.locator("main img, main script").count() == 0 and not complaints
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie") == "0"


def test_a_tokens_life_by_keyboard(site, opened):
    page = opened()
    keys, row = page.keyboard, page.locator("#tokens tr", has_text="newbie")

    def tab_to(target):
        for _ in range(60):
            if target.evaluate("node => node === document.activeElement"):
                return
            keys.press("Tab")
        raise AssertionError(f"Tab never reaches {target}")

    def press(name):
        tab_to(page.get_by_role("button", name=name, exact=True))
        keys.press("Enter")

    def secret():
        expect(page.locator("#issued")).to_be_visible()
        shown = page.locator("#secret").input_value()
        keys.press("Escape")
        expect(page.locator("#secret")).to_have_value("")
        expect(page.locator("#dashboard")).to_have_attribute("aria-busy", "false")
        return shown

    tab_to(page.locator("#bars"))
    keys.press("ArrowLeft")
    keys.press("ArrowLeft")
    expect(page.locator("#legend")).to_contain_text(": $0.00")
    press("Add a token")
    keys.type("newbie")
    tab_to(page.get_by_label("Budget in dollars"))
    keys.type("lots\n")
    expect(page.locator("#editor .alert")).to_contain_text("US dollars")
    keys.press("Control+a")
    keys.type("0.01\n")
    first = secret()
    assert [site.ask(first), site.ask(first)] == [None, "insufficient_quota"]
    press("Change newbie")
    tab_to(page.get_by_label("Budget in dollars"))
    keys.type("5\n")
    expect(row).to_contain_text("of $5.00")
    expect(page.get_by_label("Change newbie", exact=True).first).to_be_focused()
    press("Rotate newbie")
    press("Rotate")
    second = secret()
    assert [site.ask(first), site.ask(second)] == ["invalid_broker_token", None]
    press("Revoke newbie")
    press("Revoke")
    expect(row).to_contain_text("revoked")
    assert site.ask(second) == "invalid_broker_token"


def test_it_says_when_the_token_is_wrong_or_the_store_or_the_broker_is_down(site, opened):
    page = opened()
    problem = page.locator("#problem")
    page.get_by_role("button", name="Sign out").click()
    assert "app" not in page.locator("#tokens").text_content()
    for token, said in ("rx-mistyped", "does not know"), (site.app, "--admin"), ("é", "ASCII"):
        sign_in(page, token)
        expect(problem).to_contain_text(said)
        expect(problem).to_contain_text("Wrong token")
    sign_in(page, site.admin)
    expect(page.locator("#tokens")).to_contain_text("app")
    with contextlib.closing(sqlite3.connect(site.where)) as db:
        db.execute("DROP TABLE tokens")
    page.get_by_role("button", name="Refresh").click()
    expect(problem).to_contain_text("store is down. The figures are from")
    site.broker.close()
    page.get_by_role("button", name="Refresh").click()
    expect(problem).to_contain_text("does not answer")
