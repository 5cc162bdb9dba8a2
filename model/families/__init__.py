"""Model families as data: how each one's config fills a `ModelSpec`, and what it calls its tensors.

Each lineage has a file of its own, which `registry.py` lists. docs/adding-a-family.md has the steps for a new one.
"""
