"""Model families as data: how each one's config fills a `ModelSpec`, and what it calls its tensors."""
