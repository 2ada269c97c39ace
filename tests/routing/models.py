"""Providers for the tests of routing."""

from reasonix import Price
from reasonix.testing import ScriptedProvider

#: A token costs a dollar.
DOLLAR = Price(10**6, 10**6)


def model(name, *replies, price=None):
    provider = ScriptedProvider(*replies)
    provider.name, provider.price = name, price
    return provider


def asked(*scripts):
    return [len(script.requests) for script in scripts]
