import threading
from decimal import Decimal

import pytest

import reasonix
from reasonix import Price, Request, Usage
from reasonix.context import CallContext
from reasonix.ledger import Ledger
from reasonix.testing import ScriptedProvider, cut, hang

from .observe import Seen

DOLLAR_A_TOKEN = Price(1_000_000, 0)


def model(*replies):
    provider = ScriptedProvider(*replies)
    provider.price = DOLLAR_A_TOKEN
    return provider


def test_each_attempt_is_charged_once_however_it_ends():
    provider = model("whole", ["half", cut()], ["half", hang()])
    with reasonix.scope() as bill:
        provider.complete("hi")
        assert (bill.usage.cost, bill.usage.estimated) == (10, False)
        Seen(provider.stream("hi"))
        dropped = provider.stream("hi")
    next(dropped)
    dropped.close()
    assert bill.usage_by_model == {"scripted": Usage(20, 7)}
    assert (bill.usage.cost, bill.usage.estimated) == (20, True)


def test_requests_in_flight_count_against_the_cap():
    ledger, provider, request = Ledger(max_cost=9), model(), Request("hi")  # Five tokens.
    with ledger.admit(provider, request), ledger.admit(provider, request):
        refused = pytest.raises(reasonix.CostLimitError, match="in flight")
        with refused, ledger.admit(provider, request):
            pass
    with ledger.admit(provider, request):
        ledger.charge("m", Usage(cost=Decimal(9)))
    with pytest.raises(reasonix.CostLimitError, match=r"\$9 is spent\."):
        ledger.admit(provider, request).__enter__()


def test_a_parents_cap_holds_and_a_cost_that_is_unknown_does_not_lift_it():
    batch = Ledger(max_cost=1)
    row = Ledger(parent=batch)
    row.charge("tool", Usage(5))
    row.charge("m", Usage(5, cost=Decimal(1)))
    assert batch.usage == Usage(10) and batch.usage.cost is None
    with pytest.raises(reasonix.CostLimitError):
        row.admit(model(), Request("hi")).__enter__()
    with pytest.raises(reasonix.ConfigError, match="needs a price"):
        row.check_prices([model(), ScriptedProvider()], CallContext())


def test_a_cap_stops_after_a_cost_that_is_unknown():
    ledger = Ledger(max_cost=9)
    ledger.charge("m", Usage(5, partial_cost=Decimal(2)))
    with pytest.raises(reasonix.CostLimitError, match=r"call to m is unknown. \$2 is known"):
        ledger.admit(model(), Request("hi")).__enter__()


def test_a_cap_refuses_a_fee_that_any_member_cannot_price():
    priced = ScriptedProvider("ok")
    priced.price = Price(9_000_000, 0, search=10)
    assert reasonix.Agent(reasonix.Pool([priced]), search=True).run("hi", max_cost=1).text == "ok"
    agent = reasonix.Agent(reasonix.Wrapper(reasonix.Pool([priced, model()])), search=True)
    with pytest.raises(reasonix.ConfigError, match="asks for web searches"):
        agent.run("hi", max_cost=1)
    assert len(priced.requests) == 1


def test_no_charge_is_lost_between_threads():
    ledger = Ledger()

    def charge():
        for _ in range(500):
            ledger.charge("m", Usage(1, cost=Decimal("0.1")))

    threads = [threading.Thread(target=charge) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (ledger.usage.input_tokens, ledger.usage.cost) == (4000, 400)
