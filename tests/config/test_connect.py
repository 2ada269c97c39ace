import re

import pytest
import responses

import reasonix
from reasonix import ConfigError, UnknownModelError
from reasonix.cli import main
from reasonix.testing import refuse

CHAT = "/chat/completions"
GEMINI = "/models/m:streamGenerateContent?alt=sse"


def request_of(ref, **options):
    with responses.RequestsMock() as mock:
        mock.post(re.compile(".*"))
        reasonix.connect(ref, **options).stream("hi").close()
        return mock.calls[0].request


VENDORS = {
    "openai": ("OPENAI_API_KEY", "https://api.openai.com/v1" + CHAT),
    "openai-responses": ("OPENAI_API_KEY", "https://api.openai.com/v1/responses"),
    "anthropic": ("ANTHROPIC_API_KEY", "https://api.anthropic.com/v1/messages"),
    "gemini": ("GOOGLE_API_KEY", "https://generativelanguage.googleapis.com/v1beta" + GEMINI),
    "deepseek": ("DEEPSEEK_API_KEY", "https://api.deepseek.com" + CHAT),
    "azure": ("AZURE_OPENAI_API_KEY", "https://mine.test/openai/v1" + CHAT),
    "openrouter": ("OPENROUTER_API_KEY", "https://openrouter.ai/api/v1" + CHAT),
    "groq": ("GROQ_API_KEY", "https://api.groq.com/openai/v1" + CHAT),
    "mistral": ("MISTRAL_API_KEY", "https://api.mistral.ai/v1" + CHAT),
    "xai": ("XAI_API_KEY", "https://api.x.ai/v1" + CHAT),
    "together": ("TOGETHER_API_KEY", "https://api.together.ai/v1" + CHAT),
    "fireworks": ("FIREWORKS_API_KEY", "https://api.fireworks.ai/inference/v1" + CHAT),
    "cerebras": ("CEREBRAS_API_KEY", "https://api.cerebras.ai/v1" + CHAT),
    "moonshot": ("MOONSHOT_API_KEY", "https://api.moonshot.ai/v1" + CHAT),
    "zai": ("ZAI_API_KEY", "https://api.z.ai/api/paas/v4" + CHAT),
    "alibaba": (
        "DASHSCOPE_API_KEY",
        "https://dashscope-intl.aliyuncs.com/compatible-mode/v1" + CHAT,
    ),
    "ollama": ("OLLAMA_API_KEY", "http://localhost:11434/v1" + CHAT),
    "llamacpp": ("LLAMACPP_API_KEY", "http://127.0.0.1:8080/v1" + CHAT),
    "vllm": ("VLLM_API_KEY", "http://localhost:8000/v1" + CHAT),
    "lmstudio": ("LMSTUDIO_API_KEY", "http://localhost:1234/v1" + CHAT),
}
KEY_HEADERS = {"anthropic": "x-api-key", "gemini": "x-goog-api-key", "azure": "api-key"}
TESTED_APART = {"bedrock", "vertex", "voyage", "broker"}


def test_every_vendor_that_the_command_lists_is_tested(capsys):
    assert main(["models"]) == 0
    _, *listed = (line.split()[0] for line in capsys.readouterr().out.splitlines())
    assert set(listed) == VENDORS.keys() | TESTED_APART


@pytest.mark.parametrize("vendor", sorted(VENDORS))
def test_a_preset_has_its_url_variable_and_header(vendor, monkeypatch):
    variable, url = VENDORS[vendor]
    monkeypatch.setenv(variable, " pasted-key\r\n")
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "https://mine.test/")
    request = request_of(f"{vendor.upper()}/m")
    carriers = {name: value for name, value in request.headers.items() if "pasted" in value}
    header = KEY_HEADERS.get(vendor)
    assert carriers == (
        {header: "pasted-key"} if header else {"Authorization": "Bearer pasted-key"}
    )
    assert (request.url, request.headers["Accept-Encoding"]) == (url, "identity")


