"""Each chat format, from a template's rendering through the parser and the grammar."""

import random
from dataclasses import replace

import jsonschema_rs
import msgspec
import pytest

from layerswarm.gateway.chat_request import ChatMessage, ChatRequest, FunctionSpec, ToolCall
from layerswarm.gateway.conversation import prepare
from layerswarm.gateway.core.bodies import Unsupported
from layerswarm.gateway.errors import ApiError
from layerswarm.gateway.formats.efforts import EFFORTS
from layerswarm.gateway.ollama.bodies import ChatBody
from layerswarm.gateway.parsers.tool_formats import FORMATS
from layerswarm.grammar.compiler import compile_grammar
from layerswarm.grammar.matcher import mask_allows
from layerswarm.grammar.rules import GrammarError
from support.chat_formats import TEMPLATES, TOOLS, objection, parse, pieces_of, served_with, template

PLACE = {"type": "object", "properties": {"x": {"type": "number"}, "y": {"enum": ["a", 2]}}, "required": ["x"]}
PROPERTIES = {
    "code": {"type": "string", "pattern": "^[0-9]+$"},
    "count": {"type": "integer", "minimum": 1},
    "exact": {"type": "boolean"},
    "near": {"type": "array", "items": {"$ref": "#/$defs/Place"}},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "query": {"type": "string"},
    "unit": {"enum": ["km", "km/h"]},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["query"], "$defs": {"Place": PLACE}}
ARGUMENTS = {
    "code": "007",
    "count": 12,
    "exact": True,
    "near": [{"x": -1.5, "y": "a"}, {"x": 0}],
    "note": None,
    "query": ' a "}" \\ <b>, c:\n\n中 </p\n',
    "unit": "km/h",
}
FUNCTIONS = [FunctionSpec("find.all", "Finds.", SCHEMA, strict=True), FunctionSpec("find")]
CALLS = [ToolCall("call_1", "find.all", ARGUMENTS), ToolCall("call_2", "find", "{}")]
QUESTION = ChatMessage("user", "Hi")
REQUEST = ChatRequest([QUESTION], FUNCTIONS)
REQUIRED = replace(REQUEST, tool_choice="required")


@pytest.fixture(
    scope="module", params=[(name, kind) for name in TEMPLATES for kind in ("tokens", "text")], ids=" ".join
)
def served(request, tmp_path_factory):
    name, kind = request.param
    served = served_with(tmp_path_factory.mktemp("model"), TEMPLATES[name], has_tokens=kind == "tokens")
    assert served.tools_format.calls.name == name
    return served


def prompt_of(served, *messages, **changes):
    return served.bytes_of(prepare(replace(REQUEST, messages=messages, **changes), served).ids).decode()


def rendered(served, calls=(), content="", reasoning=None):
    """Return an answer as the template writes it."""
    prompt = prompt_of(served, QUESTION, ChatMessage("assistant", content, None, reasoning, calls))
    return prompt.removeprefix(prompt_of(served, QUESTION)).partition("<end>")[0]


def parallel_calls(served):
    return CALLS[:1] if served.tools_format.calls.separator is None else CALLS


def test_every_format_has_a_template_here():
    assert {each.name for each in FORMATS} | {"fallback"} == set(TEMPLATES)


def test_what_the_template_renders_parses_back_wherever_it_is_split_and_fits_the_grammar(served):
    calls = parallel_calls(served)
    thought = "Hm, a < b." if served.tools_format.can_think else None
    answer = rendered(served, calls, reasoning=thought)
    expected = (thought or "", "", [("find.all", ARGUMENTS), ("find", {})][: len(calls)])
    new_parser = prepare(REQUEST, served).new_parser
    tokens = pieces_of(served, served.swarm.tokenizer.encode(answer))
    halves = [[answer[:at], answer[at:]] for at in range(len(answer)) if not served.marker_ids]  # once for a format
    for pieces in (tokens, list(answer), *halves):
        assert parse(new_parser(), pieces) == expected
    for request in (REQUEST, REQUIRED, replace(REQUEST, schema=PLACE)):
        assert objection(served, prepare(request, served).grammar, answer) is None


def test_a_call_that_is_cut_off_leaks_no_markup_and_has_streamed_its_beginning(served):
    answer = rendered(served, CALLS[:1])
    new_parser = prepare(REQUEST, served).new_parser
    for end in range(2, len(answer), 7 if served.marker_ids else 1):
        assert parse(new_parser(), [answer[:end]])[:2] == ("", ""), answer[:end]
    ((name, arguments),) = parse(new_parser(), [answer.partition("中")[0]]).calls
    assert (name, arguments.startswith('{"code": "007", "count": 12'), "<b>, c:" in arguments) == (
        "find.all",
        True,
        True,
    )


