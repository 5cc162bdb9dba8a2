"""Running the release beside today's source, and what both are asked to write. See docs/compatibility.md.

The release runs these modules too, so they use only names that it has.
"""
