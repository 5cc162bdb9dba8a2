"""The parts of tokenizing: added tokens, keeping text apart from control tokens, and long texts."""
