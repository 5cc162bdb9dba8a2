"""The rules of one hop of one session, without I/O and without tensors. A row is one position's activations."""

from collections.abc import Sequence
from dataclasses import dataclass

from layerswarm.common.sequences import agreement
from layerswarm.protocol.messages import Open, Results, Top
from layerswarm.protocol.seals import running_hashes


class ContradictionError(Exception):
    """The predecessor sent other ids than the client gave as fact."""


@dataclass(frozen=True)
class Work:
    position: int
    ids: list[int]
    rows: list[bytes]
    predict: int  # how many of the final positions need the token that follows
    targets: list[int] | None  # those tokens, when scoring
    earlier: Sequence[int] = ()  # the answer before `position`, if there are penalties
    mask: bytes | None = None


class Hop:
    def __init__(self, plan: Open) -> None:
        self.ids: list[int] = []  # of every position received
        self.digests: list[bytes] = []  # a running hash of the inputs up to each of them
        self.outputs: list[bytes] = []  # of every position computed
        self.id_digests: list[bytes] = []  # running hashes like `digests`, as far as seals have needed them
        self.output_digests: list[bytes] = []
        self.chains: dict[int, bytes] = {}  # the seals that came with positions not yet handed on
        self._inputs: list[bytes] = []  # of the positions between
        self._valid_until: int | None = None  # while work is out: how much of it is still wanted
        self.open(plan)

    def open(self, plan: Open) -> None:
        """Enter an epoch. What agrees with the client's ids is kept."""
        self.plan = plan
        self._truth = list(plan.ids)  # and, on a last hop, its own samples
        self._answered = plan.delivered
        self._handed = len(plan.ids)  # to the first hop, as far as the ring is concerned
        self.budget = plan.budget
        self.mask: tuple[int, bytes] | None = None  # and the position that it is for
        self.sent: int | None = plan.delivered if plan.successor is None else None if plan.epoch else 0
        self.drop_from(agreement(self.ids, plan.ids))
        if self.predicts and self.computed > plan.delivered:  # results were lost on their way to the client
            self.drop_from(plan.delivered)
        if plan.numerics and plan.place:  # these positions need the seals of the new route
            self.drop_from(plan.delivered)
        if plan.key.start == 0:
            self.receive(0, plan.ids, [b""] * len(plan.ids))

    def restore(self, ids: Sequence[int], digests: Sequence[bytes], outputs: Sequence[bytes]) -> None:
        """Hold again what this very hop had computed when it was freed, so that nobody has to send it once more."""
        self.ids = list(ids)
        self.digests = list(digests)
        self.outputs = list(outputs)
        self._inputs = []
        self.open(self.plan)

    @property
    def received(self) -> int:
        return len(self.ids)

    @property
    def computed(self) -> int:
        return len(self.outputs)

    @property
    def waiting(self) -> int:
        """How many positions can be computed now."""
        end = min(self.received, len(self._truth)) if self.plan.is_forced and self.plan.place else self.received
        if self.plan.is_masked and self.predicts:
            end = min(end, self._answered + (self.mask is not None and self.mask[0] == self._answered + 1))
        return max(0, end - self.computed)

    @property
    def predicts(self) -> bool:
        return self.plan.successor is None and self.plan.goal != "forward"

    @property
    def is_decoding(self) -> bool:
        return self.plan.goal == "generate" and self.computed >= len(self.plan.ids)

    def receive(self, position: int, ids: Sequence[int], rows: Sequence[bytes], as_sent: Sequence[bytes] = ()) -> range:
        """Skip what is held already; from the first position that differs, drop everything and append.

        `as_sent` are the rows as they came, if they were of another type. Returns the positions appended.
        """
        if position > self.received:
            return range(0)  # an earlier step was lost; the client will see that this hop does not advance
        facts = (self._truth if self.plan.is_forced else self.plan.ids)[position : position + len(ids)]
        if agreement(facts, ids) < len(facts):
            raise ContradictionError
        samples = self._truth[position : position + len(ids)]
        if (right := agreement(samples, ids)) < len(samples):  # a guess that this hop already knows to be wrong
            ids, rows = ids[:right], rows[:right]
        digests = running_hashes(self.digests[max(0, position - 1) : position], ids, (as_sent or rows)[: len(ids)])
        if (held := agreement(self.digests[position : position + len(ids)], digests)) == len(ids):
            return range(0)
        self.drop_from(position + held)
        self.digests += digests[held:]
        self.ids += ids[held:]
        self._inputs += rows[held:]
        return range(position + held, self.received)

    def learn(self, position: int, facts: Sequence[int]) -> None:
        """Take further ids of a forced session from its client."""
        if self.plan.is_forced and position == len(self._truth):
            self._truth += facts
            if agreement(held := self.ids[position : len(self._truth)], facts) < len(held):
                raise ContradictionError

    def extends(self, position: int, guesses: Sequence[int]) -> bool:
        """Say whether guesses go on from exactly what is held. If not, the ring has overtaken them."""
        held = self.ids[position : position + len(guesses)]
        return position <= self.received and held == list(guesses[: len(held)])

    def drop_from(self, position: int) -> None:
        if position >= self.received:
            return
        del self._inputs[max(0, position - self.computed) :]
        del self.ids[position:], self.digests[position:], self.outputs[position:]
        del self.id_digests[position:], self.output_digests[position:]
        self.chains = {at: chain for at, chain in self.chains.items() if at < position}
        if self._valid_until is not None:
            self._valid_until = min(self._valid_until, position)
        if self.sent is not None and self.plan.successor is not None:
            self.sent = min(self.sent, position)

    @property
    def skippable(self) -> int:
        """How far the prefix cache may take this hop: through the prompt, but not past a result that is due."""
        return min(self.received, self._answered if self.predicts else len(self.plan.ids))

    def skip(self, outputs: Sequence[bytes]) -> None:
        self.outputs += outputs
        del self._inputs[: len(outputs)]

    def take_work(self, limit: int) -> Work:
        position, end = self.computed, self.computed + min(self.waiting, limit)
        predict = max(0, end - max(position, self._answered)) if self.predicts else 0
        following = self.plan.ids[end - predict + 1 : end + 1]
        # Nothing follows the last position; the client discards its score.
        targets = [*following, *[0] * (predict - len(following))] if self.plan.goal == "score" else None
        self._valid_until = end
        sampling, mask = self.plan.sampling, self.mask[1] if self.mask and self.plan.is_masked else None
        earlier = self.ids[sampling.prompt_tokens : position] if predict and sampling.has_penalties else ()
        return Work(position, self.ids[position:end], self._inputs[: end - position], predict, targets, earlier, mask)

    def finish_work(
        self, work: Work, rows: Sequence[bytes], ids: Sequence[int], logprobs: Sequence[float], tops: Sequence[Top] = ()
    ) -> Results | None:
        """Keep what was not dropped meanwhile, and return the results that are now due to the client."""
        valid, self._valid_until = max(0, (self._valid_until or 0) - work.position), None
        self.skip(rows[:valid])
        first_predicted, first_due = work.position + len(work.ids) - work.predict, self._answered
        while ids and first_predicted <= self._answered < min(self.computed, first_predicted + len(ids)):
            token = ids[self._answered - first_predicted]
            self._answered += 1
            if self.plan.goal == "generate" and not self.plan.is_forced:
                self._truth.append(token)
                if self.ids[self._answered : self._answered + 1] != [token]:  # a wrong guess, and all built on it
                    self.drop_from(self._answered)
        if self._answered == first_due:
            return None
        due = slice(first_due - first_predicted, self._answered - first_predicted)
        return Results(
            self.plan.key, self.plan.epoch, first_due, tuple(ids[due]), tuple(logprobs[due]), tuple(tops[due])
        )

    def take_for_ring(self, limit: int) -> tuple[int, tuple[int, ...]] | None:
        """Return the position and ids of the samples that the first hop should get next."""
        position, ids = self._handed, tuple(self._truth[self._handed : min(self.budget, self._handed + limit)])
        self._handed += len(ids)
        return (position, ids) if ids else None

    def take_output(self, limit: int) -> tuple[int, list[int], list[bytes]] | None:
        """Return the position, ids and rows that the successor, or the client, should get next."""
        if self.predicts or self.sent is None or self.sent >= self.computed:
            return None
        position, self.sent = self.sent, min(self.computed, self.sent + limit)
        return position, self.ids[position : self.sent], self.outputs[position : self.sent]
