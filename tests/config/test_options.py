"""The options of connect(), and their places in the config file and the environment."""

from pathlib import Path

import attrs
import pytest

import reasonix
from reasonix import ConfigError, Price
from reasonix.config import file
from reasonix.config.connect import load_config
from reasonix.testing import ScriptedServer, refuse

from .test_connect import CHAT, request_of

VERSION_2 = (Path(__file__).parent.parent / "formats/config-2.toml").read_text()


def test_a_file_of_version_2_opens_whole(config, monkeypatch):
    path = config(VERSION_2)
    monkeypatch.setenv("WORK_TOKEN", "t")
    loaded = load_config()
    assert loaded.members("Any") == ["work/small", "eu/gemini-3.8-flash"]
    assert loaded.pool("quick").settings == {"balance": True, "cooldown": 5, "hedge": 1.5}
    assert loaded.endpoints["work"].defaults.trace == path.with_name("work.jsonl")
    assert loaded.endpoints["broker"].defaults.reconnect == 30
    assert (loaded.endpoints["bedrock"].vendor, loaded.broker_models) == ("bedrock", ("any",))
    servers = {
        "time": file.McpConfig(
            command=("mcp-server-time", "--local-timezone", "UTC"), env={"TZ": "UTC"}
        ),
        "docs": file.McpConfig(
            url="https://docs.test/mcp",
            headers={"X-Team": "search"},
            key_env="DOCS_TOKEN",
            timeout=10,
        ),
    }
    assert attrs.asdict(loaded)["mcp"] == {name: attrs.asdict(s) for name, s in servers.items()}
    small, large = reasonix.connect("fast"), reasonix.connect("work/large")
    assert (small.price, small.context_window) == (Price(1, 2.5), 32000)
    assert (large.price, large.context_window) == (
        Price(3, 15, cached=0.3, cache_write=3.75),
        32000,
    )
    given = reasonix.connect("work/large", price=Price(0, 0), context_window=9)
    assert (given.price, given.context_window) == (Price(0, 0), 9)


@pytest.mark.parametrize("name", ["bedrock", "vertex", "voyage"])
def test_an_endpoint_of_version_1_keeps_its_wire_though_a_preset_now_has_its_name(config, name):
    config(f"[endpoints.{name}]\nbase_url = 'gateway.test'")
    assert request_of(f"{name}/m").url == "https://gateway.test/v1" + CHAT


def test_the_catalog_speaks_only_for_the_vendors_own_service(config):
    config("endpoints.second.vendor = 'openai'")
    own = reasonix.connect("openai/gpt-6-luna", api_key="k")
    assert own.price and own.context_window
    assert reasonix.connect("second/gpt-6-luna", api_key="k").price == own.price
    assert reasonix.connect("azure/gpt-6-luna", api_key="k", base_url="a.openai.azure.com").price
    elsewhere = reasonix.connect("openai/gpt-6-luna", base_url="h.test")
    assert (elsewhere.price, elsewhere.context_window) == (None, None)


def test_a_trace_is_the_arguments_then_the_variables_then_the_files(
    server, config, tmp_path, monkeypatch
):
    def traced(**options):
        reasonix.connect("lab/m", **options).complete("hi")
        found = list(tmp_path.glob("*.trace"))
        for path in found:
            path.unlink()
        return [path.stem for path in found]

    server.play("hello")
    config(f"endpoints.lab = {{ base_url = '{server.url}', trace = 'file.trace' }}")
    assert traced() == ["file"]
    monkeypatch.setenv("REASONIX_TRACE", str(tmp_path / "variable.trace"))
    assert traced() == ["variable"]
    assert traced(trace=tmp_path / "argument.trace") == ["argument"]
    assert traced(trace=False) == []


def test_the_scripted_server_ignores_the_config_file_and_the_environment(
    server, config, tmp_path, monkeypatch
):
    config("not even TOML")
    monkeypatch.setenv("REASONIX_TRACE", str(tmp_path / "trace"))
    monkeypatch.setenv("OPENAI_ORG_ID", "org")
    server.play("hello")
    assert server.connect().complete("hi").text == "hello"
    assert "openai-organization" not in server.requests[0].headers
    assert not (tmp_path / "trace").exists()


