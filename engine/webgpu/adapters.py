"""The devices that wgpu finds, numbered as `--device wgpu:N` names them."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from layerswarm.common.errors import LocalError, printable
from layerswarm.common.extras import has_extra
from layerswarm.engine.devices.selection import Device
from layerswarm.engine.devices.vulkan import Card, list_cards

Info = Mapping[str, Any]  # what an adapter says of itself

_APIS = {"Vulkan": "Vulkan", "Metal": "Metal", "D3D12": "DirectX 12"}  # the preferred first
_TYPE_RANKS = {"DiscreteGPU": 0, "IntegratedGPU": 1, "CPU": 3}
_OTHER_TYPE_RANK = 2


def rank_adapters(infos: Sequence[Info]) -> list[int]:
    """Return the indices of those to use: each card under one API, cards first and software last."""
    apis: dict[tuple[int, int], str] = {}
    for api in _APIS:
        for info in infos:
            if info["backend_type"] == api:
                apis.setdefault(_model_of(info), api)
    kept = [index for index, info in enumerate(infos) if apis.get(_model_of(info)) == info["backend_type"]]
    return sorted(kept, key=lambda index: _TYPE_RANKS.get(infos[index]["adapter_type"], _OTHER_TYPE_RANK))


def _model_of(info: Info) -> tuple[int, int]:
    return info["vendor_id"], info["device_id"]


def describe_adapters(infos: Sequence[Info], cards: Sequence[Card]) -> list[Device]:
    """Cards of one model come in the same order from wgpu and from Vulkan."""
    unclaimed = list(cards)
    devices = []
    for index, info in enumerate(infos):
        card = next((each for each in unclaimed if (each.vendor_id, each.device_id) == _model_of(info)), None)
        if card is not None:
            unclaimed.remove(card)
        is_software = info["adapter_type"] == "CPU"
        devices.append(
            Device(
                name=f"wgpu:{index}",
                backend="wgpu",
                label=f"{printable(info['device'], 80)}, {_APIS[info['backend_type']]}",
                free_bytes=card.free_bytes if card and info["adapter_type"] == "DiscreteGPU" else None,
                uuid=card.uuid if card and not is_software else "",
                is_software=is_software,
            )
        )
    return devices


@cache
def _adapters() -> list[Any]:
    if not has_extra("wgpu"):
        return []
    os.environ.setdefault("NODEVICE_SELECT", "1")  # or Mesa asks the display server, and complains if there is none
    import wgpu
    from wgpu.backends.wgpu_native.extras import set_instance_extras

    with suppress(RuntimeError):  # the program that we are part of has started wgpu already
        set_instance_extras(backends=["Vulkan", "Metal", "DX12"])
    found = wgpu.gpu.enumerate_adapters_sync()
    return [found[index] for index in rank_adapters([adapter.info for adapter in found])]


def list_gpus() -> list[Device]:
    infos = [adapter.info for adapter in _adapters()]
    return describe_adapters(infos, list_cards()) if infos else []


def find_adapter(name: str) -> Any:
    """`name` is `wgpu:N`, or `wgpu` for the first."""
    index = int(name.partition(":")[2] or 0)
    if index >= len(_adapters()):
        raise LocalError(f"There is no device {name}. `layerswarm doctor` lists those that were found.")
    return _adapters()[index]
