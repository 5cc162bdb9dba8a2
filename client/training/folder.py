"""What a run keeps in its folder: the adapter as PEFT saves it, the losses, and a checkpoint to go on from."""

import os
import zipfile
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from layerswarm.client.training.trainer import Adam
from layerswarm.common.errors import LocalError, printable
from layerswarm.common.home import make_folder, replacing
from layerswarm.model.adapters.files import WEIGHTS_FILE, publish
from layerswarm.model.adapters.lora import Tensors
from layerswarm.model.sources.source import ADAPTER_FILE

CHECKPOINT_FILE = "checkpoint.npz"
LOSSES_FILE = "losses.csv"
PLOT_FILE = "losses.png"
_FORMAT = 1
_HEADER = "header"
_ELSEWHERE = "Choose another --out, or delete that one to start again."


@dataclass
class Losses:
    """The training loss of each step so far, and the validation loss after some of them."""

    training: list[float] = field(default_factory=list)
    validation: dict[int, float] = field(default_factory=dict)  # by the number of steps done


class _Versioned(msgspec.Struct):
    format: int


class _Header(_Versioned):
    settings: dict[str, Any]
    losses: Losses


class RunFolder:
    """`settings` holds what must not change between a checkpoint and going on from it, by its name for the user."""

    def __init__(self, path: str | os.PathLike[str], settings: dict[str, Any]) -> None:
        self.path = make_folder(path, "the adapter", "Choose another with --out.")
        self._settings = settings
        self._shown = printable(str(self.path))

    def resume(self, tensors: Tensors, adam: Adam) -> Losses:
        """Fill the tensors and the optimizer from the checkpoint, if there is one."""
        path = self.path / CHECKPOINT_FILE
        if not path.exists():
            for name in (ADAPTER_FILE, WEIGHTS_FILE, LOSSES_FILE, PLOT_FILE, "config.json"):
                if (self.path / name).exists():
                    raise LocalError(
                        f"{self._shown} already holds {name}, and no run to go on with. Choose another --out."
                    )
            return Losses()
        try:
            with np.load(path) as stored:
                losses = self._read_header(stored[_HEADER].tobytes())
                for name, values in _arrays(tensors, adam).items():
                    np.copyto(values, stored[name], "no")
        except (zipfile.BadZipFile, msgspec.DecodeError, KeyError, ValueError, TypeError, EOFError, OSError):
            raise LocalError(f"{CHECKPOINT_FILE} in {self._shown} is damaged or cannot be read. {_ELSEWHERE}") from None
        adam.steps = len(losses.training)
        return losses

    def _read_header(self, content: bytes) -> Losses:
        if msgspec.json.decode(content, type=_Versioned).format != _FORMAT:
            raise LocalError(f"{CHECKPOINT_FILE} in {self._shown} is of a later release. Upgrade layerswarm.")
        header = msgspec.json.decode(content, type=_Header)
        changed = [name for name, value in self._settings.items() if header.settings.get(name) != value]
        if changed:
            raise LocalError(f"The run in {self._shown} had another {' and another '.join(changed)}. {_ELSEWHERE}")
        return header.losses

    def save_checkpoint(self, tensors: Tensors, adam: Adam, losses: Losses) -> None:
        header = np.frombuffer(msgspec.json.encode(_Header(_FORMAT, self._settings, losses)), np.uint8)
        arrays: dict[str, Any] = {_HEADER: header, **_arrays(tensors, adam)}
        with replacing(self.path / CHECKPOINT_FILE, is_durable=True) as file:
            np.savez(file, **arrays)

    def save_losses(self, losses: Losses) -> None:
        lines = ["step,training_loss,validation_loss"]
        for step, training in enumerate([None, *losses.training]):
            cells = ("" if each is None else f"{each:.6g}" for each in (training, losses.validation.get(step)))
            lines.append(",".join([str(step), *cells]))
        with publish(self.path / LOSSES_FILE) as file:
            file.write("".join(f"{line}\n" for line in lines).encode())

    def save_plot(self, losses: Losses) -> None:
        """It needs matplotlib."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 3.6), layout="constrained")
        axes = figure.subplots()
        axes.plot(range(1, len(losses.training) + 1), losses.training, label="training", linewidth=1)
        if losses.validation:
            axes.plot(list(losses.validation), list(losses.validation.values()), "o-", label="validation")
        axes.set(xlabel="step", ylabel="cross-entropy of the assistant's tokens")
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
        axes.legend()
        with publish(self.path / PLOT_FILE) as file:
            figure.savefig(file, format="png", dpi=100)


def _arrays(tensors: Tensors, adam: Adam) -> Tensors:
    kinds = {"weights": tensors, "means": adam.means, "squares": adam.squares}
    return {f"{kind}.{name}": values for kind, each in kinds.items() for name, values in each.items()}
