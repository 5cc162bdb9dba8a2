"""Messages, identities and the encrypted links that carry them."""
