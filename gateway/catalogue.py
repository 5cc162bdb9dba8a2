"""The models that the gateway serves, and how the swarm stands with each."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from layerswarm.client import AsyncSwarm, LocalError, SwarmError
from layerswarm.client.discovery.connection import Connection
from layerswarm.client.discovery.survey import ModelStatus, survey
from layerswarm.common.errors import printable
from layerswarm.common.tasks import Tasks
from layerswarm.gateway.core.names import is_pattern, match_name, resolve
from layerswarm.gateway.errors import ApiError
from layerswarm.gateway.served import Served
from layerswarm.model.adapters.config import names_base
from layerswarm.model.checkpoint import explain_not_on_hub, is_on_hub
from layerswarm.model.sources.backoff import run_stoppably

log = logging.getLogger(__name__)

FRESH_S = 1.0
RETRY_S = 300.0
MAX_MODELS = 20

Standing = Sequence[tuple[ModelStatus, Served | None]]  # each of the swarm's models, with the gateway's if it serves it


def _names_its_base(adapted: Served, base: Served) -> bool:
    adapter = adapted.swarm.adapter
    return adapter is not None and names_base(adapter.config, base.name)


class Catalogue:
    """Without `models`, it takes up each of the swarm's whose config and tokenizer the hub or its cache has."""

    def __init__(
        self,
        connection: Connection,
        models: Sequence[str],
        make_swarm: Callable[[str], AsyncSwarm],
        cache: Path,
        trust: Collection[str] | None = None,
        aliases: Mapping[str, str] | None = None,
        adapters: Mapping[str, str] | None = None,
    ) -> None:
        self.served: list[Served] = []
        self.adapted: dict[Served, Served] = {}  # each model with an adapter, and its base
        self._adapters = adapters or {}
        self._trust = trust
        self._aliases = aliases or {}
        self._connection = connection
        self._models = models
        self._make_swarm = make_swarm
        self._cache = cache
        self._survey: tuple[asyncio.Task[list[ModelStatus]], float] | None = None
        self._tried_at: dict[tuple[str, str], float] = {}
        self._taking_up = asyncio.Lock()
        self._now = asyncio.get_running_loop().time
        self._tasks = Tasks()

    async def start(self) -> None:
        for model in dict.fromkeys(self._models):
            await self._open(model)
        statuses = [] if self._models else await self.statuses()
        if statuses:
            await self._take_up(statuses)
            if not self.served:
                raise LocalError(explain_not_on_hub(each.name for each in statuses[:MAX_MODELS]))
        for name, adapter in self._adapters.items():
            await self._add_adapter(name, adapter)
        if self._models:
            self._check_aliases()

    async def _add_adapter(self, name: str, adapter: str) -> None:
        """Its base is the one model that it fits or, among several, the one that it names."""
        flag = f"--adapter {printable(name, 100)}"
        if any(name in each.names for each in self.served):
            raise LocalError(f"{flag} has the name of a model.")
        fitting = {}
        problem = "The swarm serves no model yet. Name its base with --model."
        for base in self.served:
            try:
                fitting[await base.with_adapter(name, adapter)] = base
            except LocalError as error:
                problem = str(error)
        if not fitting:
            raise LocalError(f"{flag}: {problem}")
        named = {each: base for each, base in fitting.items() if _names_its_base(each, base)}
        if len(named or fitting) > 1:
            models = " and ".join(base.name for base in fitting.values())
            raise LocalError(f"{flag} fits {models}. Name one as its base_model_name_or_path.")
        self.adapted.update(named or fitting)

    def _check_aliases(self) -> None:
        for alias, target in self._aliases.items():
            try:
                is_known = match_name(target, self._names([])) is not None
            except ApiError as error:
                raise LocalError(f"--alias {alias}: {error}") from None
            if not is_known:
                raise LocalError(f"--alias {alias} names {target}, which is not among the models given with --model.")

    async def _open(self, model: str) -> None:
        swarm = await self._make_swarm(model).start()
        try:
            self.served.append(await asyncio.to_thread(Served, swarm, model))
        except BaseException:
            await swarm.close()
            raise

    async def statuses(self) -> list[ModelStatus]:
        """However many ask, the swarm's nodes are asked at most once a second."""
        if self._survey is None or (self._survey[0].done() and self._now() > self._survey[1] + FRESH_S):
            self._survey = self._tasks.spawn(survey(self._connection, self._trust)), self._now()
        return await asyncio.shield(self._survey[0])

    async def _take_up(self, statuses: Sequence[ModelStatus]) -> None:
        async with self._taking_up:
            self._tried_at = {key: at for key, at in self._tried_at.items() if self._now() < at + RETRY_S}
            for status in statuses:
                name = status.name_on_hub
                key = (name, status.fingerprint.config)
                is_served = any(name in s.names for s in self.served)
                if is_served or key in self._tried_at or max(len(self.served), len(self._tried_at)) >= MAX_MODELS:
                    continue
                try:
                    if await run_stoppably(asyncio.to_thread, partial(is_on_hub, *key, self._cache)):
                        await self._open(name)
                except SwarmError as error:
                    log.warning("%s is not served. %s", printable(status.name, 100), error)
                self._tried_at[key] = self._now()

    async def standing(self) -> Standing:
        statuses = await self.statuses()
        if not self._models:
            await self._take_up(statuses)
        return [(s, next((each for each in self.served if each.swarm.uses(s.fingerprint)), None)) for s in statuses]

    async def covered(self) -> dict[str, tuple[ModelStatus, Served]]:
        """Return the models that the swarm can run now, by the names to list: their own, and then their aliases."""
        standing = await self.standing()
        covered = {served: status for status, served in standing if served and not status.missing()}
        covered |= {served: covered[base] for served, base in self.adapted.items() if base in covered}
        listed = {served.name: (status, served) for served, status in covered.items()}
        for alias, target in self._aliases.items():
            with suppress(ApiError):
                served = match_name(target, self._names(standing))
                if served in covered and not is_pattern(alias):
                    listed.setdefault(alias, (covered[served], served))
        return listed

    def _names(self, standing: Standing) -> dict[Served, set[str]]:
        """A model also goes by the name that the swarm's nodes give it."""
        names = {served: set(served.names) for served in (*self.served, *self.adapted)}
        for status, served in standing:
            if served is not None:
                names[served].add(status.name)
        return names

    async def find(self, name: str) -> Served:
        """Asking the swarm can take seconds, so it is asked only if it could change what a name means."""
        if self._models and len(self.served) == 1 and not self.adapted:
            found = self._resolve(name, [])
        else:
            whole_aliases = {alias: target for alias, target in self._aliases.items() if not is_pattern(alias)}
            found = resolve(name, self._names([]), whole_aliases)
        found = found or self._resolve(name, await self.standing())
        if found:
            return found
        known = ", ".join(each.name for each in (*self.served, *self.adapted)) or "none yet"
        raise ApiError(
            404, f"There is no model '{printable(name, 100)}' here. There is: {known}.", "model", "model_not_found"
        )

    def _resolve(self, name: str, standing: Standing) -> Served | None:
        """With only one model, the name may be left out."""
        found = resolve(name, self._names(standing), self._aliases)
        return found or (self.served[0] if not name and len(self.served) == 1 else None)

    async def aclose(self) -> None:
        await self._tasks.close()
        for served in self.served:
            await served.swarm.close()
