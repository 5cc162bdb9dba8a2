"""A model hub on loopback that counts bytes, and can be slow or unreliable."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" + "0" * 34
NAME = "friends/tiny"


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.weight_bytes = 0
        self.requests = []  # method, path and headers
        self.token = None  # makes the model gated
        self.cut_at = None  # cut one transfer when this many bytes have gone out in all
        self.hold_at = None  # stall every transfer from then on, until `released` is set
        self.released = threading.Event()
        self.ignores_ranges = False
        self.redirect_to = None
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}"

    def environment(self, folder):
        return {"HF_ENDPOINT": self.url, "HF_HOME": str(folder), "HF_HUB_CACHE": str(folder / "hub"), "HF_TOKEN": ""}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _reply(self, status, length=0, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": length, "X_Repo_Commit": COMMIT, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub = self.server
        hub.requests.append((self.command, self.path, self.headers))
        if self.path.startswith(f"/api/models/{NAME}"):
            files = [{"rfilename": path.name} for path in hub.folder.iterdir()]
            body = json.dumps({"id": NAME, "sha": COMMIT, "siblings": files}).encode()
            self._reply(200, len(body))
            self.wfile.write(body)
        elif not (match := re.fullmatch(f"/{NAME}/resolve/([^/]+)/(.+)", self.path)):
            self._reply(404, X_Error_Code="RepoNotFound")
        elif hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}":
            self._reply(401, X_Error_Code="GatedRepo")
        elif match[1] not in ("main", "v1", COMMIT):
            self._reply(404, X_Error_Code="RevisionNotFound")
        elif not (path := hub.folder / match[2]).is_file():
            self._reply(404, X_Error_Code="EntryNotFound")
        elif hub.redirect_to and self.command == "GET" and path.suffix == ".safetensors":
            self._reply(302, Location=hub.redirect_to + self.path)
        else:
            with suppress(ConnectionError):
                self._send_file(path)

    def _send_file(self, path):
        content = path.read_bytes()
        tag = f'"{hashlib.sha256(content).hexdigest()}"'
        if (asked := self.headers.get("Range")) and not self.server.ignores_ranges:
            first, last = map(int, re.findall(r"\d+", asked))
            self._reply(206, last + 1 - first, ETag=tag, Content_Range=f"bytes {first}-{last}/{len(content)}")
            content = content[first : last + 1]
        else:
            self._reply(200, len(content), ETag=tag)
        for at in range(0, len(content) * (self.command == "GET"), 8192):
            if path.suffix == ".safetensors" and not self._may_send(len(content[at : at + 8192])):
                return
            self.wfile.write(content[at : at + 8192])

    def _may_send(self, size):
        hub = self.server
        if hub.hold_at is not None and hub.weight_bytes >= hub.hold_at:
            hub.released.wait()
            return False
        with hub.lock:
            if hub.cut_at is not None and hub.weight_bytes >= hub.cut_at:
                hub.cut_at = None
                return False
            hub.weight_bytes += size
        return True
