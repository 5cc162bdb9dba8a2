"""What an open client holds: the model's small files, its place in the swarm, and its workers."""

import threading
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from layerswarm.client.decoding.drafting import DraftHistory, Drafting, load_draft_model
from layerswarm.client.decoding.grammar import Grammars
from layerswarm.client.discovery.connection import Connection, client_host, read_join
from layerswarm.client.discovery.directory import Directory
from layerswarm.client.discovery.prefix_affinity import PrefixAffinity
from layerswarm.client.launcher import Launcher
from layerswarm.client.prompts import PromptEncoder
from layerswarm.client.session.dispatcher import Dispatcher
from layerswarm.client.settings import Settings
from layerswarm.model.cache import resolve_cache
from layerswarm.model.checkpoint import Checkpoint, open_checkpoint
from layerswarm.model.sources.backoff import run_stoppably
from layerswarm.model.sources.source import MissingWeightsError
from layerswarm.model.spec import ModelSpec
from layerswarm.model.tokenizer import Tokenizer
from layerswarm.protocol.host import Compute, Host

if TYPE_CHECKING:  # it needs the engine, which a client may lack
    from layerswarm.client.decoding.draft_model import DraftModel


@dataclass(frozen=True)
class Runtime:
    """Everything that lives from `AsyncSwarm.start` to `close`."""

    spec: ModelSpec
    tokenizer: Tokenizer
    prompts: PromptEncoder
    grammars: Grammars
    connection: Connection
    directory: Directory
    drafting: Drafting
    launcher: Launcher
    background: Compute

    async def close(self) -> None:
        await self.launcher.close()
        self.grammars.close()
        await self.directory.close()
        await self.connection.close()
        self.drafting.close()


async def open_runtime(
    settings: Settings, host: Host | None, prefix_affinity: PrefixAffinity, draft_history: DraftHistory
) -> Runtime:
    """Read the model's small files and join the swarm. Without a `host`, the client runs on this machine."""
    addresses = read_join(settings.join)
    host = host or client_host(settings.home)
    connection = Connection(host, addresses, settings.secret)
    try:
        checkpoint, tokenizer, weights = await run_stoppably(host.compute, partial(_read_model, settings))
        directory = Directory(connection, checkpoint.source.name, checkpoint.config_key, weights, settings.trust)
        await connection.join()
        draft_model = await _load_draft_model(settings, tokenizer, host.compute)
    except BaseException:
        await connection.close()
        raise
    background = host.background or host.compute
    dispatcher = Dispatcher(connection, directory, settings.timing)
    drafting = Drafting(draft_model, draft_history, host.compute)
    return Runtime(
        spec=checkpoint.spec,
        tokenizer=tokenizer,
        prompts=PromptEncoder(tokenizer, checkpoint.spec, background),
        grammars=Grammars(checkpoint, tokenizer),
        connection=connection,
        directory=directory,
        drafting=drafting,
        launcher=Launcher(settings, dispatcher, tokenizer, drafting, prefix_affinity, background),
        background=background,
    )


def _read_model(settings: Settings) -> tuple[Checkpoint, Tokenizer, str | None]:
    """The last is the hash of the weights, unless the model's folder has none."""
    checkpoint = open_checkpoint(settings.model, resolve_cache(settings.cache, settings.home))
    try:
        weights = checkpoint.weights(settings.track)[0].weights
    except MissingWeightsError:
        weights = None
    return checkpoint, Tokenizer(checkpoint), weights


async def _load_draft_model(settings: Settings, tokenizer: Tokenizer, compute: Compute) -> "DraftModel | None":
    if settings.draft_model is None:
        return None
    cache = resolve_cache(settings.cache, settings.home)
    stop = threading.Event()
    try:
        return await compute(partial(load_draft_model, settings.draft_model, tokenizer, cache, settings.track, stop))
    except BaseException:
        stop.set()
        raise