def test_a_list_is_a_pool_in_which_each_member_keeps_its_key(server, config, monkeypatch):
    monkeypatch.setenv("A_KEY", "a-key")
    server.play(refuse(503))
    with ScriptedServer("hello") as second:
        config(
            "aliases = { both = ['a/m', 'other'], other = 'b/m', again = 'both' }\n"
            f"endpoints.a = {{ base_url = '{server.url}', key_env = 'A_KEY' }}\n"
            f"endpoints.b = {{ base_url = '{second.url}', vendor = 'bedrock' }}"
        )
        with reasonix.connect("again", region="eu-west-1") as pool:
            assert isinstance(pool, reasonix.Pool) and pool.complete("hi").provider == "b/m"
    assert server.requests[0].headers["authorization"] == "Bearer a-key"
    assert "authorization" not in second.requests[0].headers
    for secret in ({"api_key": "k"}, {"bearer": "k"}, {"headers": {"X-Key": "k"}}):
        with pytest.raises(ConfigError, match="would go to them all"):
            reasonix.connect("both", **secret)
    with pytest.raises(ConfigError, match="reconnect is for a broker"):
        reasonix.connect("both", reconnect=5)


def test_a_pool_at_one_host_shares_a_key(server, config):
    config(f"aliases.both = ['lab/a', 'lab/b']\nendpoints.lab.base_url = '{server.url}'")
    server.play(refuse(503), "hello")
    assert reasonix.connect("both", api_key="k").complete("hi").provider == "lab/b"
    assert [request.headers["authorization"] for request in server.requests] == ["Bearer k"] * 2


def test_openais_organization_and_project_go_where_its_key_may_go(config, monkeypatch):
    def sent(ref, **options):
        headers = request_of(ref, api_key="k", **options).headers
        return headers.get("OpenAI-Organization"), headers.get("OpenAI-Project")

    config("endpoints.lab.base_url = 'lab.test'")
    monkeypatch.setenv("OPENAI_ORG_ID", "org")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "proj")
    assert sent("openai/m") == sent("openai-responses/m") == ("org", "proj")
    assert sent("openai/m", headers={"openai-project": "mine"}) == ("org", "mine")
    assert sent("openai/m", base_url="h.test") == sent("lab/m") == sent("groq/m") == (None, None)
    monkeypatch.setenv("OPENAI_BASE_URL", "gateway.test")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "")
    assert sent("openai/m") == ("org", None)


@pytest.mark.parametrize(
    "host, url",
    [
        ("", "http://localhost:11434"),
        ("box.test", "http://box.test:11434"),
        ("box.test:99/", "http://box.test:99"),
        (":99", "http://127.0.0.1:99"),
        ("0.0.0.0", "http://127.0.0.1:11434"),
        ("::", "http://[::1]:11434"),
        ("[2001:db8::1]:99", "http://[2001:db8::1]:99"),
        ('"https://box.test"', "https://box.test"),
        ("box.test/llm", "http://box.test:11434/llm"),
        ("http://box.test:99/v1/", "http://box.test:99"),
    ],
)
def test_ollama_host(monkeypatch, host, url):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert request_of("ollama/m").url == f"{url}/v1{CHAT}"
    monkeypatch.setenv("OLLAMA_BASE_URL", "own.test")
    assert request_of("ollama/m").url == f"https://own.test/v1{CHAT}"


@pytest.mark.parametrize(
    "vendor, path, sent, warns",
    [
        ("openai", "/team/stream", "/team/stream" + CHAT, False),
        ("openai", "/embeddings", "/embeddings" + CHAT, False),
        ("anthropic", "/responses", "/responses/v1/messages", False),
        ("anthropic", "/gate/messages", "/gate/messages", False),
        ("openai", "/v1/embeddings", "/v1" + CHAT, False),
        ("openai", "/v1/messages", "/v1" + CHAT, True),
        ("anthropic", "/v1" + CHAT, "/v1/messages", True),
        ("gemini", "/v1/models/x:generateContent", "/v1/models/m:streamGenerateContent", True),
    ],
)
def test_a_base_urls_path_is_kept_or_else_a_warning_says_so(vendor, path, sent, warns, caplog):
    url = request_of(f"{vendor}/m", base_url=f"h.test{path}").url
    assert url.partition("?")[0] == f"https://h.test{sent}"
    assert ("but requests go to" in caplog.text) == warns


