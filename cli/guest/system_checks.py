"""What `layerswarm doctor` says of the operating system: its firewall, its prompts and its sleep."""

import sys
from collections.abc import Iterator

from layerswarm.cli.doctor_checks import Finding
from layerswarm.common.system.facts import Facts

_KEEP_AWAKE = (
    "A node's streams then move to others, and it comes back when the machine wakes. "
    "--keep-awake puts sleep off while the node computes, but not when the lid is closed."
)


def check_system(facts: Facts) -> Iterator[Finding]:
    if facts.system == "windows":
        yield _judge_windows_firewall(facts)
    elif facts.system == "macos":
        yield from _judge_macos(facts)
    elif facts.system == "wsl2":
        yield _judge_wsl(facts)
    if facts.system in ("windows", "macos"):
        yield _judge_sleep(facts)


def _judge_sleep(facts: Facts) -> Finding:
    if facts.sleep_after_s is None:
        return Finding("sleep", "skip", "the system does not say whether it sleeps when nobody uses it", _KEEP_AWAKE)
    if facts.sleep_after_s == 0:
        return Finding("sleep", "ok", "on mains power, this machine never sleeps by itself")
    text = f"on mains power, this machine sleeps after {facts.sleep_after_s / 60:g} min without use"
    return Finding("sleep", "warn", text, _KEEP_AWAKE)


def _judge_windows_firewall(facts: Facts) -> Finding:
    prompt = (
        "When a node first listens, Windows asks whether Python may take calls. If you declined, allow "
        f"the python.exe in {sys.base_prefix} under Windows Security > Firewall > Allow an app through firewall."
    )
    if facts.is_on_public_network:
        text = "Windows counts a network here as public, where it lets no caller and no mDNS in unless told to"
        return Finding("firewall", "warn", text, f"At home, make it private in Settings > Network & internet. {prompt}")
    if facts.is_on_public_network is None:
        return Finding("firewall", "skip", "Windows does not say whether its networks are private", prompt)
    return Finding("firewall", "ok", "Windows counts no network here as public", prompt)


def _judge_macos(facts: Facts) -> Iterator[Finding]:
    where = "System Settings > Network > Firewall > Options"
    if facts.firewall == "blocks all":
        yield Finding("firewall", "warn", "it blocks all calls, so a node here needs a relay", f"See {where}.")
    elif facts.firewall == "off":
        yield Finding("firewall", "ok", "it is off")
    else:
        prompt = f"It asks whether Python may accept incoming connections. If you denied that, allow it in {where}."
        yield Finding("firewall", "ok" if facts.firewall else "skip", f"it is {facts.firewall or 'perhaps on'}", prompt)
    yield Finding(
        "local network",
        "skip",
        "from macOS 15 on, it needs your consent, except in Terminal and over SSH; no program can read that setting",
        'If machines near you fail with "No route to host", allow your terminal, or Python for the service, '
        "in System Settings > Privacy & Security > Local Network.",
    )
    yield Finding("App Nap", "ok", "it slows apps with hidden windows; a node has none, nor is its service throttled")
    if facts.is_translated:
        advice = "Install a Python for arm64, and layerswarm in it."
        yield Finding("Rosetta", "warn", "this Python is for Intel Macs, so the kernels run slowly", advice)
    if facts.is_apple_silicon:
        advice = "The GPU adds no room for layers. --memory limits a node on either."
        yield Finding("unified memory", "ok", "the CPU and the GPU share the free memory shown above", advice)


def _judge_wsl(facts: Facts) -> Finding:
    memory = "WSL2 also gets only half of the machine's memory, unless .wslconfig gives it more."
    if facts.networking_mode == "mirrored":
        advice = f"Callers must also pass the Hyper-V firewall: see New-NetFirewallHyperVRule. {memory}"
        return Finding("WSL2", "ok", "it has Windows' own addresses", advice)
    return Finding(
        "WSL2",
        "warn",
        "it is behind a NAT inside Windows, so other machines neither find nor dial a node here, except by a relay",
        "Install layerswarm on Windows itself, or put networkingMode=mirrored under [wsl2] in "
        f"%UserProfile%\\.wslconfig and run `wsl --shutdown`. {memory}",
    )
