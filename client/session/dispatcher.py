"""Hands what nodes say to the session that it is about."""

from layerswarm.client.discovery.connection import Connection
from layerswarm.client.discovery.directory import Directory
from layerswarm.client.session.epoch import Epoch
from layerswarm.client.session.failure_detector import Timing
from layerswarm.protocol import messages as m
from layerswarm.protocol.transport.link import Link


class Dispatcher:
    def __init__(self, connection: Connection, directory: Directory, timing: Timing) -> None:
        self.connection, self.directory, self.timing = connection, directory, timing
        self.epochs: dict[bytes, Epoch] = {}
        for kind in (m.Progress, m.Results, m.Step, m.Failed):
            connection.peers.handle(kind, self._deliver)
        connection.peers.on_link_closed(self._link_closed)

    def _deliver(self, link: Link, message: m.HopMessage) -> None:
        if (epoch := self.epochs.get(message.key.session)) is not None:
            epoch.hear(link, message)

    def _link_closed(self, link: Link) -> None:
        for epoch in self.epochs.values():
            if link in epoch.links:
                epoch.end()
