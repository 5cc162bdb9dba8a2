"""A node among its peers: announcing, discovery, reachability, relaying and limits."""
