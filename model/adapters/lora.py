"""An adapter's tensors under PEFT's names, turned into the engine's patches, and gradients turned back."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from layerswarm.common.errors import LocalError, printable
from layerswarm.model.adapters.config import LoraConfig
from layerswarm.model.adapters.head_order import reorder
from layerswarm.model.adapters.targets import Run, Target, module_name, targets_of
from layerswarm.model.spec import ModelSpec
from layerswarm.protocol.attachments import Array, LayerAdapter, Patch
from layerswarm.protocol.messages import Dtype
from layerswarm.protocol.tensors import Floats

Tensors = Mapping[str, Floats]  # by the names that PEFT saves them under

PEFT_PREFIX = "base_model.model."
DOWN = ".lora_A.weight"
UP = ".lora_B.weight"
_IN_LAYER = re.compile(r"(?:(?:model|language_model|transformer)\.)*(?:layers|h)\.(\d{1,9})\.(.+)")
_OTHER_SENSES = re.compile(r"\b(?:vision_\w+|visual|multi_modal_projector|audio_\w+|embed_vision|embed_audio)\.")
_EXPERT = re.compile(r"(?<=experts\.)\d+")


class _Module(NamedTuple):
    name: str  # as saved, without `DOWN` or `UP`
    target: Target
    rank: int
    scale: float

    def factors(self, tensors: Tensors, copy: int) -> tuple[Floats, Floats]:
        """Return views [rank, inputs] and [outputs, rank] for one copy of the matrix."""
        down = tensors[self.name + DOWN]
        up = tensors[self.name + UP]
        experts = self.target.experts
        if not experts:
            return down, up
        return down.reshape(experts, self.rank, -1)[copy], up.reshape(-1, self.rank, experts)[:, :, copy]


@dataclass(frozen=True)
class _PatchLayout:
    """The modules that make one patch: one, or one for each expert."""

    role: str
    runs: Sequence[tuple[_Module, Run]]

    @property
    def first_row(self) -> int:
        return min(run.first_row for _, run in self.runs)

    @property
    def shapes(self) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
        module, run = self.runs[0]
        rank = max(each.rank for each, _ in self.runs)
        rows = max(each.first_row + each.rows for _, each in self.runs) - self.first_row
        columns = len(range(module.target.outputs)[run.outputs]) if run.is_transposed else module.target.inputs
        return (run.copies, rank, columns), (run.copies, rows, rank)

    def pairs(self, down: Floats, up: Floats, tensors: Tensors) -> Iterator[tuple[Floats, Floats, float]]:
        """Yield views of the patch's factors, each with the view of the tensors that it equals, times a scale."""
        first_row = self.first_row
        copies_seen = set()
        for module, run in self.runs:
            lora_a, lora_b = module.factors(tensors, run.copy)
            inward = lora_b[run.outputs].T if run.is_transposed else lora_a
            outward = lora_a.T if run.is_transposed else lora_b[run.outputs]
            if run.copy not in copies_seen:
                copies_seen.add(run.copy)
                yield down[run.copy, : module.rank], inward, 1.0
            first = run.first_row - first_row
            yield up[run.copy, first : first + run.rows, : module.rank], outward, module.scale


