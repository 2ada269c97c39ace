import runpy
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parent.parent.parent / "examples/ask_folder.py"


def run(monkeypatch, *args):
    monkeypatch.setattr(sys, "argv", ["ask_folder.py", *map(str, args)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")


def test_the_example_answers_from_the_nearest_passages(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "test-key")
    with pytest.raises(SystemExit, match="has no"):
        run(monkeypatch, tmp_path, "Anything?")
    (tmp_path / "a.md").write_text("Whales sing.\n\n" * 400)
    (tmp_path / "b.txt").write_text("Otters hold hands.")
    server.play("They do [1].")
    run(monkeypatch, tmp_path, "Do otters hold hands?")
    assert capsys.readouterr().out.startswith(f"They do [1].\n\n[1] {tmp_path / 'b.txt'}\n[2] ")
    assert b"[1] Otters hold hands." in server.requests[-1].body
