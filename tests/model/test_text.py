import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from layerswarm.common.errors import LocalError
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.tokenizer import StopStrings, Tokenizer
from support import checkpoints

TEMPLATE = """{{ bos_token }}
{% if tools %}
    {% for tool in tools %}
{{ tool | tojson }} {{ tool.function | tojson(indent=2, sort_keys=true) }}
    {% endfor %}
{% endif %}
{{ strftime_now("%Y") }} {{ documents is none }} {{ enable_thinking }}
{% for message in messages %}
    {% if message.role == "skip" %}{% continue %}{% endif %}
    {% if message.role == "bad" %}{{ raise_exception("Roles must alternate") }}{% endif %}
  <{{ message.role }}> {{ message.content is defined }}
    {% generation %}
    {{ message.content }}{% for call in message.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}
    {% endgeneration %}
    {{- eos_token }}
{% endfor %}
{% if add_generation_prompt %}go{% endif %}
"""
TOOLS = [{"type": "function", "function": {"name": "größe", "description": "<a & 'b'>", "parameters": {}}}]
MESSAGES = [
    {"role": "user", "content": "中 {{ 1 + 1 }} <b>"},
    {"role": "skip", "content": "no"},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "f", "arguments": {"z": "é", "a": 1}}}],
    },
    {"role": "tool", "content": "42"},
]


def with_template(tiny, folder, place):
    checkpoints.copy_of(tiny, folder, weights=False)
    config = {
        "bos_token": {"content": "<turn>", "__type": "AddedToken"},
        "eos_token": "<end>",
        "chat_template": TEMPLATE,
    }
    if place == "list":
        named = {"default": TEMPLATE, "tool_use": "T" + TEMPLATE}
        config["chat_template"] = [{"name": name, "template": text} for name, text in named.items()]
    if place == "files":
        (folder / "chat_template.jinja").write_text("F" + TEMPLATE, newline="\r\n")
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates" / "tool_use.jinja").write_text("T" + TEMPLATE)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize("place", ["string", "list", "files"])
def test_templates_render_as_in_transformers(tiny, tmp_path, place, tools):
    folder = with_template(tiny, tmp_path / "model", place)
    expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        MESSAGES, tools=tools, tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    assert (
        Tokenizer(open_checkpoint(folder, tmp_path)).template.render(MESSAGES, tools, {"enable_thinking": False})
        == expected
    )


def test_a_templates_own_complaint_reaches_the_caller(tiny, tmp_path):
    template = Tokenizer(open_checkpoint(with_template(tiny, tmp_path / "model", "string"), tmp_path)).template
    with pytest.raises(LocalError, match="Roles must alternate"):
        template.render([{"role": "bad", "content": ""}])


@pytest.mark.parametrize(
    ("pieces", "given", "matched"),
    [
        (["aE", "N", "Dz"], ["a", "", ""], True),
        (["aE", "N", "x"], ["a", "", "ENx"], False),
        (["EE", "ND"], ["E", ""], True),
        (["a!bEND"], ["a"], True),
    ],
)
def test_text_that_may_begin_a_stop_string_is_held_back(pieces, given, matched):
    stops = StopStrings(["END", "!"])
    assert ([stops.feed(piece) for piece in pieces], stops.matched) == (given, matched)


def test_threads_that_encode_a_tokenizers_first_chats_together_get_the_right_ids(tiny, tmp_path, monkeypatch):
    checkpoint = open_checkpoint(tiny, tmp_path)
    messages = [{"role": "user", "content": "Hello"}]
    expected = Tokenizer(checkpoint).encode_chat(messages)
    tokenizer = Tokenizer(checkpoint)
    # From Python 3.12 on, `cached_property` has no lock, so each thread could make a secret of its own.
    monkeypatch.setattr("layerswarm.model.tokenizer.Markup", None)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(tokenizer.encode_chat, [messages] * 4)) == [expected] * 4
