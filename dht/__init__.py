"""Kademlia with signed, expiring records, many to a key."""
