"""The settings through which the hub is reached, and which of them is to blame when it cannot be."""

import importlib
import logging
import os
import re
import ssl
import urllib.request
from urllib.parse import urlsplit

import httpx2
import huggingface_hub as hf

from layerswarm.common.errors import LocalError, printable

log = logging.getLogger(__name__)

_MAX_TIMEOUT_S = 3600


class SettingError(LocalError):
    """A setting of this machine rules out every request to the hub."""


def _import_constants() -> None:
    """The library reads its timeouts when it is imported, and fails on any that is not a whole number."""
    hidden = {}
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        try:
            int(os.environ.get(name, "0"))
        except ValueError:
            hidden[name] = os.environ.pop(name)
            log.warning("%s is ignored: '%s' is not a whole number of seconds.", name, printable(hidden[name], 40))
    try:
        importlib.import_module("huggingface_hub.constants")
    finally:
        os.environ.update(hidden)


_import_constants()


def download_timeout_s() -> float:
    return min(hf.constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_S)


def _first_set(*names: str) -> str | None:
    return next((name for name in names if os.environ.get(name)), None)


def cache_setting() -> str:
    """Return the name of the variable that places the Hugging Face cache, or that could."""
    return _first_set("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME") or "HF_HOME"


def token_origin() -> str:
    return _first_set("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN") or f"the file {hf.constants.HF_TOKEN_PATH}"


def advise_on_token() -> str:
    if token_origin().startswith("the file"):
        return "Run `hf auth login` again, or set HF_TOKEN."
    return f"Set {token_origin()} to a valid token, or unset it if the model is public."


def open_session() -> httpx2.Client:
    """Return the library's shared client. Call this before anything else in the library, whose imports can fail."""
    if hf.constants.HF_HUB_OFFLINE:
        raise SettingError(f"{_first_set('HF_HUB_OFFLINE', 'TRANSFORMERS_OFFLINE') or 'HF_HUB_OFFLINE'} is set.")
    if not _is_url(hf.constants.ENDPOINT, ("http", "https")):
        raise SettingError("HF_ENDPOINT is not a web address such as https://huggingface.co. Mend it, or unset it.")
    try:
        return hf.get_session()
    except (OSError, ValueError, ImportError, httpx2.InvalidURL) as error:
        raise SettingError(_blame_setting(error)) from None


def _is_url(text: str, schemes: tuple[str, ...]) -> bool:
    try:
        url = urlsplit(text)
        httpx2.URL(text)
        return url.scheme in schemes and bool(url.hostname) and url.port != 0 and " " not in text
    except (ValueError, httpx2.InvalidURL):
        return False


def _proxies() -> dict[str, str]:
    """Return each proxy's URL, by the scheme that it serves."""
    named = urllib.request.getproxies()
    used = {scheme: named[scheme] for scheme in ("http", "https", "all") if named.get(scheme)}
    return {scheme: url if "://" in url else f"http://{url}" for scheme, url in used.items()}


def _proxy_setting(scheme: str) -> str:
    """Only the name is ever shown, since the value may hold a password."""
    return _first_set(f"{scheme}_proxy", f"{scheme.upper()}_PROXY") or "the system's proxy setting"


def _blame_setting(error: Exception) -> str:
    name = _first_set("SSL_CERT_FILE", "SSL_CERT_DIR")
    if isinstance(error, OSError) and name:
        reason = "it holds no certificates" if isinstance(error, ssl.SSLError) else error.strerror
        return f"{name} names {printable(os.environ[name])}, which cannot be used: {reason}. Mend it, or unset it."
    if isinstance(error, OSError) and _first_set("SSLKEYLOGFILE"):
        return f"SSLKEYLOGFILE cannot be written: {error.strerror}. Mend it, or unset it."
    for scheme, url in _proxies().items():
        name = _proxy_setting(scheme)
        if not _is_url(url, ("http", "https", "socks5", "socks5h")):
            return f"{name} is neither http://HOST:PORT nor socks5://HOST:PORT. Mend it, or unset it."
        if isinstance(error, ImportError) and url.lower().startswith("socks"):
            return f"{name} names a SOCKS proxy, which needs another package: pip install socksio"
    suspect = _proxy_setting("no") if _first_set("no_proxy", "NO_PROXY") else "the proxy and certificate settings"
    return f"No HTTP client can be set up: {printable(str(error), 100)}. Check {suspect}."


def request_headers() -> dict[str, str]:
    """Return the headers for the hub itself, with the user's token if there is one."""
    open_session()
    from huggingface_hub.utils import build_hf_headers

    try:
        headers = build_hf_headers()
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not plain text"
        setting = _first_set("HF_TOKEN_PATH", "HF_HOME", "XDG_CACHE_HOME") or "HF_HOME"
        raise SettingError(
            f"Cannot read the token in {hf.constants.HF_TOKEN_PATH}: {reason}. Mend that file or {setting}."
        ) from None
    except Exception as error:  # a token may come from an exchange with another service, which fails in its own ways
        raise SettingError(f"Cannot get a token for the hub: {printable(str(error))}") from None
    if not re.fullmatch("Bearer [!-~]+", headers.get("authorization", "Bearer none")):
        raise SettingError(f"The token in {token_origin()} has characters that no token has. {advise_on_token()}")
    if not re.fullmatch("[ -~]+", headers["user-agent"]):
        raise SettingError("HF_HUB_USER_AGENT_ORIGIN is not plain ASCII. Mend it, or unset it.")
    return headers


def advise_on_route() -> str:
    """Name the settings that a request to the hub depends on."""
    suspects = ["the network"]
    if _first_set("HF_ENDPOINT"):
        suspects.append("HF_ENDPOINT")
    proxies = _proxies()
    for scheme in (hf.constants.ENDPOINT.partition(":")[0], "all"):
        if scheme in proxies:
            suspects.append(_proxy_setting(scheme))
            break
    return f"Check {' and '.join(suspects)}"


def explain_failure(error: Exception) -> str:
    """Say in a clause why a request got no answer."""
    reason = printable(str(error), 100).rstrip(".") or type(error).__name__
    if "CERTIFICATE_VERIFY_FAILED" not in reason:
        return reason
    name = _first_set("SSL_CERT_FILE", "SSL_CERT_DIR")
    if name:
        return f"its certificate is not valid by those in {name}"
    return "its certificate is not trusted; SSL_CERT_FILE can name others to trust"
