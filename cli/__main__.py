"""`python -m layerswarm.cli` is the same as `layerswarm`."""

from layerswarm.cli.app import main

main()
