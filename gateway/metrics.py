"""The gateway's figures for Prometheus."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from layerswarm.gateway.answers import Answers
from layerswarm.gateway.catalogue import Standing
from layerswarm.gateway.served import Served

_FIRST_TOKEN_S = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)


class Metrics:
    """One gateway's counters, in a registry of its own."""

    def __init__(self) -> None:
        registry = CollectorRegistry()
        self._registry = registry
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"layerswarm_gateway_{name}", meaning, labels, registry=registry)

        self.requests = counter("requests", "Requests answered.", "route", "status")
        self._tokens = counter("tokens", "Tokens of prompts and of answers.", "model", "kind")
        self._failovers = counter("failovers", "Times that a stream went on with other nodes.", "model")
        self._guesses = counter("guesses", "Draft tokens.", "model", "outcome")
        self.streams = Gauge("layerswarm_gateway_streams", "Streams in flight.", registry=registry)
        self._missing = Gauge(
            "layerswarm_gateway_missing_layers", "Layers that no node serves.", ["model"], registry=registry
        )
        self._first_token = Histogram(
            "layerswarm_gateway_first_token_seconds",
            "From a request to its first token.",
            ["model"],
            registry=registry,
            buckets=_FIRST_TOKEN_S,
        )

    def count(self, answers: Answers) -> None:
        model = answers.served.name
        streams = answers.streams
        if answers.first_token_s is not None:
            self._first_token.labels(model).observe(answers.first_token_s)
            self._tokens.labels(model, "prompt").inc(answers.prompt_tokens)
        self._tokens.labels(model, "completion").inc(answers.completion_tokens)
        self._failovers.labels(model).inc(sum(stream.failovers for stream in streams))
        self._guesses.labels(model, "sent").inc(sum(stream.guesses_sent for stream in streams))
        self._guesses.labels(model, "accepted").inc(sum(stream.guesses_accepted for stream in streams))

    def render(self, models: Sequence[Served], standing: Standing) -> bytes:
        for model in models:
            gaps = (sum(b - a for a, b in status.missing()) for status, served in standing if served is model)
            self._missing.labels(model.name).set(min(gaps, default=model.swarm.spec.layer_count))
        return generate_latest(self._registry)
