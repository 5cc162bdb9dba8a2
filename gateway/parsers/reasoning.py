"""Telling a model's thinking from its answer, as the text streams."""

from layerswarm.model.tokenizer import open_end

OPENER, CLOSER = "<think>", "</think>"


class ReasoningParser:
    """Only an answer that begins with thinking has any. Some templates begin it themselves, at the prompt's end."""

    def __init__(self, has_begun: bool) -> None:
        self._phase = "opened" if has_begun else "start"
        self._held = ""

    def feed(self, text: str, *, is_last: bool = False) -> tuple[str, str]:
        """Return what is now known to be thinking, and what to be the answer."""
        text, self._held, thought = self._held + text, "", ""
        if self._phase == "start":
            if text.lstrip().startswith(OPENER):
                text, self._phase = text.lstrip().removeprefix(OPENER), "opened"
            elif OPENER.startswith(text.lstrip()) and not is_last:
                text, self._held = "", text
            else:
                self._phase = "answer"
        if self._phase == "opened" and (text := text.lstrip()):
            self._phase = "thinking"
        if self._phase == "thinking":
            thought, closer, text = text.partition(CLOSER)
            if closer:
                thought, self._phase = thought.rstrip(), "closed"
            elif not is_last:
                safe = len(thought[: open_end(thought, [CLOSER])].rstrip())
                thought, self._held = thought[:safe], thought[safe:]
        if self._phase == "closed" and (text := text.lstrip()):
            self._phase = "answer"
        return thought, text