@pytest.mark.parametrize(
    "vendor, typed, url",
    [
        ("openai", "https://h.test", "https://h.test/v1" + CHAT),
        ("openai", " HTTPS://h.test/v1/ ", "https://h.test/v1" + CHAT),
        ("openai", "https://h.test/v1/chat/completions/", "https://h.test/v1" + CHAT),
        ("openai", "https://h.test/chat/completions", "https://h.test" + CHAT),
        ("openai", "https://h.test/v1beta/openai/", "https://h.test/v1beta/openai" + CHAT),
        ("openai", "localhost:8080", "http://localhost:8080/v1" + CHAT),
        ("openai", "[::1]:8080/v1", "http://[::1]:8080/v1" + CHAT),
        ("openai", "h.test:8080", "https://h.test:8080/v1" + CHAT),
        ("anthropic", "https://h.test/v1/gate", "https://h.test/v1/gate/v1/messages"),
        ("groq", "https://h.test/openai", "https://h.test/openai/v1" + CHAT),
        (
            "azure",
            "h.test/openai/deployments/d?v=1",
            f"https://h.test/openai/deployments/d{CHAT}?v=1",
        ),
        ("anthropic", "https://h.test/anthropic", "https://h.test/anthropic/v1/messages"),
        ("openai-responses", "https://h.test/v1" + CHAT, "https://h.test/v1/responses"),
        ("gemini", "https://h.test?a=1", f"https://h.test/v1beta{GEMINI}&a=1"),
        (
            "gemini",
            "https://h.test/v1/models/x:streamGenerateContent?alt=sse",
            "https://h.test/v1" + GEMINI,
        ),
    ],
)
def test_base_urls_work_as_people_type_them(vendor, typed, url):
    assert request_of(f"{vendor}/m", base_url=typed).url == url


def test_a_models_name_stays_inside_its_place_in_the_url():
    url = request_of("gemini/models/../x?y#z", api_key="key").url
    assert url.endswith("/v1beta/models/..%2Fx%3Fy%23z:streamGenerateContent?alt=sse")


def test_a_key_from_the_environment_never_goes_to_a_base_url_argument(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "my-own-key")
    server.play(refuse(401))
    with pytest.raises(reasonix.AuthError, match="None was sent: pass api_key"):
        reasonix.connect("openai/m", base_url=server.url).stream("hi")
    assert "authorization" not in server.requests[0].headers
    monkeypatch.setenv("OPENAI_BASE_URL", "https://h.test")
    request = request_of("openai-responses/m")
    assert (request.url, request.headers["Authorization"]) == (
        "https://h.test/v1/responses",
        "Bearer my-own-key",
    )


def test_a_local_server_needs_no_key():
    assert "Authorization" not in request_of("ollama/m").headers


def test_a_callable_key_is_asked_before_each_request(server):
    keys = iter(["one", "two"])
    server.play(refuse(503), "hello")
    server.connect(api_key=lambda: next(keys), headers={"user-agent": "mine"}).complete("hi")
    assert [r.headers["authorization"] for r in server.requests] == ["Bearer one", "Bearer two"]
    assert server.requests[0].headers["user-agent"] == "mine"


@pytest.mark.parametrize(
    "ref, options, kind, said",
    [
        ("anthropic/m", {}, ConfigError, "set ANTHROPIC_API_KEY"),
        ("antropic/m", {}, UnknownModelError, "Did you mean 'anthropic'"),
        ("zzz/m", {}, UnknownModelError, "Choose from: openai,"),
        ("gpt-6-luna", {}, UnknownModelError, "vendor/model"),
        ("openai/", {}, UnknownModelError, "name a model"),
        (None, {}, ConfigError, "string"),
        ("ollama/caf\udce9", {}, UnknownModelError, "cannot be printed"),
        ("ollama/pasted\u200b", {}, UnknownModelError, r"pasted\\u200b"),
        ("ollama/m", {"headers": [("X-Key", "secret")]}, ConfigError, "must be a dict"),
        ("azure/m", {"api_key": "k"}, ConfigError, "AZURE_BASE_URL"),
        ("openai/m", {"base_url": "ftp://h.test?key=secret"}, ConfigError, "not an http"),
        ("openai/m", {"base_url": "http://h.test:port"}, ConfigError, "not an http"),
        ("openai/m", {"base_url": "http://[::1]x:1"}, ConfigError, "not an http"),
        ("openai/m", {"base_url": ""}, ConfigError, "not an http"),
        ("openai/m", {"base_url": 80}, ConfigError, "string"),
        ("openai/m", {"base_url": "http://me:secret@h.test"}, ConfigError, "password"),
        ("openai/m", {"api_key": "secret\r\nX-Evil: 1"}, ConfigError, "one line"),
        ("openai/m", {"api_key": "k", "headers": {"X": "secret\nb"}}, ConfigError, "one line"),
        ("openai/m", {"api_key": "k", "headers": {"X: 1\nY": "a"}}, ConfigError, "one word"),
    ],
)
def test_a_mistake_is_named_before_any_request(ref, options, kind, said):
    with pytest.raises(kind, match=said) as caught:
        reasonix.connect(ref, **options)
    assert "secret" not in str(caught.value)


