"""`python -m support.release.write FOLDER` fills a new folder with what the layerswarm that it imports writes."""

import os
import shutil
import sys
import tempfile
from importlib import resources
from pathlib import Path

from support.hub import Hub
from support.release.source import INPUTS
from support.release.values import spelled_out, write_table


def _write_wire(out):
    from layerswarm.protocol import codec
    from support.release import messages, signed

    frames = {}
    for name, frame in messages.FRAMES.items():
        payload = codec.encode(*frame)
        frames[name] = {"bytes": payload.hex(), "values": spelled_out(codec.decode(payload).message)}
    write_table(out / "messages.json", frames)
    write_table(out / "signed.json", spelled_out(signed.derive()))


def _write_interface(out):
    from support.release import interface

    write_table(out / "interface.json", interface.describe())


def _write_scenarios(out):
    from layerswarm.sim_net.scenario import SHIPPED, read_scenario

    folder = out / "scenarios"
    folder.mkdir()
    shipped = [resources.files("layerswarm.sim_net") / "scenarios" / f"{name}.toml" for name in SHIPPED]
    read = {}
    for path in [*shipped, *sorted(INPUTS.glob("*.toml"))]:
        shutil.copyfile(path, folder / path.name)
        read[path.name] = spelled_out(read_scenario(str(folder / path.name)))
    write_table(out / "scenarios.json", read)


def _write_stored(out, scratch, hub):
    from huggingface_hub import constants

    from support.release import models, stored

    home = out / "home"
    stored.write_identities(home)
    stored.write_known_peers(home)
    stored.write_reputation(home)
    stored.write_secret(out / "secret.txt")
    stored.write_packed_layers(out, scratch)
    assert hub.url == constants.ENDPOINT
    hub.folder = models.save(stored.HUB_MODEL, scratch / "hub")
    stored.write_broken_off_download(hub, home / "cache")
    write_table(out / "models.json", {name: stored.describe_model(name, scratch) for name in models.NAMES})
    for lock in list(home.rglob("*.lock")):
        lock.unlink()


def main(out):
    out.mkdir(parents=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, Hub(None) as hub:
        # The hub's library reads these when it is imported, so layerswarm is imported only after this.
        os.environ.update(hub.environment(Path(scratch, "hf")), HF_HUB_OFFLINE="0")
        _write_wire(out)
        _write_interface(out)
        _write_scenarios(out)
        _write_stored(out, Path(scratch), hub)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
