"""Whether a node will do a task. It is pure."""

from layerswarm.common.units import format_ranges
from layerswarm.model.spec import FORBIDDEN_CUT, ModelSpec
from layerswarm.protocol.attachments import MAX_LOGITS_ROWS, TaskInput
from layerswarm.protocol.features import Feature, feature_for, supports
from layerswarm.protocol.messages import Offer, Task


def find_objection(task: Task, inputs: TaskInput, offer: Offer, spec: ModelSpec) -> str | None:
    """Say why a node with this offer will not."""
    if task.fingerprint != offer.fingerprint:
        return "serves another model"
    if not offer.start <= task.start < task.stop <= offer.stop:
        return f"holds layers {format_ranges((offer.start, offer.stop))}, not {format_ranges((task.start, task.stop))}"
    if not supports(offer, feature_for(task.goal)):
        return f"does not offer {feature_for(task.goal)}"
    is_pass = feature_for(task.goal) == Feature.GRADIENTS
    if is_pass and not (spec.can_cut(task.start) and spec.can_cut(task.stop)):
        return FORBIDDEN_CUT
    longest = offer.context if is_pass else spec.context  # only a pass attends
    if not 0 < min(inputs.lengths) <= max(inputs.lengths) <= longest:
        return f"takes sequences of 1 to {longest} tokens"
    if max((0, *inputs.ids, *inputs.targets)) >= spec.vocab_size:
        return f"knows only {spec.vocab_size} tokens"
    if not _fits_goal(task, inputs, spec) or not _has_right_shapes(task, inputs, spec):
        return f"cannot use this input for the task {task.goal}"
    return None


def _fits_goal(task: Task, inputs: TaskInput, spec: ModelSpec) -> bool:
    is_at_start = task.start == 0
    is_at_end = task.stop == spec.layer_count
    is_pass = feature_for(task.goal) == Feature.GRADIENTS
    needs_ids = inputs.rows is None or (is_pass and any(layer.ngrams for layer in spec.layers[task.start : task.stop]))
    if bool(inputs.ids) != needs_ids or (inputs.rows is None and not is_at_start):
        return False
    if inputs.targets and not is_at_end:
        return False
    match task.goal:
        case "embed" | "layer-input":
            return is_at_start
        case "norm":
            return is_at_end and inputs.rows is not None and spec.streams is None
        case "logits":
            return is_at_end and inputs.rows is not None and sum(inputs.lengths) <= MAX_LOGITS_ROWS
        case "backward":
            return bool(inputs.targets) != (inputs.gradient is not None)
    return True


def _has_right_shapes(task: Task, inputs: TaskInput, spec: ModelSpec) -> bool:
    tokens = sum(inputs.lengths)
    if any(len(each) not in (0, tokens) for each in (inputs.ids, inputs.targets)):
        return False
    are_embeddings = task.start == 0 and task.goal != "logits"
    if inputs.rows and inputs.rows.shape != (tokens, spec.hidden_size if are_embeddings else spec.residual_size):
        return False
    return inputs.gradient is None or inputs.gradient.shape == (tokens, spec.residual_size)
