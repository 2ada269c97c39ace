import json
import re

import pytest
import responses

import reasonix


@pytest.fixture
def posted():
    """Returns the request that a vendor's own URL receives."""

    def post(ref, request="hi", *, options=None, **settings):
        with responses.RequestsMock(assert_all_requests_are_fired=False) as mock:
            mock.post(re.compile(".*"))
            ref = ref if "/" in ref else f"{ref}/m"
            provider = reasonix.connect(ref, api_key="key", **options or {})
            provider.stream(request, **settings).close()
            return mock.calls[0].request

    return post


@pytest.fixture
def sent(posted):
    """Returns the body of that request."""
    return lambda *args, **settings: json.loads(posted(*args, **settings).body)
