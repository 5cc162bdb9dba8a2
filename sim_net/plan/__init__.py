"""`layerswarm plan`: machines as people describe them, and a plan for them."""
