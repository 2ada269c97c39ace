"""Search, citations, log probabilities, images, audio and video."""

import base64
import json

import attrs
import pytest

import reasonix
from reasonix import Citation, File, Image, Logprob, Message, Tool
from reasonix.broker import Broker
from reasonix.testing import ScriptedProvider, call, cite, image, think, token

from ..observe import PNG, VENDORS
from .replay import replay, sse

URL = "https://otters.test/"
PNG64 = base64.b64encode(PNG).decode()
WAV, MP3 = b"RIFF\0\0\0\0WAVEfmt ", b"ID3\x04\0\0sound"
FLAC, MP4 = b"fLaC\0\0\0\x22", b"\0\0\0\x18ftypisom"
ASKED = Message("user", "hi")


@pytest.mark.parametrize(
    "vendor, tool",
    [
        ("anthropic", {"type": "web_search_20250305", "name": "web_search"}),
        ("openai-responses", {"type": "web_search"}),
        ("openai", {"type": "web_search"}),
        ("gemini", {"googleSearch": {}}),
        ("openrouter", {"type": "openrouter:web_search"}),
    ],
)
def test_search_is_the_vendors_own_tool_beside_ours(sent, vendor, tool):
    tools = sent(vendor, search=True, tools=[Tool("a")])["tools"]
    assert len(tools) == 2 and tool in tools
    assert sent(vendor, search=False) == sent(vendor)


def test_gemini_is_told_that_search_goes_with_functions(sent):
    body = sent("gemini", search=True, tools=[Tool("a")])
    assert body["toolConfig"] == {"includeServerSideToolInvocations": True}


@pytest.mark.parametrize(
    "ref, content, settings, said",
    [
        ("deepseek", "hi", {"search": True}, "search"),
        ("openai", "hi", {"search": True}, "search"),
        ("gemini/gemini-2.5-flash", "hi", {"search": True, "tools": [Tool("a")]}, "with tools"),
        ("anthropic", "hi", {"logprobs": 0}, "logprobs"),
        ("groq", "hi", {"logprobs": 1}, "logprobs"),
        *[(ref, File(WAV), {}, "audio") for ref in ("anthropic", "openai-responses", "groq")],
        *[(ref, File(MP4), {}, "video") for ref in ("anthropic", "openai-responses", "openai")],
        ("azure", File(FLAC), {}, "WAV or MP3"),
        ("openai", File(f"{URL}a.mp3"), {}, "audio by URL"),
    ],
)
def test_what_a_vendor_cannot_do_is_refused_first(server, ref, content, settings, said):
    with pytest.raises(reasonix.ConfigError, match=said):
        server.connect(ref).stream([Message("user", content)], **settings)
    assert not server.requests


CITED = [think("Hm."), "Größe 🦦: ", cite("sie schwimmen", URL, "Otter"), ". ", cite("Ja", URL)]


@pytest.mark.parametrize("vendor", VENDORS)
def test_citations_index_the_text_in_characters(server, vendor):
    server.play(CITED)
    reply = server.connect(vendor).complete("hi")
    assert reply.citations == (
        Citation(URL, "Otter", None, 9, 22),
        Citation(URL, None, None, 24, 26),
    )
    assert reply.text[9:22] == "sie schwimmen" and reasonix.loads(reasonix.dumps(reply)) == reply


def test_claude_gets_its_citations_back(server):
    server.play(cite("They swim.", URL, "Otters", "Otters swim"))
    provider = server.connect("anthropic")
    reply = reasonix.loads(reasonix.dumps(provider.complete("hi")))
    provider.complete([ASKED, reply.message, ASKED])
    [block] = server.requests[1].json["messages"][1]["content"]
    assert block["citations"][0]["encrypted_index"] == "signed"
    assert reply.citations[0].quote == "Otters swim"


def test_a_citation_of_a_document_in_a_whole_answer():
    source = {"type": "page_location", "document_title": "Report", "cited_text": "up"}
    blocks = [
        {"type": "text", "text": "So "},
        {"type": "text", "text": "up", "citations": [source]},
    ]
    whole = {"type": "message", "content": blocks, "stop_reason": "end_turn"}
    assert replay("anthropic", sse(whole)).reply.citations == (
        Citation(None, "Report", "up", 3, 5),
    )


def chat(delta, **fields):
    return sse({"choices": [{"delta": delta, "finish_reason": "stop"}], **fields})


@pytest.mark.parametrize(
    "start, end, span", [(0, 0, (None, None)), (1, 99, (1, 3)), (7, 9, (None, None))]
)
def test_a_span_lies_in_the_text_or_is_none(start, end, span):
    source = {"url_citation": {"url": URL, "start_index": start, "end_index": end}}
    body = chat({"content": "abc", "annotations": [source, source, {"type": "new"}]})
    assert replay("openrouter", body).reply.citations == (Citation(URL, None, None, *span),)