def test_strict_leaves_text_free_and_holds_a_call_to_its_schema(served):
    grammar = prepare(REQUEST, served).grammar
    assert objection(served, grammar, rendered(served, content="Any <b>text</b> {at} [all].\n")) is None
    for wrong in ({"count": 0}, {"unit": "m"}, {"near": [{}]}, {"exact": "maybe"}):
        call = ToolCall("call_1", "find.all", dict(sorted((wrong | {"query": "q"}).items())))
        assert objection(served, grammar, rendered(served, [call])).startswith("masked"), wrong
    assert objection(served, grammar, rendered(served, [ToolCall("call_1", "find.all", {})])).startswith("masked")
    unfit = rendered(served, [ToolCall("call_1", "find.all", {"code": "x", "query": "q"})])
    assert objection(served, grammar, unfit).startswith(("masked", "The answer does not fit the schema of the tool"))
    lax = rendered(served, [ToolCall("call_1", "find", {"any": [1], "key": "text"})])
    assert objection(served, grammar, lax) is None


def test_required_allowed_and_single_calls(served):
    one = rendered(served, CALLS[:1])
    assert objection(served, prepare(REQUIRED, served).grammar, rendered(served, content="No.")) is not None
    narrowed = prepare(replace(REQUEST, allowed_tools=["find"]), served)
    assert narrowed.ids == prepare(REQUEST, served).ids
    assert objection(served, narrowed.grammar, one).startswith("masked")
    assert objection(served, narrowed.grammar, rendered(served, CALLS[1:])) is None
    single = prepare(replace(REQUIRED, parallel_calls=False), served)
    assert objection(served, single.grammar, one) is None
    if len(parallel_calls(served)) > 1:
        assert objection(served, single.grammar, rendered(served, CALLS)).startswith("masked")
        assert parse(single.new_parser(), [rendered(served, CALLS)]).calls == [("find.all", ARGUMENTS)]


def test_whatever_the_grammar_allows_parses_to_calls_that_fit(served):
    schema = SCHEMA | {"properties": PROPERTIES | {"query": {"const": "q"}}}
    for free_text in ("code", "note"):
        del schema["properties"][free_text]
    schema["$defs"] = {
        "Place": {"properties": {"x": {"enum": [1.5, "a"]}}, "type": "object", "additionalProperties": False}
    }
    schema["additionalProperties"] = False
    request = replace(REQUIRED, functions=[FunctionSpec("find.all", None, schema)], reasoning_effort="none")
    conversation = prepare(request, served)
    start = compile_grammar(served.swarm.grammars.tokens, conversation.grammar)
    tokens = list(served.swarm.tokenizer.vocabulary().values())
    for seed in range(2):
        rng = random.Random(seed)
        matcher = start.copy()
        while not mask_allows(matcher.mask(), 1) or (any(matcher.mask()[1:]) and rng.random() < 0.3):
            assert (
                matcher.take(rng.choice(sorted(t for t in tokens if t > 3 and mask_allows(matcher.mask(), t)))) is None
            )
        parsed = parse(conversation.new_parser(), pieces_of(served, matcher.tokens))
        assert (parsed.content, matcher.violation, bool(parsed.calls)) == ("", None, True)
        for _, arguments in parsed.calls:
            jsonschema_rs.validate(schema, arguments)


def test_a_model_may_think_before_an_answer_of_a_schema(served):
    conversation = prepare(ChatRequest([QUESTION], schema=PLACE), served)
    thinking = served.tools_format.thinking
    thought = f"{thinking.opener}So {{x}}.{thinking.closer}" if served.tools_format.can_think else ""
    answer = thought + rendered(served, content='{"x": 1}')
    assert objection(served, conversation.grammar, answer) is None
    assert objection(served, conversation.grammar, thought) == "may not end"
    assert objection(served, conversation.grammar, f"\n{answer}") == "masked after ''"
    assert parse(conversation.new_parser(), answer) == ("So {x}." if thought else "", '{"x": 1}', [])


