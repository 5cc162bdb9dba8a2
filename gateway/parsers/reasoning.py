"""Telling a model's thinking from its answer, as the text streams."""

from dataclasses import dataclass
from typing import Literal

from layerswarm.grammar.calls.layouts import safe_length

OPENER = "<think>"
CLOSER = "</think>"

# Where a prompt leaves the model: free to think, just past the opener, in the middle of a thought, past the closer,
# or in the middle of its answer.
Phase = Literal["start", "opened", "thinking", "closed", "answer"]


@dataclass(frozen=True)
class ThinkingFormat:
    """How a family marks its thinking. With channels, what it says is marked too."""

    opener: str
    closer: str
    padding: str = ""  # what the model writes beside these
    answer_openers: tuple[str, ...] = ()
    preamble_opener: str = ""  # of a remark in front of a call, which ends with `closer`
    efforts: tuple[str, ...] = ()  # the only levels that the model knows, although its template passes on any

    def layouts(self) -> list[str]:
        return [self.opener, self.closer, *self.answer_openers, self.preamble_opener]


THINK_TAGS = ThinkingFormat(OPENER, CLOSER, "\n")
HARMONY_CHANNELS = ThinkingFormat(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    answer_openers=("<|channel|>final<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
    preamble_opener="<|channel|>commentary<|message|>",
    efforts=("low", "medium", "high"),
)
THINKING_FORMATS = (
    THINK_TAGS,
    ThinkingFormat("[THINK]", "[/THINK]"),
    ThinkingFormat("<|channel>thought", "<channel|>", "\n"),
)


class ReasoningParser:
    """Only an answer that begins with thinking has any. Some templates begin it themselves, at the prompt's end."""

    def __init__(self, thinking: ThinkingFormat, phase: Phase) -> None:
        self._opener = thinking.opener
        self._closer = thinking.closer
        self._phase: Phase = "start" if phase == "closed" else phase
        self._held = ""

    def feed(self, text: str, *, is_last: bool = False) -> tuple[str, str]:
        """Return what is now known to be thinking, and what to be the answer."""
        text = self._held + text
        self._held = ""
        thought = ""
        if self._phase == "start":
            if text.lstrip().startswith(self._opener):
                text = text.lstrip().removeprefix(self._opener)
                self._phase = "opened"
            elif self._opener.startswith(text.lstrip()) and not is_last:
                self._held = text
                text = ""
            else:
                self._phase = "answer"
        if self._phase == "opened":
            text = text.lstrip()
            if text:
                self._phase = "thinking"
        if self._phase == "thinking":
            thought, closer, text = text.partition(self._closer)
            if closer:
                thought = thought.rstrip()
                self._phase = "closed"
            elif not is_last:
                safe = len(thought[: safe_length(thought, self._closer)].rstrip())
                self._held = thought[safe:]
                thought = thought[:safe]
        if self._phase == "closed":
            text = text.lstrip()
            if text:
                self._phase = "answer"
        return thought, text
