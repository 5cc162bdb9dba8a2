"""All that comes before a stream starts: tokenizing, checking and compiling. It needs no event loop."""

from dataclasses import replace
from typing import NamedTuple, cast

from layerswarm.client.attachments.context import Context
from layerswarm.client.attachments.upload import Blob
from layerswarm.client.inputs import is_rows, needs_ids, read_rows
from layerswarm.client.options import Ending, Options, fit_ending, fit_sampling, read_options, with_model_defaults
from layerswarm.client.prompts import Prompt
from layerswarm.client.runtime import Runtime
from layerswarm.client.session.request import Request
from layerswarm.common.errors import LocalError
from layerswarm.grammar.matcher import BaseMatcher
from layerswarm.model.spec import ModelSpec
from layerswarm.protocol.attachments import Array, Embeddings
from layerswarm.protocol.messages import Wire
from layerswarm.protocol.tensors import Floats


class Submission(NamedTuple):
    """A call of `generate` that has passed every check."""

    request: Request
    ids: list[int]
    ending: Ending
    grammar: BaseMatcher | None


def with_embeddings(context: Context, embeddings: Floats, spec: ModelSpec) -> tuple[Context, list[int]]:
    """Return the context, and the ids that hold the embeddings' places."""
    if any(layer.ngrams for layer in spec.layers):
        raise needs_ids()
    blob = Blob.of(Embeddings(Array.exactly(embeddings)), "The prompt")
    return replace(context, embeddings=blob), [0] * len(embeddings)


def read_submission(
    runtime: Runtime, context: Context, wire: Wire, prompt: Prompt | Floats, options: Options
) -> Submission:
    """Any thread may call this. A long text or a new grammar can take it seconds."""
    spec = runtime.spec
    end_ids = runtime.tokenizer.end_ids
    if is_rows(prompt):
        context, ids = with_embeddings(context, read_rows(prompt, spec, are_embeddings=True), spec)
    else:
        ids = runtime.prompts.encode(cast(Prompt, prompt))
    options = with_model_defaults(options, runtime.tokenizer.model_defaults)
    sampling, ending = read_options(options, runtime.connection.rng)
    if context.embeddings is not None and sampling.has_repetition_penalty:
        raise LocalError("repetition_penalty counts the prompt's tokens, and embeddings have none. Set it to 1.")
    sampling = fit_sampling(sampling, len(ids), spec)
    sampling = fit_ending(sampling, ending, end_ids, len(ids), spec)
    matcher = runtime.grammars.matcher(options.get("json_schema"), options.get("grammar"))
    if matcher is not None and (ending.ignore_eos or ending.stops):
        raise LocalError("stop and ignore_eos cannot go with a schema or grammar, which decides where the answer ends.")
    if matcher is not None and not ending.stop_token_ids <= end_ids:
        raise LocalError("stop_token_ids cannot go with a schema or grammar, which decides where the answer ends.")
    return Submission(Request("generate", spec, sampling, wire, context=context), ids, ending, matcher)