def test_no_text_of_a_caller_becomes_a_marker(served):
    def markers_in_prompt(text):
        calls = [ToolCall(text, text, {text: [text], "b": text}), ToolCall("b", "find", text)]
        answer = ChatMessage("assistant", text, text, text, calls)
        results = [ChatMessage("tool", text, tool_call_id=call.id) for call in calls]
        functions = [FunctionSpec("find", text, {"properties": {text: {"enum": [text]}}})]
        ids = prepare(ChatRequest([ChatMessage("user", text), answer, *results], functions), served).ids
        return [token for token in ids if served.swarm.grammars.tokens.is_special_token(token)]

    assert markers_in_prompt("".join([*served.marker_ids, "<turn>$NAME$ID"])) == markers_in_prompt("a")


def test_a_continued_message_goes_on_as_text(served):
    messages = [QUESTION, ChatMessage("assistant", "It is")]
    conversation = prepare(replace(REQUEST, messages=messages, continue_final_message=True), served)
    assert served.bytes_of(conversation.ids).endswith(b"It is")
    assert parse(conversation.new_parser(), " {cold}.") == ("", " {cold}.", [])
    assert objection(served, conversation.grammar, " {cold}.") is None


def test_results_follow_their_calls_with_names_and_fitting_ids(tmp_path):
    results = [ChatMessage("tool", "=2", tool_call_id="call_2"), ChatMessage("tool", "=1")]
    history = [QUESTION, ChatMessage("assistant", "Said.", None, "Thought.", CALLS), *results]

    def prompt(name):
        return prompt_of(served_with(tmp_path / name, TEMPLATES[name]), *history, reasoning_effort="none")

    assert "tool:findcall_2=2<turn>tool:find.allcall_1=1" in prompt("Hermes")
    assert "tool:findfunctions.find:1=2<turn>tool:find.allfunctions.find.all:0=1" in prompt("Kimi K2")
    assert "[THINK]Thought.[/THINK]Said.[TOOL_CALLS]" in prompt("Mistral by name")
    turns = prompt("Harmony").split("<turn>")
    assert (turns[0][-3:], [turn[:4] for turn in turns[2:6]]) == ("low", ["assi", "tool", "assi", "tool"])
    assert "Thought.\n\nSaid.<|end|><|start|>assistant to=functions.find<" in turns[2]


def test_ollamas_results_find_their_calls_by_name_and_null_arguments_are_none(tmp_path):
    calls = [{"function": {"name": name, "arguments": None}} for name in "aba"]
    results = [{"role": "tool", "tool_name": name, "content": "="} for name in "baa"]
    body = msgspec.convert({"messages": [{"role": "assistant", "tool_calls": calls}, *results]}, ChatBody)
    prompt = prompt_of(served_with(tmp_path, TEMPLATES["Hermes"]), *body.chat_request(Unsupported()).messages)
    assert "tool:bcall_0_1=<turn>tool:acall_0_0=<turn>tool:acall_0_2=" in prompt
    assert prompt.count('"arguments": {}') == 3


def test_half_a_surrogate_pair_in_a_call_breaks_neither_its_reply_nor_the_next_prompt(tmp_path):
    served = served_with(tmp_path, TEMPLATES["Hermes"])
    arguments = '{"query": "\\ud83d"}'
    answer = f'<tool_call>{{"arguments": {arguments}, "name": "find"}}</tool_call>'
    assert parse(prepare(REQUEST, served).new_parser(), [answer]) == ("", answer, [])
    assert "ud83d" in rendered(served, [ToolCall("call_1", "find", arguments)])


def test_a_grammar_may_be_in_gbnf(tmp_path):
    served = served_with(tmp_path, TEMPLATES["Hermes"])
    grammar = '# A count\nroot ::= ("yes" | "no") digit+\ndigit ::= [0-9]'
    assert [objection(served, grammar, answer) for answer in ("no12", "na")] == [None, "masked after 'n'"]
    for broken in ("root ::= missing", 'root ::= ("a"'):
        with pytest.raises(GrammarError, match="its GBNF cannot be read"):
            objection(served, broken, "")


def test_a_template_that_asks_for_calls_but_renders_none_gets_them_as_text(tmp_path):
    asks = TOOLS + 'Write <tool_call>\n{"name": N}</tool_call> after <think></think>.'
    served = served_with(tmp_path, asks + TEMPLATES["fallback"])
    prompt = prompt_of(served, QUESTION, ChatMessage("assistant", "", None, "Hm.", CALLS[1:]), ChatMessage("tool", "7"))
    assert prompt.count("Finds.") == 1
    assert prompt.endswith(
        '<think>\nHm.\n</think>\n<tool_call>\n{"name": "find", "arguments": {}}\n</tool_call><end>'
        "<turn>tool:findcall_27<turn>assistant:"
    )


