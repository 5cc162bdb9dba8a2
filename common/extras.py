"""Which extras are installed, and the command that adds one with the tool that installed layerswarm."""

import importlib.util
import json
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

_MODULES = {"cpu": "numba", "wgpu": "wgpu", "plot": "matplotlib", "node": "torch"}
# Each of these makes an environment for layerswarm alone, which pip does not reach, and leaves this file in it.
_TOOLS = {"uv-receipt.toml": "uv tool install", "pipx_metadata.json": "pipx install --force"}


def has_extra(extra: str) -> bool:
    return importlib.util.find_spec(_MODULES[extra]) is not None


def advise_on_extra(extra: str) -> str:
    from importlib import metadata  # slow to import

    try:
        distribution = metadata.distribution("layerswarm")
    except metadata.PackageNotFoundError:  # it runs from its source
        return format_advice("pip install", [extra], {})
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    for mark, tool in _TOOLS.items():
        if Path(sys.prefix, mark).exists():  # the tool would remove the extras that it is not given again
            return format_advice(tool, [each for each in _MODULES if each == extra or has_extra(each)], origin)
    is_from_uv = (distribution.read_text("INSTALLER") or "").strip() == "uv"
    return format_advice("uv pip install" if is_from_uv else "pip install", [extra], origin)


def format_advice(installer: str, extras: Collection[str], origin: Mapping[str, Any]) -> str:
    """`origin` is the install's `direct_url.json`, which holds no password."""
    wanted = f"[{','.join(extras)}]"
    if "vcs_info" in origin:
        vcs = origin["vcs_info"]
        revision = f"@{vcs['requested_revision']}" if "requested_revision" in vcs else ""
        return f'Run: {installer} "layerswarm{wanted} @ {vcs["vcs"]}+{origin["url"]}{revision}"'
    if "archive_info" in origin:
        name = unquote(origin["url"].rpartition("/")[2])
        return f'Beside the file that you installed: {installer} "./{name}{wanted}"'
    return f'In layerswarm\'s folder: {installer} ".{wanted}"'
