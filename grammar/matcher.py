"""Following one answer through a grammar, token by token."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

from layerswarm.grammar.refusals import NO_TEXT_FITS, cause_of
from layerswarm.grammar.rules import GrammarError

if TYPE_CHECKING:
    from llguidance import LLMatcher


def mask_allows(mask: bytes, token: int) -> bool:
    byte, bit = divmod(token, 8)
    return byte < len(mask) and bool((mask[byte] >> bit) & 1)


class BaseMatcher(ABC):
    """`push` and `mask` are quick. `compute` can take seconds, so an event loop leaves it to another thread."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.violation: str | None = None  # what is wrong with the answer if it ends here
        self._mask = b""

    def copy(self) -> Self:
        other = copy.copy(self)
        other.tokens = list(self.tokens)
        return other

    def mask(self) -> bytes:
        """Return the tokens that may come next, a bit for each. It is empty between `push` and `compute`."""
        return self._mask

    def push(self, token: int) -> None:
        self.tokens.append(token)
        self._mask = b""

    @abstractmethod
    def compute(self) -> None:
        """Work out `violation`, and last the mask. Raises a SwarmError if the answer cannot go on."""

    def take(self, token: int) -> str | None:
        """Push and compute. Return what is wrong, if the answer cannot go on."""
        self.push(token)
        try:
            self.compute()
        except GrammarError as error:
            return str(error)
        return None


class Matcher(BaseMatcher):
    """Runs llguidance in this process. Given its matcher and a mask, `check` says why the answer may not end."""

    def __init__(
        self,
        matcher: "LLMatcher",
        label: str = "the grammar",
        check: "Callable[[LLMatcher, bytes], str | None] | None" = None,
    ) -> None:
        super().__init__()
        self._matcher = matcher
        self._label = label
        self._check = check
        self._consumed = 0
        self._mask = matcher.compute_bitmask()

    def copy(self) -> Self:
        other = super().copy()
        other._matcher = self._matcher.deep_copy()
        return other

    def compute(self) -> None:
        self._matcher.consume_tokens(self.tokens[self._consumed :])
        self._consumed = len(self.tokens)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            cause = cause_of(self._matcher.get_error())
            if cause == NO_TEXT_FITS:
                cause = "no text that begins as the answer does fits it, as when a rule or a $ref only refers to itself"
            raise GrammarError(f"The answer cannot go on under {self._label}: {cause}.")
        self.violation = self._check(self._matcher, mask) if self._check else None
        self._mask = mask