@pytest.mark.parametrize(
    ("chat_template", "has_tokens", "expected"),
    [
        ("{% if messages[0].tools %}<|tool|>{% endif %}" + TEMPLATES["fallback"], True, "<tool_call>"),
        (TEMPLATES["DeepSeek-V3"].removeprefix(TOOLS), False, "<tool_call>"),
        (TEMPLATES["DeepSeek-V3"].removeprefix(TOOLS), True, "```json"),
    ],
)
def test_the_gateway_describes_the_tools_if_the_template_does_not(tmp_path, chat_template, has_tokens, expected):
    prompt = prompt_of(served_with(tmp_path, chat_template, has_tokens=has_tokens), QUESTION)
    assert ("Finds." in prompt, expected in prompt) == (True, True)


@pytest.mark.parametrize(
    ("mention", "name"),
    [
        ("<tool_call>", "Hermes"),
        ("<|python_tag|>", "Llama 3"),
        ("[TOOL_CALLS]", "Mistral"),
        ("[TOOL_CALLS][ARGS]", "Mistral by name"),
    ],
)
def test_a_template_that_describes_tools_and_only_mentions_a_marker_gets_that_format(tmp_path, mention, name):
    served = served_with(tmp_path, f"{{# {mention} #}}{TOOLS}{TEMPLATES['fallback']}")
    answer = rendered(served, CALLS[:1])
    assert served.tools_format.calls.name == name
    assert parse(prepare(REQUEST, served).new_parser(), [answer]).calls == [("find.all", ARGUMENTS)]
    assert objection(served, prepare(REQUIRED, served).grammar, answer) is None


def test_an_unknown_format_is_shown_in_the_error_and_chats_without_tools(tmp_path):
    call = "<tool_call>{{ c.function.name }}({{ c.function.arguments | tojson }})</tool_call>"
    served = served_with(tmp_path, template(call))
    with pytest.raises(ApiError, match=r"not supported: .*<tool_call>some_function\(\{"):
        prepare(REQUEST, served)
    assert prompt_of(served, QUESTION, functions=()) == "<turn>user:Hi<turn>assistant:"


def test_hermes_is_known_with_its_keys_in_another_order(tmp_path):
    call = '<tool_call>{"arguments": {{ c.function.arguments | tojson }}, "name": "{{ c.function.name }}"}</tool_call>'
    assert served_with(tmp_path, template(call)).tools_format.calls.name == "Hermes"


@pytest.mark.parametrize("name", ["Qwen XML", "Gemma 4"])
def test_references_that_would_make_a_huge_grammar_are_refused(tmp_path, name):
    properties = {f"p{number}": {"$ref": "#/$defs/Many"} for number in range(2_000)}
    schema = {"properties": properties, "$defs": {"Many": {"enum": [f"{number:099}" for number in range(200)]}}}
    with pytest.raises(GrammarError, match="limit of 1,048,576 characters"):
        prepare(replace(REQUIRED, functions=[FunctionSpec("f", None, schema)]), served_with(tmp_path, TEMPLATES[name]))


def test_thinking_that_the_prompt_opens_goes_on_unless_the_caller_wants_none(tmp_path):
    served = served_with(tmp_path, TEMPLATES["Qwen XML"] + "<think>\n\n")
    request = ChatRequest([QUESTION], schema=PLACE)
    conversation = prepare(request, served)
    assert objection(served, conversation.grammar, 'Hm.\n</think>\n\n{"x": 1}') is None
    assert parse(conversation.new_parser(), 'Hm.\n</think>\n\n{"x": 1}') == ("Hm.", '{"x": 1}', [])
    for direct in (replace(request, reasoning_effort="none"), ChatRequest([QUESTION], grammar='start: "{\\"x\\": 1}"')):
        conversation = prepare(direct, served)
        assert served.bytes_of(conversation.ids).endswith(b"</think>\n\n")
        assert objection(served, conversation.grammar, '{"x": 1}') is None
        assert parse(conversation.new_parser(), '{"x": 1}') == ("", '{"x": 1}', [])


def test_thinking_may_begin_on_a_new_line_where_the_template_puts_it_there(tmp_path):
    served = served_with(tmp_path, TEMPLATES["GLM-4.5"].replace("<think>", "{{ '\\n' }}<think>"))
    grammar = prepare(ChatRequest([QUESTION], schema=PLACE), served).grammar
    assert objection(served, grammar, '\n<think>Hm.</think>\n{"x": 1}') is None


def test_the_token_that_waits_for_a_tool_ends_an_answer(tmp_path):
    tokenizer = served_with(tmp_path, TEMPLATES["Harmony"] + "{# <|call|> #}").swarm.tokenizer
    assert tokenizer.end_ids == {1, tokenizer.vocabulary()["<|call|>"]}


