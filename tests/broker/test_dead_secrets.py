"""Requests with a secret that no longer works, among a name's recent failures."""

import pytest

from reasonix.broker.limits import Limits
from reasonix.broker.records import PendingFailures
from reasonix.broker.stores import FailedRequest


@pytest.mark.parametrize("flushes", [True, False], ids=["one by one", "in a burst"])
def test_they_push_out_only_their_own_kind(store, flushes):
    most = Limits().failures
    pending = PendingFailures(store, Limits())
    pending.add(FailedRequest(0, "real", "team", "m", 502, "upstream_error"))
    for number in range(most + 2):
        pending.add(FailedRequest(1, str(number), "team", None, 401, "token_revoked"))
        if flushes:
            pending.flush()
    pending.flush()
    kept = {failure.request_id for failure in store.failures()}
    assert kept == {"real", *map(str, range(2, most + 2))}
