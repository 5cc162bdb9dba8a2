"""Telling a model's thinking from its answer, as the text streams."""

from layerswarm.model.tokenizer import open_end

OPENER = "<think>"
CLOSER = "</think>"


class ReasoningParser:
    """Only an answer that begins with thinking has any. Some templates begin it themselves, at the prompt's end."""

    def __init__(self, has_begun: bool) -> None:
        self._phase = "opened" if has_begun else "start"
        self._held = ""

    def feed(self, text: str, *, is_last: bool = False) -> tuple[str, str]:
        """Return what is now known to be thinking, and what to be the answer."""
        text = self._held + text
        self._held = ""
        thought = ""
        if self._phase == "start":
            if text.lstrip().startswith(OPENER):
                text = text.lstrip().removeprefix(OPENER)
                self._phase = "opened"
            elif OPENER.startswith(text.lstrip()) and not is_last:
                self._held = text
                text = ""
            else:
                self._phase = "answer"
        if self._phase == "opened":
            text = text.lstrip()
            if text:
                self._phase = "thinking"
        if self._phase == "thinking":
            thought, closer, text = text.partition(CLOSER)
            if closer:
                thought = thought.rstrip()
                self._phase = "closed"
            elif not is_last:
                safe = len(thought[: open_end(thought, [CLOSER])].rstrip())
                self._held = thought[safe:]
                thought = thought[:safe]
        if self._phase == "closed":
            text = text.lstrip()
            if text:
                self._phase = "answer"
        return thought, text
