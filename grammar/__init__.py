"""Constrained decoding: JSON schemas and Lark grammars, compiled and followed by llguidance in worker processes."""
