"""What a node's process has for tasks, whichever shard it serves."""

from dataclasses import dataclass

from layerswarm.common.extras import has_extra
from layerswarm.common.resources import usable_memory
from layerswarm.engine.runner import Engine
from layerswarm.node.placement.budget import Budget
from layerswarm.node.settings import Serving
from layerswarm.protocol.host import Compute


@dataclass
class TaskHost:
    """The volunteer's choices, a thread to work on, and a count that rises while any task is computed."""

    serving: Serving
    background: Compute
    progress: int = 0

    def note_progress(self) -> None:
        self.progress += 1

    def spare_bytes(self, engine: Engine, budget: Budget) -> int:
        """Return what a shard may take beyond its budget: without `--memory`, half of what the machine has left."""
        if self.serving.memory_bytes is not None or engine.device != "cpu":
            return 0
        return max(0, usable_memory().free_bytes - budget.total_bytes) // 2

    def offers_gradients(self, engine: Engine) -> bool:
        is_torch_device = engine.device.partition(":")[0] in ("cpu", "cuda", "mps")
        return self.serving.gradients and is_torch_device and has_extra("node")
