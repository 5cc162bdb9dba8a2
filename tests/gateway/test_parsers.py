import json
import random

import pytest

from layerswarm.gateway.parsers.reasoning import ReasoningParser
from layerswarm.gateway.parsers.tool_calls import CallBegins, ToolCallParser
from layerswarm.gateway.parsers.tool_formats import HERMES, LLAMA3, MISTRAL, MISTRAL_BY_NAME, format_of

TRICKY = {"q": 'a "}" \\ </tool_call> 中', "n": [1, {"x": None}]}
A, B = json.dumps(TRICKY, ensure_ascii=False), "{}"
ONE, TWO = [("find", TRICKY)], [("find", TRICKY), ("stop", {})]
CALL_A, CALL_B = f'{{"name": "find", "arguments": {A}}}', f'{{"name":"stop","arguments":{B}}}'


def cuts_of(text):
    """Whole, by character, and in seeded random pieces."""
    yield from ([text], list(text))
    for seed in range(20):
        edges = sorted(random.Random(seed).choices(range(len(text) + 1), k=6))
        yield [text[start:stop] for start, stop in zip([0, *edges], [*edges, len(text)], strict=True)]


def parse(tool_format, pieces):
    parser, text, calls = ToolCallParser(tool_format, ["find", "stop"]), "", []
    for event in [event for piece in pieces for event in parser.feed(piece)] + list(parser.finish()):
        if isinstance(event, str):
            text += event
        elif isinstance(event, CallBegins):
            calls.append([event.name, ""])
        else:
            calls[-1][1] += event.text
    return text, [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize(
    ("tool_format", "answer", "text", "calls"),
    [
        (
            HERMES,
            f"Let me see.\n<tool_call>\n{CALL_A}\n</tool_call>\n<tool_call>{CALL_B}</tool_call>\n",
            "Let me see.",
            TWO,
        ),
        (HERMES, f'<tool_call>{{"arguments": {A}, "name": "find"}}</tool_call>', "", ONE),
        (HERMES, f"<tool_call>[{CALL_A}, {CALL_B}]</tool_call>Done.", "Done.", TWO),
        (HERMES, f"<tool_call>{CALL_A}", "", ONE),
        (HERMES, f"<tool_call>{CALL_A[:-1]}</tool_call><tool_call>{CALL_B}</tool_call>[1] is", "[1] is", TWO),
        (HERMES, '<tool_call>{"name": "stop", "arguments": null}</tool_call>', "", TWO[1:]),
        (LLAMA3, f' {{"name": "find", "parameters": {A}}}; {{"name": "stop", "parameters": {B}}}', "", TWO),
        (LLAMA3, f'<|python_tag|>{{"type": "function", "name": "find", "parameters": {A}}}', "", ONE),
        (MISTRAL, f"[TOOL_CALLS] [{CALL_A}, {CALL_B}]", "", TWO),
        (MISTRAL, f'[TOOL_CALLS][{CALL_A[:-1]}, "id": "abcdefghi"}}]', "", ONE),
        (MISTRAL_BY_NAME, f"Sure.[TOOL_CALLS]find[ARGS]{A}[TOOL_CALLS]stop[CALL_ID]a1[ARGS]{B}", "Sure.", TWO),
    ],
)
def test_calls_are_found_however_the_text_is_cut(tool_format, answer, text, calls):
    assert [parse(tool_format, pieces) for pieces in cuts_of(answer)] == [(text, calls)] * 22


@pytest.mark.parametrize(
    ("tool_format", "answer"),
    [
        (HERMES, "Use a <tool> or <tool_ca \n"),
        (HERMES, "Write <tool_call> and then JSON."),
        (HERMES, "<tool_call>{broken}</tool_call>"),
        (HERMES, '<tool_call>\n{"name": "fi'),
        (LLAMA3, '{"name": "Ada", "parameters": {"age": 3}}'),
        (LLAMA3, '{"name": "find", "age": 3}'),
        (LLAMA3, ' {"answer": 42} is the JSON.'),
        (MISTRAL, "[TOOL_CALLS] is a token, [1]."),
    ],
)
def test_what_is_no_call_stays_text(tool_format, answer):
    assert [parse(tool_format, pieces) for pieces in cuts_of(answer)] == [(answer, [])] * 22


def test_arguments_stream_before_the_call_ends():
    assert ToolCallParser(HERMES, []).feed('<tool_call>{"name": "f", "arguments": {"a": "b') == [("f",), ('{"a": "b',)]


def test_a_format_is_known_by_its_template():
    templates = ["<tool_call>", "ipython", "[TOOL_CALLS]", "[TOOL_CALLS][ARGS]", "<tool_call><function=", "plain"]
    assert list(map(format_of, templates)) == [HERMES, LLAMA3, MISTRAL, MISTRAL_BY_NAME, None, None]


@pytest.mark.parametrize(
    ("has_begun", "answer", "expected"),
    [
        (False, "\n<think>\nA < b.\n\nSo.\n</think>\n\nYes.\n", ("A < b.\n\nSo.", "Yes.\n")),
        (True, "Hm.</think>Yes <think>", ("Hm.", "Yes <think>")),
        (False, " No <think> here", ("", " No <think> here")),
        (False, "<think>Cut </thi", ("Cut </thi", "")),
        (False, "<thi", ("", "<thi")),
    ],
)
def test_thinking_is_told_from_the_answer(has_begun, answer, expected):
    for pieces in cuts_of(answer):
        thinking = ReasoningParser(has_begun)
        parts = [*map(thinking.feed, pieces), thinking.feed("", is_last=True)]
        assert tuple(map("".join, zip(*parts, strict=True))) == expected
