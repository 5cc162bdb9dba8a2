"""`layerswarm chat`."""

import asyncio
import logging
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from layerswarm.cli import options
from layerswarm.cli.chat_prompt import HELP, command_in, piped_messages, typed_messages
from layerswarm.cli.console import track
from layerswarm.cli.options import option
from layerswarm.cli.text import format_hop_times
from layerswarm.common.errors import LocalError, SwarmError
from layerswarm.common.system.loop import run_loop
from layerswarm.model.cache import resolve_cache
from layerswarm.protocol.identity.saved_swarm import saved_unless_told

if TYPE_CHECKING:
    from layerswarm.client import Stream, Swarm
    from layerswarm.client.options import Options
    from layerswarm.model.template import Messages
    from layerswarm.protocol.messages import Precision

log = logging.getLogger(__name__)


def chat(
    prompt: Annotated[str | None, typer.Argument(metavar="PROMPT", help="Without one, hold a conversation.")] = None,
    model: options.Model = None,
    join: options.Join = None,
    system: Annotated[str | None, option("--system", "A system message.", "TEXT")] = None,
    max_tokens: Annotated[int | None, option("--max-tokens", "The longest answer.", "N")] = None,
    temperature: Annotated[
        float | None, option("--temperature", "0 always takes the likeliest token (default: 0.7).", "T")
    ] = None,
    top_p: Annotated[float | None, option("--top-p", "Sample among the likeliest tokens up to P.", "P")] = None,
    top_k: Annotated[int | None, option("--top-k", "Sample among the K likeliest tokens.", "K")] = None,
    seed: options.Seed = None,
    wait: options.Wait = 10,
    min_precision: options.MinPrecision = None,
    show_route: Annotated[
        bool, option("--show-route", "After each answer, print its route and the time per hop.")
    ] = False,
    home: options.Home = None,
    secret_file: options.SecretFile = None,
    draft: options.Draft = "ngram",
    wire: options.Wire = options.WireName.bf16,
    trust: options.Trust = None,
    audit: options.Audit = options.DEFAULT_AUDIT,
    verbose: options.Verbose = False,
    parse_special: Annotated[
        bool, option("--parse-special", "Take control strings in messages, such as <|im_end|>, as control tokens.")
    ] = False,
    model_defaults: Annotated[
        bool, option("--model-defaults", "Take the sampling options that are left out from generation_config.json.")
    ] = False,
    adapter: Annotated[str | None, option("--adapter", "A PEFT LoRA: a folder or a hub name.", "ADAPTER")] = None,
) -> None:
    """Ask the swarm. Every node on the route sees the prompt and the answer."""
    from layerswarm.client import Swarm

    if prompt is not None and not prompt.strip():
        raise LocalError("The prompt is empty.")
    chosen: Options = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "top_k": top_k,
        "seed": seed,
        "model_defaults": model_defaults,
    }
    lowest: Precision | None = min_precision.value if min_precision else None
    with Swarm(
        choose_model(model, join or [], home, secret_file, trust),
        join or [],
        secret_file=secret_file,
        wait=wait,
        min_precision=lowest,
        trust=trust,
        audit=audit,
        draft=options.read_draft(draft),
        wire=wire.value,
        adapter=adapter or None,
        home=home,
        track=track,
    ) as swarm:
        conversation = _Conversation(swarm, system, chosen, show_route, parse_special)
        if prompt is not None:
            conversation.answer(prompt)
        else:
            conversation.hold(sys.stdin.isatty())