WORK = """
[aliases]
Fast = "work/m"  # café
[endpoints.work]
base_url = "https://work.test"
key_env = "WORK_KEY"
headers = { X-Team = "blue" }
"""


@pytest.mark.parametrize(
    "saved",
    [
        WORK,
        WORK.replace("\n", "\r\n").encode("utf-8-sig"),
        WORK.encode("utf-16"),
        WORK.replace("base_url", "Base-URL").replace("[endpoints", "[Endpoints"),
        f'```toml\nversion\xa0= "1"{WORK}```',
    ],
    ids=["clean", "bom and crlf", "utf-16", "letter case", "pasted"],
)
def test_the_config_file_adds_endpoints_and_aliases(config, monkeypatch, saved):
    config(saved)
    monkeypatch.setenv("WORK_KEY", "work-key")
    request = request_of("fast")
    assert request.url == "https://work.test/v1" + CHAT
    assert (request.headers["Authorization"], request.headers["X-Team"]) == (
        "Bearer work-key",
        "blue",
    )
    assert "X-Team" not in request_of("fast", base_url="other.test").headers
    with pytest.raises(UnknownModelError, match="'fast'"):
        reasonix.connect("fsat")


def test_a_config_file_in_a_code_page_is_refused_with_its_line(config):
    config(WORK.encode("cp1252"))
    with pytest.raises(ConfigError, match=r"line 3.*Save it as UTF-8"):
        reasonix.connect("fast")


def test_an_own_endpoint_does_not_inherit_the_vendors_key(config, monkeypatch):
    config(
        "[endpoints.lab]\nvendor = 'groq'\nbase_url = 'lab.test'\n"
        "[endpoints.groq]\nbase_url = 'gateway.test'"
    )
    monkeypatch.setenv("GROQ_API_KEY", "groq-key")
    assert "Authorization" not in request_of("lab/m").headers
    assert request_of("groq/m").headers["Authorization"] == "Bearer groq-key"


def test_the_file_is_found_in_the_users_folder_and_never_in_the_working_one(tmp_path, monkeypatch):
    (tmp_path / "config/reasonix").mkdir(parents=True)
    (tmp_path / "config/reasonix/config.toml").write_text("aliases.local = 'ollama/m'")
    assert reasonix.connect("local").name == "ollama/m"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", "config")
    for name in "HOME", "APPDATA":
        monkeypatch.setenv(name, str(tmp_path / "home"))
    with pytest.raises(UnknownModelError):
        reasonix.connect("local")


@pytest.mark.parametrize(
    "text, said",
    [
        ("default = ", "Invalid value"),
        ("version = 4", "version is 4"),
        ("defualt = 'a'", "defualt is not a field. Did you mean 'default'"),
        ("default = 'a'\nDefault = 'b'", "default is given twice"),
        ("aliases = {a = 'x/1', A = 'x/2'}", "aliases.a is given twice"),
        ("default = 1", "default must be a string"),
        ("aliases.a = 1", "aliases.a must be a string"),
        ("broker.models = [1]", "broker.models.0 must be a string"),
        ("endpoints.a = 1", "endpoints.a must be a table"),
        ("[endpoints.a]", "needs a base_url"),
        ("endpoints.a.vendor = 'grok'", "endpoints.a.vendor.*'groq'"),
        ("endpoints.a.base_url = 'ftp://h.test'", "endpoints.a.base_url"),
        ("endpoints.groq.api_key = 'secret'", "endpoints.groq.api_key: keys stay out"),
        ("endpoints.groq.key_env = 'sk-secret'", "key_env must be the name"),
        (f"endpoints.groq.key_env = 'gsk_secret{'a1' * 20}'", "key_env must be the name"),
    ],
)
def test_a_wrong_field_is_reported_with_the_file(config, text, said):
    path = config(text)
    with pytest.raises(ConfigError, match=said) as caught:
        reasonix.connect("ollama/m")
    assert str(path) in str(caught.value) and "secret" not in str(caught.value)


def test_an_alias_for_an_alias_is_told_what_to_write(config):
    config("aliases = { local = ' ollama/m ', cheap = 'Local' }")
    assert reasonix.connect("local").name == "ollama/m"
    with pytest.raises(UnknownModelError, match="write vendor/model in place of 'Local'"):
        reasonix.connect("cheap")


def test_a_named_file_must_exist(config):
    config("").unlink()
    with pytest.raises(ConfigError, match="cannot read"):
        reasonix.connect("ollama/m")
