"""A SOCKS5 proxy on loopback that leads to one server, whatever is asked for."""

import select
import socket
import threading
from contextlib import suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer


class SocksProxy(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target = target
        self.connections = 0
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseRequestHandler):
    def handle(self):
        client = self.request
        self.server.connections += 1
        client.recv(512)
        client.sendall(b"\x05\x00")  # no authentication
        client.recv(512)
        client.sendall(b"\x05\x00\x00\x01" + bytes(6))  # connected
        with suppress(ConnectionError), socket.create_connection(self.server.target) as server:
            while True:
                source = select.select([client, server], [], [])[0][0]
                if not (chunk := source.recv(65536)):
                    return
                (server if source is client else client).sendall(chunk)
