"""From sampled tokens to an answer: text, stop conditions, grammars and speculative decoding."""