def test_perplexitys_list_of_sources():
    results = [{"url": URL, "title": "Otters", "snippet": "They swim"}]
    body = chat({"content": "a[1]"}, citations=[URL, f"{URL}b"], search_results=results)
    assert replay("openai", body).reply.citations == (
        Citation(URL, "Otters", "They swim"),
        Citation(f"{URL}b"),
    )


def test_responses_counts_from_the_start_of_each_part():
    def text(part, words):
        return {"type": "response.output_text.delta", "content_index": part, "delta": words}

    annotation = {"type": "url_citation", "url": URL, "start_index": 0, "end_index": 3}
    added = {"type": "response.output_text.annotation.added", "content_index": 1}
    events = [text(0, "one "), added | {"annotation": annotation}, text(1, "two")]
    reply = replay("openai-responses", sse(*events, {"type": "response.completed"})).reply
    assert reply.citations == (Citation(URL, None, None, 4, 7),)


def gemini(*candidates):
    first = {"content": {"parts": [{"text": "ä one two"}]}}
    events = [{"candidates": [each]} for each in (first, *candidates, {"finishReason": "STOP"})]
    return replay("gemini", sse(*events)).reply.citations


@pytest.mark.parametrize("restated", [True, False])
def test_geminis_sources_add_up_over_events(restated):
    a, b = {"web": {"uri": "a"}}, {"retrievedContext": {"title": "b", "text": "quoted"}}
    support = {"segment": {"endIndex": 3, "text": "two"}, "groundingChunkIndices": [1, 9]}
    later = {"groundingChunks": [a, b] if restated else [b], "groundingSupports": [support]}
    found = gemini({"groundingMetadata": {"groundingChunks": [a]}}, {"groundingMetadata": later})
    assert found == (Citation(None, "b", "quoted", 6, 9),)


def test_geminis_recitations_and_sources_without_a_span():
    recited = {"citationSources": [{"uri": "r", "startIndex": 3, "endIndex": 6}]}
    grounding = {"groundingChunks": [{"web": {"uri": "a"}}]}
    found = gemini({"citationMetadata": recited, "groundingMetadata": grounding})
    assert found == (Citation("a"), Citation("r", None, None, 2, 5))


def test_a_position_inside_a_character_moves_no_later_span():
    sources = [{"uri": "a", "endIndex": 1}, {"uri": "b", "startIndex": 3, "endIndex": 6}]
    found = gemini({"citationMetadata": {"citationSources": sources}})
    assert [(each.start, each.end) for each in found] == [(0, 1), (2, 5)]


@pytest.mark.parametrize("vendor", [*VENDORS, "bedrock"])
def test_a_source_that_was_cut_inside_a_character_can_be_printed(server, vendor):
    server.play(cite("They swim.", URL, "Otters \ud83e", "Otters \ud83e"))
    (source,) = server.connect(vendor).complete("hi").citations
    assert source.title == "Otters \ufffd" and source.quote in (source.title, None)


@pytest.mark.parametrize("vendor", ["openai", "openai-responses", "gemini"])
@pytest.mark.parametrize("wanted, top", [(0, {}), (1, {"Y": -0.1})])
def test_log_probabilities(server, vendor, wanted, top):
    server.play([token("Y", -0.1, {"Y": -0.1, "N": -2.5}), token(".", None)])
    reply = server.connect(vendor).complete("hi", logprobs=wanted)
    assert reply.logprobs == (Logprob("Y", -0.1, top), Logprob(".", -9999.0, {}))
    body = server.requests[0].json
    assert body.get("top_logprobs", body.get("generationConfig", {}).get("logprobs", 0)) == wanted
    assert b"logprobs" in server.requests[0].body.lower()


def test_tokens_of_reasoning_are_not_the_answers():
    logprobs = {"content": [{"token": "Hm", "logprob": -1}]}
    thought = {"choices": [{"delta": {"reasoning_content": "Hm"}, "logprobs": logprobs}]}
    assert replay("llamacpp", sse(thought), chat({"content": "a"})).reply.logprobs == ()


def drawn(server, vendor, *more):
    server.play(["Here: ", image(PNG), "Good?", *more])
    return reasonix.loads(reasonix.dumps(server.connect(vendor).complete("Draw.")))


@pytest.mark.parametrize("maker", ["gemini", "openrouter", "openai-responses"])
@pytest.mark.parametrize("vendor", [*VENDORS, "openrouter"])
def test_an_image_is_in_the_reply_and_reaches_any_next_vendor_once(server, sent, maker, vendor):
    reply = drawn(server, maker)
    assert reply.images == (Image(PNG),) and reply.message.content == (
        "Here: ",
        Image(PNG),
        "Good?",
    )
    body = json.dumps(sent(vendor, [ASKED, reply.message, Message("user", "Bluer.")]))
    assert body.count(PNG64) == 1 and "Good?" in body
    assert ("Attached to" not in body) == (maker == vendor != "openai-responses")


