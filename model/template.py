"""Chat templates, rendered as transformers renders them."""

import datetime
import json
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from layerswarm.model.source import Source, read_json, read_text
from layerswarm.protocol.errors import LocalError, printable

Messages = Sequence[Mapping[str, Any]]


class _GenerationTag(jinja2.ext.Extension):
    """Marks the assistant's text for training; here it only emits its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@cache
def _compile(text: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return environment.from_string(text)


def special_tokens(source: Source) -> dict[str, str]:
    """Return the texts of `bos_token`, `eos_token` and the like."""
    configured = read_json(source, "tokenizer_config.json") or {}
    mapped = {} if "added_tokens_decoder" in configured else read_json(source, "special_tokens_map.json") or {}
    named = {key: value for key, value in (configured | mapped).items() if key.endswith("_token")}
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


class ChatTemplate:
    def __init__(self, source: Source) -> None:
        self._name = source.name
        self._special_tokens = special_tokens(source)
        self._templates = _read_templates(source)

    @property
    def exists(self) -> bool:
        return "default" in self._templates

    def text(self, *, with_tools: bool) -> str:
        return self._templates.get("tool_use" if with_tools else "default", self._templates["default"])

    def render(
        self, messages: Messages, tools: Sequence[Any] | None = None, variables: Mapping[str, Any] | None = None
    ) -> str:
        if not self.exists:
            raise LocalError(f"{self._name} has no chat template. Use generate() to continue plain text.")
        if not isinstance(messages, list | tuple) or not messages or not all(map(_is_message, messages)):
            raise LocalError('Messages must be a list of at least one, such as [{"role": "user", "content": "Hi"}].')
        text = self.text(with_tools=tools is not None)
        plain = [{key: value for key, value in message.items() if value is not None} for message in messages]
        if not isinstance(variables or {}, Mapping):
            raise LocalError('template_variables must be a dict, such as {"enable_thinking": False}.')
        settings = {"documents": None, "add_generation_prompt": True, **self._special_tokens, **(variables or {})}
        try:
            return _compile(text).render(settings, messages=plain, tools=tools)
        except Exception as error:  # a template is the model author's code, and can raise anything
            raise LocalError(f"The chat template of {self._name} refused: {printable(str(error))}") from None


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and isinstance(message.get("role"), str)


def _read_templates(source: Source) -> dict[str, str]:
    if (default := read_text(source, "chat_template.jinja")) is not None:
        tool_use = read_text(source, "additional_chat_templates/tool_use.jinja")
        return {"default": default} | ({"tool_use": tool_use} if tool_use else {})
    stored = (read_json(source, "tokenizer_config.json") or {}).get("chat_template")
    stored = stored or (read_json(source, "chat_template.json") or {}).get("chat_template")
    if isinstance(stored, list):
        return {each["name"]: each["template"] for each in stored if isinstance(each, dict) and "template" in each}
    return {"default": stored} if isinstance(stored, str) else {}