class Lora:
    """A LoRA adapter that fits a model. Its `tensors` are float32, and may be changed in place."""

    def __init__(self, name: str, config: LoraConfig, tensors: Tensors, spec: ModelSpec) -> None:
        """Refuse tensors that do not fit. Those of a vision or audio tower are left out: text never meets them."""
        self.name = name
        self.config = config
        self.tensors = {key: values for key, values in tensors.items() if not _OTHER_SENSES.search(key)}
        self._delta_nets = [layer.delta_net for layer in spec.layers]
        self._layouts: dict[int, list[_PatchLayout]] = {}
        for index, names in sorted(self._names_by_layer(spec).items()):
            targets = targets_of(spec, index)
            self._layouts[index] = self._lay_out([self._module(saved, inner, targets) for saved, inner in names])

    @property
    def layers(self) -> list[int]:
        """Those that it changes."""
        return list(self._layouts)

    def layer_part(self, index: int, dtype: Dtype) -> LayerAdapter:
        patches = []
        for layout in self._layouts[index]:
            down, up = (np.zeros(shape, np.float32) for shape in layout.shapes)
            for ours, theirs, scale in layout.pairs(down, up, self.tensors):
                np.multiply(theirs, np.float32(scale), out=ours)
            down, up = reorder(self._delta_nets[index], layout.role, layout.first_row, down, up)
            patches.append(Patch(layout.role, layout.first_row, Array.of(down, dtype), Array.of(up, dtype)))
        return LayerAdapter(index, tuple(patches))

    def has_shapes_of(self, part: LayerAdapter) -> bool:
        shapes = [(patch.down.shape, patch.up.shape) for patch in part.patches]
        return shapes == [layout.shapes for layout in self._layouts.get(part.layer, ())]

    def add_gradients(self, part: LayerAdapter, totals: Tensors) -> None:
        """Add the gradients of a `layer_part` to arrays with the names and shapes of `tensors`."""
        for layout, patch in zip(self._layouts[part.layer], part.patches, strict=True):
            net = self._delta_nets[part.layer]
            down, up = reorder(net, layout.role, layout.first_row, patch.down.floats(), patch.up.floats(), back=True)
            for ours, theirs, scale in layout.pairs(down, up, totals):
                theirs += ours * np.float32(scale)

    def _misfit(self, problem: str) -> LocalError:
        base = f" It was made for {printable(self.config.base, 200)}." if self.config.base else ""
        return LocalError(f"The adapter {self.name} is for another base model: {problem}.{base}")

    def _names_by_layer(self, spec: ModelSpec) -> dict[int, list[tuple[str, str]]]:
        """Return each module's name as it is saved, and within its layer."""
        names = defaultdict[int, list[tuple[str, str]]](list)
        for key in sorted(self.tensors):
            saved = key.removesuffix(DOWN).removesuffix(UP)
            found = _IN_LAYER.fullmatch(saved.removeprefix(PEFT_PREFIX))
            if found is None or saved == key:
                raise LocalError(
                    f"The adapter {self.name} has the tensor {printable(key, 200)}, which is not supported: "
                    "only lora_A and lora_B of the layers are, and not the embedding or the head."
                )
            if saved + DOWN not in self.tensors or saved + UP not in self.tensors:
                raise LocalError(f"The adapter {self.name} has only one of the two factors of {printable(saved, 200)}.")
            if int(found[1]) >= spec.layer_count:
                raise self._misfit(f"it changes layer {found[1]}, and this model has {spec.layer_count}")
            if key.endswith(DOWN):
                names[int(found[1])].append((saved, module_name(found[2])))
        if not names:
            raise LocalError(f"The adapter {self.name} changes none of the language model's layers.")
        return names

    def _module(self, saved: str, inner: str, targets: Mapping[str, Target]) -> _Module:
        """PEFT saves the update of stacked experts without the parameter's name, so the shapes tell which it is."""
        owner = inner.replace(".base_layer", "")
        path = saved.removeprefix(PEFT_PREFIX).replace(".base_layer", "")
        candidates = {
            path + name.removeprefix(owner): each for name, each in targets.items() if _owns(owner, name, each)
        }
        shown = printable(path, 200)
        if not candidates:
            raise self._misfit(f"it changes {shown}, which this model lacks")
        shapes = self.tensors[saved + DOWN].shape, self.tensors[saved + UP].shape
        for name, target in candidates.items():
            rank = self.config.rank_of(name)
            stacked_rank = rank * (target.experts or 1)
            expected = (stacked_rank, target.inputs), (target.outputs, stacked_rank)
            if shapes == expected:
                return _Module(saved, target, rank, self.config.scale_of(name))
        raise self._misfit(
            f"its factors of {shown} have the shapes {list(shapes[0])} and {list(shapes[1])}, where this model and a "
            f"rank of {rank} need {list(expected[0])} and {list(expected[1])}"
        )

    def _lay_out(self, modules: Sequence[_Module]) -> list[_PatchLayout]:
        grouped = defaultdict[tuple[str, str], list[tuple[_Module, Run]]](list)
        for module in modules:
            for run in module.target.runs:
                grouped[run.role, _EXPERT.sub("", module.name)].append((module, run))
        return [_PatchLayout(role, runs) for (role, _), runs in grouped.items()]


def _owns(module: str, name: str, target: Target) -> bool:
    return module == (name.rpartition(".")[0] if target.experts else name)