def test_gemini_gets_its_image_back_in_place_and_signed(server, sent):
    message = drawn(server, "gemini").message
    inline = {"inlineData": {"mimeType": "image/png", "data": PNG64}}
    parts = sent("gemini", [ASKED, message])["contents"][1]["parts"]
    assert parts == [
        {"text": "Here: "},
        inline | {"thoughtSignature": "signed image"},
        {"text": "Good?"},
    ]
    edited = attrs.evolve(message, content="Here: Good?")
    assert "signed" not in json.dumps(sent("gemini", [ASKED, edited]))


def test_a_moved_image_follows_the_results(server, sent):
    messages = sent("openai", [ASKED, drawn(server, "gemini", call("a")).message])["messages"]
    assert [message["role"] for message in messages] == ["user", "assistant", "tool", "user"]


def test_a_server_cannot_make_us_read_a_file(tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    body = chat({"images": [{"image_url": {"url": str(tmp_path / "a.png")}}]})
    assert isinstance(replay("openrouter", body).error, reasonix.ProtocolError)


def test_steps_that_a_wire_lacks(server):
    server.play(token("a", -1), image(PNG))
    provider = server.connect("anthropic")
    assert provider.complete("hi").text == "a"
    with pytest.raises(reasonix.APIError, match="this wire has none"):
        provider.complete("hi")


def test_all_of_it_passes_the_broker():
    provider = ScriptedProvider([*CITED, token("!", -0.5, {"?": -1.0}), image(PNG)])
    direct = provider.complete("hi", logprobs=1)
    assert direct.citations and direct.logprobs and direct.images
    with Broker({"m": provider}, token="t" * 32) as broker:
        remote = reasonix.connect("broker/m", base_url=broker.url, api_key="t" * 32)
        assert remote.complete("hi", logprobs=1) == direct


def encoded(data):
    return base64.b64encode(data).decode()


@pytest.mark.parametrize(
    "ref, source, expected",
    [
        ("openai", MP3, {"input_audio": {"data": encoded(MP3), "format": "mp3"}}),
        ("openrouter", FLAC, {"input_audio": {"data": encoded(FLAC), "format": "flac"}}),
        ("mistral", WAV, {"input_audio": encoded(WAV)}),
        ("alibaba", f"{URL}a.wav", {"input_audio": {"data": f"{URL}a.wav"}}),
        ("vllm", MP4, {"video_url": {"url": f"data:video/mp4;base64,{encoded(MP4)}"}}),
    ],
)
def test_audio_and_video_on_chat(sent, ref, source, expected):
    [part] = sent(ref, [Message("user", File(source))])["messages"][0]["content"]
    assert part == {"type": next(iter(expected)), **expected}


def test_audio_and_video_on_gemini_and_responses(sent):
    video = "https://www.youtube.com/watch?v=otter"
    assert sent("gemini", [Message("user", [File(WAV), File(video)])])["contents"][0]["parts"] == [
        {"inlineData": {"mimeType": "audio/wav", "data": encoded(WAV)}},
        {"fileData": {"mimeType": "video/mp4", "fileUri": video}},
    ]
    body = sent("openai-responses/gpt-6.3-astra", [Message("user", File(WAV))])
    assert body["input"][0]["content"][0]["input_audio"]["format"] == "wav"


@pytest.mark.parametrize(
    "name, data, kind",
    [
        ("a.bin", b"\xff\xfb\x90\0", "audio/mpeg"),
        ("a.M4A", MP4, "audio/mp4"),
        ("a", b"\x1a\x45\xdf\xa3\0", "video/webm"),
        ("a.txt", b"ID3 tags are", "text/plain"),
        ("a.txt", "UTF-16".encode("utf-16"), "text/plain"),
    ],
)
def test_media_is_known_by_its_bytes_then_its_name(tmp_path, name, data, kind):
    (tmp_path / name).write_bytes(data)
    assert File(tmp_path / name).media_type == kind


def test_an_image_that_was_added_to_geminis_own_turn_goes_back_in_it(sent):
    drawn = Message("assistant", ["Here.", Image(PNG)], state={"vendor": "gemini"})
    text, picture = sent("gemini", [ASKED, drawn, ASKED])["contents"][1]["parts"]
    assert (text["text"], picture["inlineData"]["data"]) == ("Here.", PNG64)


def test_a_file_that_was_added_to_it_is_refused_and_not_dropped(sent):
    turn = Message("assistant", ["Here.", File(WAV)], state={"vendor": "gemini"})
    with pytest.raises(reasonix.ConfigError, match="a file in a message of the role 'assistant'"):
        sent("gemini", [ASKED, turn, ASKED])
