"""ask, chat, models and demo."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest

import reasonix
from reasonix.cli import main
from reasonix.testing import cut, finish, hang, raw, refuse, think

from ..observe import PATIENCE, PNG
from ..sockets import delta
from .conftest import Stream

COMMAND = [sys.executable, "-m", "reasonix"]
PIPES = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals")


def test_ask_sends_the_prompt_piped_text_and_flags(cli, server, model, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", "my-key")
    (tmp_path / "a.png").write_bytes(PNG)
    server.play("Fine.")
    flags = ["--key-env", "MY_KEY", "--system", "Brief.", "--attach", tmp_path / "a.png", "--usage"]
    ran = cli("ask", *model, *flags, "Review", "this", stdin="café".encode("utf-16"))
    assert ran == (
        0,
        "Fine.\n",
        "reasonix: 10 input tokens (0 cached), 5 output tokens (0 reasoning)\n",
    )
    system, user = server.requests[0].json["messages"]
    assert system["content"] == "Brief." and user["content"][0]["type"] == "image_url"
    assert user["content"][1]["text"] == "Review this\n\ncafé"
    assert server.requests[0].headers["authorization"] == "Bearer my-key"


def test_a_pipe_gets_finished_turns_alone_and_a_terminal_a_marked_restart(
    cli, server, model, monkeypatch
):
    monkeypatch.setattr("random.uniform", lambda low, high: 0)  # No wait before a retry.
    replies = [["hal", cut()], refuse(503, headers={"Retry-After": "0"}), [think("hm"), "whole"]]
    server.play(*replies)
    assert cli("ask", *model, "hi") == (0, "whole\n", "")
    server.play(*replies)
    ran = cli("ask", *model, "hi", terminal=True)
    assert ran.out.splitlines() == [
        "hal",
        "--- cut off; disregard the above, starting again (try 2) ---",
        "\x1b[2mhm\x1b[0m",
        "whole",
    ]
    assert "Trying again" in ran.err


@pytest.mark.parametrize("terminal", [False, True])
def test_control_sequences_do_not_reach_the_terminal(cli, server, model, terminal):
    server.play(["a\x1b", "]52;c;x\x07\x9b\r\n\tb"], refuse(400, "\x1b[2J\nno"))
    assert cli("ask", *model, "hi", terminal=terminal).out == "a\\x1b]52;c;x\\x07\\x9b\n\tb\n"
    assert "\x1b" not in cli("ask", *model, "hi", terminal=terminal).err


def test_an_answer_that_ended_on_length_says_so(cli, server, model):
    server.play(["half", finish("length")])
    ran = cli("ask", *model, "--json", "hi")
    assert json.loads(ran.out)["finish_reason"] == "length" and "length limit" in ran.err
    assert "length limit" in cli("ask", *model, "hi").err


def test_a_schema_prints_the_valid_answer_alone(cli, server, model, tmp_path):
    (tmp_path / "s.json").write_bytes(b'\xef\xbb\xbf{"type": "object", "required": ["n"]}\r\n')
    server.play("{}", '```json\n{"n": 1}\n```')
    assert cli("ask", *model, "--schema", tmp_path / "s.json", "hi") == (0, '{"n": 1}\n', "")


@pytest.mark.parametrize(
    "args, status, said",
    [
        (["hi"], 1, "HTTP 400: two lines"),
        ([], 2, "nothing to ask"),
        (["--key-env", "UNSET", "hi"], 2, "set UNSET"),
        (["--key-env", "sk-secret", "hi"], 2, "not the key itself"),
        (["--attach", "missing.pdf", "hi"], 2, "missing.pdf"),
        (["--schema", "{oops", "hi"], 2, "not valid JSON"),
        (["--schema", '{"properties": 1}', "hi"], 2, "JSON Schema"),
        (["--sys", "x"], 2, "--help"),
        (["--api-key=sk-secret", "hi"], 2, "--api-key"),
    ],
)
def test_an_error_is_one_line(cli, server, model, args, status, said):
    server.play(refuse(400, "two\nlines"))
    ran = cli("ask", *model, *args)
    assert (ran.status, ran.out, ran.err.count("\n")) == (status, "", 1)
    assert said in ran.err and "secret" not in ran.err


def test_without_a_model_it_says_which_keys_it_found(cli, server, config, monkeypatch):
    assert "Found no key" in cli("ask", "hi").err
    for name in ("GROQ_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.setenv(name, "secret")
    assert "Found OPENAI_API_KEY, GROQ_API_KEY: try -m openai/MODEL" in cli("ask", "hi").err
    config(f"default = 'lab/m'\nendpoints.lab.base_url = '{server.url}'")
    server.play("hello")
    assert cli("ask", "hi").out == "hello\n" and cli("models").out == "lab/scripted\n"


@posix
def test_ctrl_c_cancels_and_exits_130(server, model):
    server.play(["cut text", hang()])
    restore = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen([*COMMAND, "ask", *model, "hi"], **PIPES, **restore) as process:
        assert server.asked.wait(PATIENCE)
        process.send_signal(signal.SIGINT)
        assert (*process.communicate(timeout=PATIENCE), process.returncode) == (b"", b"", 130)
    assert server.disconnected.wait(PATIENCE)


def test_a_closed_pipe_is_quiet(server, model):
    server.play(raw(delta("stop", content="x" * 200_000)))
    with subprocess.Popen([*COMMAND, "ask", *model, "hi"], **PIPES) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait(PATIENCE)) == (b"", 141)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_output_that_cannot_be_written_is_one_error_and_none_at_exit(server, capsys):
    with open("/dev/full", "w") as full, contextlib.redirect_stdout(full):  # Its close flushes.
        assert main(["models", "openai", "--base-url", server.url]) == 1
    assert capsys.readouterr().err == "reasonix: [Errno 28] No space left on device\n"


@posix
def test_a_reader_that_has_left_leaves_nothing_to_flush(server, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, contextlib.redirect_stdout(pipe):
        assert main(["models", "openai", "--base-url", server.url]) == 141
    assert capsys.readouterr().err == ""


def test_chat_saves_and_resumes(cli, server, model, tmp_path):
    history = tmp_path / "chat.json"
    server.play("one", "two", refuse(400), "three")
    assert cli("chat", *model, "--history", history, stdin=b"a\n\nb\n") == (0, "one\ntwo\n", "")
    ran = cli("chat", *model, "--history", history, stdin=b"refused\nc\n", terminal=True)
    assert "Resuming after 4" in ran.err and "HTTP 400" in ran.err
    assert [m.text for m in reasonix.loads(history.read_text())] == [
        "a",
        "one",
        "b",
        "two",
        "c",
        "three",
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["chat.json"]


def test_ctrl_c_in_a_chat_stops_the_answer_and_keeps_the_conversation(
    cli, server, model, monkeypatch
):
    def write(stream, text, write=Stream.write):
        written = write(stream, text)
        if text == "long":
            raise KeyboardInterrupt
        return written

    monkeypatch.setattr(Stream, "write", write)
    server.play("one", ["long", hang()], "three")
    assert cli("chat", *model, stdin=b"a\nb\nc\n", terminal=True).status == 0
    sent = [message["content"] for message in server.requests[2].json["messages"]]
    assert sent == ["a", "one", "b", "long [stopped by the user]", "c"]
    assert server.disconnected.wait(PATIENCE)


@pytest.mark.parametrize("text", ["my notes", reasonix.dumps([1])])
def test_chat_leaves_another_file_alone(cli, model, tmp_path, text):
    (tmp_path / "notes").write_text(text)
    assert "not a saved conversation" in cli("chat", *model, "--history", tmp_path / "notes").err
    assert (tmp_path / "notes").read_text() == text
    assert "cannot save" in cli("chat", *model, "--history", tmp_path / "no/folder").err


def test_a_piped_chat_stops_at_an_error(cli, server, model):
    server.play(refuse(400))
    assert cli("chat", *model, stdin=b"a\nb\n").status == 1 and len(server.requests) == 1


def test_models(cli, server):
    assert cli("models", "gemini", "--base-url", server.url) == (0, "gemini/scripted\n", "")


def test_the_demo_shows_each_promise(cli):
    ran = cli("demo")
    for words in (
        "scripted",
        "-> Done",
        "StreamInterruptedError",
        "CancelledError",
        "1 time, with 1500",
        "with 1 request to the vendor",
        "...   <- process",
        "pay ran 1 time, and the run went on from its journal",
    ):
        assert words in ran.out


def test_flags_may_stand_between_words(cli, server, model, tmp_path):
    server.play("hello")
    (tmp_path / "p").write_bytes(b"\xef\xbb\xbf```py\r\npass\r\n```")
    flags = ["--prompt-file", tmp_path / "p"]
    assert cli("ask", "is", *model, "-5", "cold", *flags, "--", "--really").status == 0
    sent = server.requests[0].json["messages"][0]["content"]
    assert sent == "is -5 cold --really\n\n```py\npass\n```"


@pytest.mark.parametrize("text, encoding", [("Отличный товар", "cp1251"), ("café", "cp1252")])
def test_piped_or_attached_text_in_a_code_page_needs_its_name(
    cli, server, model, tmp_path, text, encoding
):
    data, path = f"Notes\n{text}".encode(encoding), tmp_path / "notes.txt"
    path.write_bytes(data)
    for flags, stdin in ((), data), (("--attach", path), b""):
        server.play("hello")
        ran = cli("ask", *model, *flags, stdin=stdin)
        assert (ran.status, server.requests) == (2, [])
        assert "line 2: this is not UTF-8" in ran.err and "--encoding cp1252" in ran.err
        assert cli("ask", *model, *flags, "--encoding", encoding, stdin=stdin) == (0, "hello\n", "")
        assert text in str(server.requests[0].json)
    for flag in "--prompt-file", "--schema":
        ran = cli("ask", "hi", *model, flag, path)
        assert ran.status == 2 and "line 2: this is not UTF-8 text. Save it as UTF-8." in ran.err


@pytest.mark.parametrize("words", ["ask hi --nope", "broker token list --nope", "models a b"])
def test_a_wrong_flag_points_to_its_own_commands_help(cli, words):
    command = words.replace(" hi", "").rsplit(" ", 2 if "models" in words else 1)[0]
    assert f"See reasonix {command} --help" in cli(*words.split()).err


def test_usage_shows_dollars_and_marks_an_estimate(cli, server, model, config):
    config('[models."openai/m"]\nprice = { input = 1, output = 10 }\n')
    server.play("hi", "hi", [raw(delta("stop", content="word")), cut()])
    assert cli("ask", *model, "--usage", "hi").err.endswith(", $0.000060\n")
    assert "cost" not in json.loads(cli("ask", *model, "--json", "hi").out)["usage"]
    ran = cli("ask", *model, "--usage", "--json", "hi")
    assert "about 5 input" in ran.err and ran.err.endswith(", ~$0.000015\n")
    usage = json.loads(ran.out)["usage"]
    assert (usage["cost"], usage["estimated"]) == ("0.000015", True)


def test_trace_and_bearer_flags(cli, server, model, tmp_path, monkeypatch):
    server.play("hello")
    monkeypatch.setenv("MY_TOKEN", "a-bearer-token")
    cli("ask", *model, "--bearer-env", "MY_TOKEN", "--trace", tmp_path / "t", "the prompt")
    assert server.requests[0].headers["authorization"] == "Bearer a-bearer-token"
    assert "the prompt" in (tmp_path / "t").read_text()


def test_search_lists_each_source_once_as_text(cli, server):
    source = {"url": "https://a.test/", "title": "A\n\x1b[2Jtitle"}
    notes = [{"type": "url_citation", "url_citation": source}] * 2
    server.play([raw(delta("stop", content="Cold.", annotations=notes)), cut()])
    flags = ["ask", "-m", "openrouter/m", "--base-url", server.url, "--search", "Oslo?"]
    assert cli(*flags).out == "Cold.\n\nSources:\n1. A \\x1b[2Jtitle https://a.test/\n"
    assert json.loads(cli(*flags, "--json").out)["citations"][0]["url"] == source["url"]
    server.play("Cold.")
    assert "cites no source" in cli(*flags).err


def test_models_with_no_vendor_lists_the_vendors_and_their_keys(cli, config, monkeypatch):
    config("endpoints.lab.base_url = 'http://127.0.0.1:9'")
    monkeypatch.setenv("GROQ_API_KEY", "very-secret")
    ran = cli("models")
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in ran.out.splitlines()}
    assert (rows["groq"], rows["openai"]) == ("found in GROQ_API_KEY", "set OPENAI_API_KEY")
    assert rows["lab"] == "none is sent"
    assert ran.status == 0 and "secret" not in ran.out


def test_models_shows_prices_from_the_config_or_with_no_key_from_the_catalog(cli, server, config):
    rows = [line.split() for line in cli("models", "anthropic", "--prices").out.splitlines()]
    assert ["anthropic/claude-haiku-4-5", "1", "5", "0.1", "200000", "64000"] in rows
    config('[models."openai/scripted"]\nprice = { input = 2, output = 3 }\ncontext_window = 9\n')
    listed = cli("models", "openai", "--prices", "--base-url", server.url).out
    assert listed.splitlines()[1].split() == ["openai/scripted", "2", "3", "-", "9", "-"]
    assert cli("models", "nobody", "--prices").status == 2


@pytest.mark.parametrize(
    "words, flag",
    [
        ("ask hi -m a/b --model a/c", "-m/--model"),
        ("chat --system a --system a", "--system"),
        ("batch in.csv --prompt {a} --limit 1 --limit=2 -o out.csv", "--limit"),
        ("embed in.csv -m a/b -o a.jsonl -o b.jsonl", "-o/--output"),
        ("models --key-env sk-secret --key-env B", "--key-env"),
        ("broker token add ada --spend 1 --spend 100", "--spend"),
    ],
)
def test_a_flag_that_takes_one_value_cannot_be_given_twice(cli, words, flag):
    ran = cli(*words.split())
    assert ran.status == 2 and f"{flag} takes one value, and is given twice" in ran.err
    assert "sk-secret" not in ran.err


def test_a_prompt_with_bytes_that_are_not_text_is_refused(cli, server, model):
    ran = cli("ask", *model, b"caf\xe9".decode(errors="surrogateescape"))
    assert (ran.status, server.requests) == (2, []) and "prompt is not text" in ran.err