class _Conversation:
    def __init__(
        self, swarm: "Swarm", system: str | None, chosen: "Options", show_route: bool, parse_special: bool
    ) -> None:
        from layerswarm.cli.answers import AnswerFormat

        self._format = AnswerFormat(swarm.tokenizer)
        self._parse_special = parse_special
        self._swarm = swarm
        self._options = chosen
        self._show_route = show_route
        self._opening = [{"role": "system", "content": system}] if system else []
        self._messages = list(self._opening)
        self._last_route = ""
        if not swarm.tokenizer.template.exists:
            log.info("This model has no chat template, so it continues each prompt as plain text.")

    def _start(self, messages: "Messages") -> "Stream":
        if not self._swarm.tokenizer.template.exists:
            return self._swarm.generate(messages[-1]["content"], **self._options)
        return self._swarm.chat(messages, parse_special=self._parse_special, **self._options)

    def answer(self, prompt: str) -> None:
        messages = [*self._messages, {"role": "user", "content": prompt}]
        printer = self._format.printer_for(messages)
        times = [time.perf_counter()]
        with self._start(messages) as stream:
            try:
                for token in stream:
                    times.append(time.perf_counter())
                    printer.add(token)
            finally:
                if len(times) > 1:
                    self._messages = [*messages, printer.finish()]
        self._last_route = format_hop_times(stream.hop_times)
        if self._show_route:
            rate = (len(times) - 2) / max(times[-1] - times[1], 1e-9)
            log.info(
                "%s; first token after %.2f s, then %.1f a second; %d of %d draft tokens accepted; audit: %s.",
                self._last_route,
                times[1] - times[0],
                rate,
                stream.guesses_accepted,
                stream.guesses_sent,
                stream.audited,
            )

    def hold(self, at_terminal: bool) -> None:
        """At a terminal, the conversation goes on after an answer that failed or was stopped."""
        for message in typed_messages() if at_terminal else piped_messages():
            command = command_in(message)
            if command == "/exit":
                return
            if command is not None:
                self._obey(command)
            elif at_terminal:
                self._try_to_answer(message)
            else:
                self.answer(message)

    def _obey(self, command: str) -> None:
        if command == "/clear":
            self._messages = list(self._opening)
            log.info("The conversation is forgotten.")
        elif command == "/route":
            log.info("%s", self._last_route or "There has been no answer yet.")
        else:
            print(HELP, flush=True)

    def _try_to_answer(self, prompt: str) -> None:
        try:
            with suppress(KeyboardInterrupt):
                self.answer(prompt)
        except SwarmError as error:
            log.error("Error: %s", error)


def choose_model(
    model: str | None, join: list[str], home: Path | None, secret_file: Path | None, trust: list[str] | None
) -> str | None:
    """Return the model to open a swarm with. None stands for that of the saved swarm."""
    if model or saved_unless_told(join, secret_file, home) is not None:
        return model or None
    return run_loop(_find_model(join, home, secret_file, trust))


async def _find_model(join: list[str], home: Path | None, secret_file: Path | None, trust: list[str] | None) -> str:
    """Return the swarm's one model whose small files the hub or its cache has."""
    from layerswarm.client.discovery.connection import joined
    from layerswarm.client.discovery.survey import survey
    from layerswarm.client.discovery.trust import read_trust
    from layerswarm.model.checkpoint import explain_not_on_hub, is_on_hub
    from layerswarm.model.sources.backoff import run_stoppably

    trusted = read_trust(trust)
    async with joined(join, home, secret_file) as connection:
        models = await survey(connection, trusted)
    if not models and trusted is not None:
        raise LocalError("No node that --trust names serves a model. `layerswarm status --json` lists the nodes' ids.")
    if not models:
        raise LocalError("The swarm serves no model. Start a node with: layerswarm node MODEL --join ADDRESS")
    cache = resolve_cache(None, home)
    served = [each for each in models if not each.missing()] or models
    keys = [(each.name_on_hub, each.fingerprint.config) for each in served[:20]]
    names = await run_stoppably(
        asyncio.to_thread, lambda: sorted({name for name, config in keys if is_on_hub(name, config, cache)})
    )
    if len(names) == 1:
        return names[0]
    if names:
        raise LocalError(f"The swarm serves several models: {', '.join(names)}. Choose one with --model.")
    raise LocalError(explain_not_on_hub(sorted({each.name for each in served[:20]})))
