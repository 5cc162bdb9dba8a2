"""The plain torch backend: the readable reference, which runs on any device."""
