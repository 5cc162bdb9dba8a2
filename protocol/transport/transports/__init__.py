"""One file for each way of dialling a peer. To add one:

1. Implement `Transport` (`interface.py`) in a new file here. One that connects to a host extends `IpTransport`.
2. Let `Address.parse` read its scheme, and list it under that scheme in `Dialer`.
3. If it needs another kind of socket, `Network` must dial it and listen on it, in the simulator too.
"""
