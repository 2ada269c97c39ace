import pytest

from reasonix import cli

from .conftest import KEY, MODEL, URL, VENDORS


def test_a_workbook_with_a_short_schema_gives_typed_rows(tmp_path, monkeypatch):
    openpyxl = pytest.importorskip("openpyxl")
    source, output = str(tmp_path / "in.xlsx"), str(tmp_path / "out.xlsx")
    book = openpyxl.Workbook()
    for row in ["Reviews in May"], [], ["Order", "Review"]:
        book.active.append(row)
    for order in range(20):
        book.active.append([order, "It broke at once." if order % 2 else "I love it!"])
    book.save(source)
    monkeypatch.setenv("LIVE_KEY", KEY)
    model = ["-m", f"{VENDORS[0]}/{MODEL}", "--base-url", URL, "--key-env", "LIVE_KEY"]
    prompt = "Order {order} has this review: {review} Give its mood, and 1 to 5 stars, as JSON."
    task = ["--prompt", prompt, "--schema", "mood: happy|unhappy, stars: int"]
    settings = ["--temperature", "0", "--max-tokens", "200", "--workers", "2"]
    assert cli.main(["batch", source, "-o", output, *model, *task, *settings]) == 0
    header, *rows = openpyxl.load_workbook(output).active.values
    assert header == ("Order", "Review", "mood", "stars", "status", "error")
    assert [row[0] for row in rows] == list(range(20))
    for _, _, mood, stars, status, _ in rows:
        assert mood in ("happy", "unhappy") and type(stars) is int and status == "ok"
