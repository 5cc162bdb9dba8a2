"""The error for a session that has no route: which layers it lacks, why, and what would help."""

from layerswarm.client.discovery.candidates import Candidates, RouteRequirements, uncovered
from layerswarm.client.errors import BusyError, ContextLengthError, NoRouteError
from layerswarm.common.errors import SwarmError
from layerswarm.common.units import Range, format_ranges
from layerswarm.model.gguf.own_values import format_precision, offers_own_values
from layerswarm.protocol.features import Feature, missing_features
from layerswarm.protocol.identity.keys import short
from layerswarm.routing.cost import Server
from layerswarm.routing.holding import rank

_NODES_NAMED = 5


def explain_no_route(candidates: Candidates, tokens: int, *, is_running: bool) -> SwarmError:
    name = candidates.directory.name
    allowed = candidates.allowed(tokens)
    missing = uncovered(allowed, candidates.requirements.layers)
    if missing and not is_running and candidates.can_cover(0):
        contexts = {server.offer.context for server in candidates.allowed(0)}
        most = max(context for context in contexts if candidates.can_cover(context))
        return ContextLengthError(f"The prompt has {tokens} tokens, but the swarm's nodes hold at most {most}.")
    failed_layers = {peer_id: hop.layers for peer_id, (hop, _) in candidates.troubles.items()}
    full = sorted({failed_layers[server.peer_id] for server in allowed if candidates.is_full(server.peer_id)})
    if full and not missing:
        return BusyError(f"The nodes with layers {format_ranges(*full)} of {name} are full. Try again soon.", full)
    missing = missing or sorted(set(failed_layers.values()))
    reasons = _reasons(candidates, missing, tokens)
    sentences = [f"No usable node serves layers {format_ranges(*missing)} of {name}.", *reasons[:_NODES_NAMED]]
    if not reasons and not allowed:
        sentences.append("`layerswarm status` shows what the swarm serves.")
    sentences.append(_advice(candidates, missing))
    return NoRouteError(" ".join(sentences), missing)


def _advice(candidates: Candidates, missing: list[Range]) -> str:
    directory = candidates.directory
    if directory.trust is not None:
        return "Only the trusted nodes count."
    lowest = candidates.requirements.min_precision
    own_values = [server.offer for server in directory.servers() if offers_own_values(server.offer)]
    if own_values and lowest and lowest != "float32" and rank(own_values[0].precision) < rank(lowest):
        return f"This GGUF file ranks as {own_values[0].precision}. Ask for that, or use a file with more bits."
    if directory.is_saved_model and lowest != "float32":
        return "A member that is away can start again with `layerswarm join`. `layerswarm invite` lets in another."
    command = f"layerswarm node {directory.name} --layers {format_ranges(*missing[:1])} --join ADDRESS"
    if candidates.requirements.min_precision == "float32":
        command += " --precision float32"
    if directory.is_private:
        command += " --secret-file FILE"
    return f"To add one: {command}"


def _reasons(candidates: Candidates, missing: list[Range], tokens: int) -> list[str]:
    """Say, for each node that holds missing layers, why it is of no use."""
    known: dict[str, tuple[Range, str]] = {}
    for peer_id, (offer, why) in candidates.directory.problems.items():
        known[peer_id] = ((offer.start, offer.stop), why)
    stops = {server.peer_id: server.offer.stop for server in candidates.allowed(tokens)}
    for server in candidates.directory.servers():
        if stops.get(server.peer_id) != server.offer.stop:
            why = _unmet_requirement(server, candidates.requirements, tokens)
            known[server.peer_id] = ((server.offer.start, server.offer.stop), why)
    for peer_id, (hop, why) in candidates.troubles.items():
        known[peer_id] = (hop.layers, why)
    return [f"Node {short(peer_id)} {why}." for peer_id, (layers, why) in known.items() if _overlaps(layers, missing)]


def _unmet_requirement(server: Server, requirements: RouteRequirements, tokens: int) -> str:
    offer = server.offer
    lacking = missing_features(offer, requirements.features)
    if offer.stop == offer.layer_count:
        lacking += missing_features(offer, requirements.last_hop_features)
    if Feature.GRADIENTS in lacking:
        return "computes no gradients, for which a node needs the [node] extra, memory for torch, and no --no-gradients"
    if Feature.ADAPTERS in lacking:
        return "takes no adapters, since it is of release 0.1.0, runs Triton, or leaves its experts to the CPU"
    if lacking:
        return f"runs an earlier release, which lacks an option of this request: {', '.join(lacking)}"
    if server.peer_id in requirements.shunned:
        return "failed an audit of this stream"
    if offer.context < tokens:
        return f"holds only {offer.context} tokens"
    return f"runs at {format_precision(offer)}"


def _overlaps(layers: Range, ranges: list[Range]) -> bool:
    return any(layers[0] < stop and start < layers[1] for start, stop in ranges)
