"""Chat templates, rendered as transformers renders them, but under limits on time and memory."""

import contextvars
import datetime
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser

from layerswarm.common.errors import LocalError, printable
from layerswarm.model.encoding.added_tokens import special_tokens as special_tokens
from layerswarm.model.encoding.allowance import Allowance, LimitError, current_allowance
from layerswarm.model.encoding.markup import Markup
from layerswarm.model.encoding.sandbox import LimitedEnvironment
from layerswarm.model.families.templates import BY_GGUF_ARCHITECTURE, BY_MODEL_TYPE
from layerswarm.model.gguf.source import GgufSource
from layerswarm.model.sources.source import Source, read_json, read_text

Messages = Sequence[Mapping[str, Any]]


class TemplateLimitError(LocalError):
    """A render was stopped at a limit, which can take seconds. A template's own refusals are quick."""


class _GenerationTag(jinja2.ext.Extension):
    """Marks the assistant's text for training; here it only emits its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _environment() -> LimitedEnvironment:
    environment = LimitedEnvironment([_GenerationTag, jinja2.ext.loopcontrols])
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return environment


class ChatTemplate:
    """A model's chat templates: the default one, and perhaps another for conversations with tools."""

    def __init__(self, source: Source) -> None:
        self._name = source.name
        self._special_tokens = special_tokens(source)
        self._templates = _read_templates(source)
        self._compiled: dict[tuple[str, Markup | None], jinja2.Template] = {}

    @property
    def exists(self) -> bool:
        return "default" in self._templates

    def text(self, *, with_tools: bool) -> str:
        return self._templates.get("tool_use" if with_tools else "default", self._templates["default"])

    def parse(self) -> list[jinja2.nodes.Template]:
        """Return the syntax trees. A template that has none is reported when it is rendered."""
        trees = []
        for text in self._templates.values():
            with suppress(jinja2.TemplateError, RecursionError):
                trees.append(_environment().parse_plain(text))
        return trees

    def render(
        self, messages: Messages, tools: Sequence[Any] | None = None, variables: Mapping[str, Any] | None = None
    ) -> str:
        """Return the prompt as text, in which nothing tells markup from messages. `encode_chat` keeps them apart."""
        return "".join(self.render_pieces(messages, tools, variables))

    def render_pieces(
        self,
        messages: Messages,
        tools: Sequence[Any] | None = None,
        variables: Mapping[str, Any] | None = None,
        markup: Markup | None = None,
    ) -> Iterator[str]:
        """Yield the prompt piece by piece. With `markup`, the template's own control tokens come as marks."""
        if not self.exists:
            raise LocalError(f"{self._name} has no chat template. Use generate() to continue plain text.")
        check_messages(messages)
        text = self.text(with_tools=tools is not None)
        plain = [{key: value for key, value in message.items() if value is not None} for message in messages]
        if not isinstance(variables or {}, Mapping):
            raise LocalError('template_variables must be a dict, such as {"enable_thinking": False}.')
        named = {name: markup.mark(token) if markup else token for name, token in self._special_tokens.items()}
        settings = {"documents": None, "add_generation_prompt": True, **named, **(variables or {})}
        try:
            template = _limited_context(Allowance(None)).run(self._compile, text, markup)
            yield from _render_limited(template, settings | {"messages": plain, "tools": tools})
        except Exception as error:  # a template is the model author's code, and can raise anything
            reason = markup.unmark(str(error)) if markup else str(error)
            kind = TemplateLimitError if isinstance(error, LimitError) else LocalError
            raise kind(f"The chat template of {self._name} refused: {printable(reason)}") from None

    def _compile(self, text: str, markup: Markup | None) -> jinja2.Template:
        if (text, markup) not in self._compiled:
            environment = _environment()
            tree = environment.parse_limited(text)
            self._compiled[text, markup] = (
                markup.compile(tree, environment) if markup else environment.from_string(tree)
            )
        return self._compiled[text, markup]


def _limited_context(allowance: Allowance) -> contextvars.Context:
    context = contextvars.Context()
    context.run(current_allowance.set, allowance)
    return context


def _render_limited(template: jinja2.Template, inputs: dict[str, Any]) -> Iterator[str]:
    allowance = Allowance(inputs)
    context = _limited_context(allowance)
    pieces = template.generate(inputs)
    size = 0
    for piece in iter(lambda: context.run(next, pieces, None), None):
        size += len(piece)
        allowance.check_size(size)
        yield piece


def check_messages(messages: Messages) -> None:
    if not isinstance(messages, list | tuple) or not messages or not all(map(_is_message, messages)):
        raise LocalError('Messages must be a list of at least one, such as [{"role": "user", "content": "Hi"}].')


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and isinstance(message.get("role"), str)


def _read_templates(source: Source) -> dict[str, str]:
    default = read_text(source, "chat_template.jinja")
    templates = _stored_templates(source) if default is None else {"default": default}
    if not templates:
        own = _built_in_template(source)
        templates = {} if own is None else {"default": own}
    if "default" in templates:
        tool_use = read_text(source, "additional_chat_templates/tool_use.jinja")
        if tool_use:
            templates["tool_use"] = tool_use
    return templates


def _built_in_template(source: Source) -> str | None:
    if isinstance(source, GgufSource):
        return BY_GGUF_ARCHITECTURE.get(str(source.header.metadata.get("general.architecture")))
    return BY_MODEL_TYPE.get(str((read_json(source, "config.json") or {}).get("model_type")))


def _stored_templates(source: Source) -> dict[str, str]:
    stored = None
    for file in ("tokenizer_config.json", "chat_template.json", "processor_config.json"):
        settings = read_json(source, file) or {}
        if settings.get("chat_template"):
            stored = settings["chat_template"]
            break
    if isinstance(stored, list):
        stored = {str(each.get("name")): each.get("template") for each in stored if isinstance(each, dict)}
    named = stored if isinstance(stored, dict) else {"default": stored}
    texts = {name: named.get(name) for name in ("default", "tool_use")}
    return {name: text for name, text in texts.items() if isinstance(text, str)}
