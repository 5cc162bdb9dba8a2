"""How bytes reach a peer: addresses, WebSockets, TLS, relayed circuits, and the links on top of them."""