def test_stop_strings_switch_off_a_grammar_that_only_strict_or_allowed_tools_ask_for(tmp_path):
    served = served_with(tmp_path, TEMPLATES["Hermes"])
    conversation = prepare(replace(REQUEST, has_stop=True, allowed_tools=["find"], parallel_calls=False), served)
    assert (conversation.grammar, conversation.ends_after_call) == (None, True)
    assert b"find.all" not in served.bytes_of(conversation.ids)


@pytest.mark.parametrize(("taken", "expected"), [(1, "system:A\n\nB<turn>user:Hi"), (0, "user:A\n\nB\n\nHi")])
def test_system_messages_are_joined_for_a_template_that_takes_one_or_none(tmp_path, taken, expected):
    refuses = f"{{% for m in messages[{taken}:] if m.role == 'system' %}}{{{{ raise_exception('No.') }}}}{{% endfor %}}"
    messages = [ChatMessage("system", "A"), QUESTION, ChatMessage("system", "B")]
    assert expected in prompt_of(served_with(tmp_path, refuses + TEMPLATES["Hermes"]), *messages)


ALTERNATES = (  # calls and their results do not count
    "{% for m in messages if m.role == 'user' or (m.role == 'assistant' and not m.tool_calls) %}"
    "{% if (m.role == 'user') != loop.index is odd or (m.role == 'assistant' and not m.content) %}"
    "{{ raise_exception('Roles must alternate.') }}{% endif %}{% endfor %}"
)
GREETING = ChatMessage("assistant", "Hello")
CALLING = ChatMessage("assistant", tool_calls=CALLS[1:])
RESULT = ChatMessage("tool", "7")


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("Mistral", [QUESTION, QUESTION, GREETING, GREETING, QUESTION], "Hi\n\nHi<turn>assistant:Hello\n\nHello<end>"),
        ("Mistral", [ChatMessage("system", "A"), GREETING, QUESTION], "A<turn>user:<turn>assistant:Hello"),
        ("Mistral", [QUESTION, CALLING, RESULT, QUESTION], "7<turn>assistant:OK.<end><turn>user:Hi"),
        ("Mistral", [QUESTION, CALLING, QUESTION], "<end><turn>assistant:OK.<end><turn>user:Hi"),
        ("fallback", [QUESTION, CALLING, RESULT, QUESTION], "7\n</tool_response>\n\nHi"),
    ],
)
def test_roles_are_made_to_alternate_only_for_a_template_that_insists(tmp_path, name, messages, expected):
    assert expected in prompt_of(served_with(tmp_path / "strict", ALTERNATES + TEMPLATES[name]), *messages)
    assert expected not in prompt_of(served_with(tmp_path / "lenient", TEMPLATES[name]), *messages)


@pytest.mark.parametrize(
    ("refuses", "expected"),
    [
        ("false", "none minimal low medium high xhigh max"),
        (
            "enable_thinking and reasoning_effort not in ('low', 'medium', 'xhigh')",
            "none low low medium xhigh xhigh xhigh",
        ),
        ("reasoning_effort | default('none') not in ('none', 'high')", "none high high high high high high"),
    ],
)
def test_an_effort_that_the_template_refuses_becomes_the_nearest_that_it_takes(tmp_path, refuses, expected):
    check = f"{{% if {refuses} %}}{{{{ raise_exception('No.') }}}}{{% endif %}}{{{{ reasoning_effort }}}}"
    served = served_with(tmp_path, check + TEMPLATES["Hermes"])
    prompts = [prompt_of(served, QUESTION, reasoning_effort=effort) for effort in EFFORTS]
    assert [prompt.partition("<")[0] for prompt in prompts] == expected.split()


@pytest.mark.parametrize(
    ("changes", "param"),
    [
        ({"functions": [FunctionSpec("a b")]}, "tools"),
        ({"functions": [FunctionSpec("a")] * 129}, "tools"),
        ({"allowed_tools": ["other"]}, "tool_choice"),
        ({"functions": [], "tool_choice": "required"}, "tool_choice"),
        ({"grammar": 'start: "a"'}, "grammar"),
        ({"continue_final_message": True}, "messages"),
    ],
)
def test_a_bad_request_names_its_fault(tmp_path, changes, param):
    with pytest.raises(ApiError) as raised:
        prepare(replace(REQUEST, **changes), served_with(tmp_path, TEMPLATES["Hermes"]))
    assert (raised.value.status, raised.value.param) == (400, param)
