"""One module for each subcommand of `layerswarm`."""
