"""Where a model's files come from: a folder or the hub, and the safetensors files in them."""