@pytest.mark.parametrize(
    "options, said",
    [
        ({"api_key": "a", "bearer": "b"}, "not both"),
        ({"bearer": 5}, "one line.*bearer"),
        ({"price": (1, 2)}, "reasonix.Price"),
        ({"context_window": 0}, "context_window"),
        ({"trace": True}, "trace must be a path"),
        ({"reconnect": -1}, "reconnect must be a number"),
        ({"reconnect": 30}, "reconnect is for a broker"),
    ],
)
def test_a_wrong_option_is_named(options, said):
    with pytest.raises(ConfigError, match=said):
        reasonix.connect("ollama/m", **options)


@pytest.mark.parametrize(
    "text, said",
    [
        ("aliases.a = []", "aliases.a needs at least one model"),
        ("aliases.a = ['x/y', 2]", "aliases.a.1 must be a string"),
        ("aliases.a = ['a']", "aliases.a: a is a pool too"),
        ("aliases.a = { models = ['x/y'], hedge = 'soon' }", "aliases.a.hedge must be a number"),
        ("aliases.a = { models = ['x/y'], cooldown = -1 }", "aliases.a: cooldown must be"),
        ("endpoints.groq.region = 'eu'", "endpoints.groq.region: the vendor groq has none"),
        ("endpoints.bedrock.region = 'a.b'", "endpoints.bedrock: a region is letters"),
        ("endpoints.groq.bearer = 'secret'", "Set bearer_env instead"),
        ("endpoints.groq.bearer_env = 'ey.secret'", "bearer_env must be the name"),
        ("endpoints.groq = { key_env = 'A', bearer_env = 'B' }", "not both"),
        ("endpoints.groq.price = { input = 1 }", "price needs input and output"),
        ("endpoints.groq.price = { input = 1, output = -1 }", "endpoints.groq: a price must"),
        ("endpoints.groq.context_window = true", "context_window must be a whole number"),
        ("models.gpt.context_window = 1", "must name a vendor and a model"),
        ("models.'groq/m' = 1", 'models."groq/m" must be a table'),
        ("mcp.a = {}", "mcp.a needs either a command or a url"),
        ("mcp.a.command = 'run it'", "mcp.a.command must be a list"),
        ("mcp.a = { command = ['x'], key_env = 'A' }", "key_env is for a server with a url"),
        ("mcp.a = { url = 'h.test', env = {} }", "env is for a server with a command"),
        ("mcp.a = { command = ['x'], env = { A = 1 } }", "mcp.a.env.A must be a string"),
        ("mcp.a = { command = ['x'], timeout = 0 }", "mcp.a: timeout must be a number above 0"),
    ],
)
def test_a_wrong_field_is_reported_with_the_file(config, text, said):
    path = config(text)
    with pytest.raises(ConfigError, match=said) as caught:
        reasonix.connect("ollama/m")
    assert str(path) in str(caught.value) and "secret" not in str(caught.value)


def test_a_brokers_price_and_window_may_be_given():
    options = {"price": Price(1, 2), "context_window": 9, "reconnect": 5}
    provider = reasonix.connect("broker/m", base_url="broker.test", **options)
    assert (provider.price, provider.context_window) == (Price(1, 2), 9)


def test_a_file_of_version_3_states_the_fee_for_searches(config):
    config((Path(__file__).parent.parent / "formats/config-3.toml").read_text())
    prices = [reasonix.connect(f"work/{name}", api_key="k").price for name in ("small", "large")]
    assert [float(price.search) for price in prices] == [10, 12.5]


def test_the_fields_of_a_login_in_version_3(config):
    config((Path(__file__).parent.parent / "formats/config-3-login.toml").read_text())
    entry = load_config().mcp["reports"]
    assert (entry.issuer, entry.client_id) == ("https://login.test", "nightly-report")
    assert (entry.client_secret_env, entry.scope) == (
        "REPORTS_SECRET",
        "reports:read reports:write",
    )
    assert entry.redirect_uri == "http://127.0.0.1:8765/callback"
