"""Finding tool calls in an answer's text as it streams. What turns out to be no call stays text."""

import json
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from layerswarm.gateway.parsers.tool_formats import MISTRAL, ToolFormat
from layerswarm.model.tokenizer import open_end

_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([\w.-]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
_NAMED = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*(?=\{)")
_BECOMING_NAMED = re.compile(r"[\w.-]+(?:\[[\w\[\]]*\s*)?")
_FILLER = " \t\r\n[],;"


class CallBegins(NamedTuple):
    """The answer starts a call of this function."""

    name: str


class Arguments(NamedTuple):
    """More of the present call's arguments, as JSON text."""

    text: str


Event = str | CallBegins | Arguments


class _Nesting:
    """Finds where a JSON object ends."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def end_in(self, text: str) -> int | None:
        for index, character in enumerate(text):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
                continue
            self._in_string = character == '"'
            self._depth += (character in "{[") - (character in "}]")
            if not self._depth:
                return index + 1
        return None


class ToolCallParser:
    """Each state is a method that takes what it can of `_text`, and returns whether to go on."""

    def __init__(self, tool_format: ToolFormat, names: Collection[str]) -> None:
        self.complete_calls = 0
        self._format = tool_format
        self._names = names
        self._text = ""
        self._skipped = ""  # what is skipped becomes text again if no call follows
        self._events: list[Event] = []
        self._nesting = _Nesting()
        self._scanned = 0
        self._is_bare = False
        self._in_object = False
        self._state = self._at_start if tool_format.may_be_bare else self._in_text

    def feed(self, text: str) -> list[Event]:
        self._text += text
        while self._text and self._state():
            pass
        events = self._events
        self._events = []
        return [event for event in events if event != ""]

    def finish(self) -> Iterator[Event]:
        rest = self._skipped + self._text
        if rest and not (self.complete_calls and self._state in (self._between_calls, self._after_arguments)):
            yield rest

    def _take(self, count: int) -> str:
        taken = self._text[:count]
        self._text = self._text[count:]
        return taken

    def _at_start(self) -> bool:
        first = self._text.lstrip()[:1]
        if not first:
            return False
        self._is_bare = first == "{"
        self._state = self._between_calls if self._is_bare else self._in_text
        return True

    def _in_text(self) -> bool:
        opener = self._format.opener
        found = self._text.find(opener)
        before = self._text[: found if found >= 0 else open_end(self._text, [opener])].rstrip()
        self._events.append(self._take(len(before)))
        if found >= 0:
            self._skipped = self._take(found - len(before) + len(opener))
            self._state = self._between_calls
            self._is_bare = False
        return found >= 0

    def _between_calls(self) -> bool:
        text = self._text
        tags = [tag for tag in (self._format.opener, self._format.closer) if tag]
        tag = next((tag for tag in tags if text.startswith(tag)), None)
        if tag:
            self._skipped += self._take(len(tag))
        elif any(tag.startswith(text) for tag in tags):
            return False
        elif text[0] in _FILLER:
            self._skipped += self._take(1)
        elif text[0] == "{":
            self._state = self._in_head
            self._nesting = _Nesting()
            self._scanned = 0
        elif self._format.opener == MISTRAL.opener:
            return self._at_name()
        else:
            self._give_up()
        return True

    def _at_name(self) -> bool:
        """Mistral's later models write the function's name in front of its arguments."""
        named = _NAMED.match(self._text)
        if named:
            self._begin(named, in_object=False)
        elif _BECOMING_NAMED.fullmatch(self._text):
            return False
        else:
            self._give_up()
        return True

    def _in_head(self) -> bool:
        head = _HEAD.match(self._text)
        if head and (head[1] in self._names or not self._is_bare):
            self._begin(head, in_object=True)
            return True
        end = self._nesting.end_in(self._text[self._scanned :])
        if end is None:
            self._scanned = len(self._text)
            return False
        self._take_whole(self._scanned + end)
        return True

    def _take_whole(self, end: int) -> None:
        """The keys are in another order than usual, or there are other keys."""
        try:
            call = json.loads(self._text[:end])
        except (ValueError, RecursionError):
            call = {}
        name = call.get("name")
        arguments = call.get("arguments", call.get("parameters"))
        if not isinstance(name, str) or (self._is_bare and (name not in self._names or arguments is None)):
            self._give_up()
            return
        self._take(end)
        text = arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)
        self._events += [CallBegins(name), Arguments(text)]
        self.complete_calls += 1
        self._skipped = ""
        self._state = self._between_calls

    def _begin(self, head: re.Match[str], *, in_object: bool) -> None:
        self._take(head.end())
        self._events.append(CallBegins(head[1]))
        self._skipped = ""
        self._in_object = in_object
        self._state = self._in_arguments
        self._nesting = _Nesting()

    def _in_arguments(self) -> bool:
        end = self._nesting.end_in(self._text)
        self._events.append(Arguments(self._take(end or len(self._text))))
        if end is not None:
            self.complete_calls += 1
            self._state = self._after_arguments if self._in_object else self._between_calls
        return True

    def _after_arguments(self) -> bool:
        found = re.search("[}<]", self._text)
        if found is not None:  # a tag, if the model left out the last brace
            self._take(found.start() + (found[0] == "}"))
            self._state = self._between_calls
        return found is not None

    def _give_up(self) -> None:
        is_tail = self.complete_calls and not self._skipped.rstrip(_FILLER).endswith(self._format.opener)
        self._events.append(self._skipped[len(self._skipped.rstrip("[")) :] if is_tail else self._skipped)
        self._skipped = ""
        self._state = self._in_text
