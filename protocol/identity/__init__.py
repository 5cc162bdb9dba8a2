"""Who a peer is: its key pair, where that is kept, and a private swarm's secret."""
