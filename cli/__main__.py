"""The entry point of `layerswarm`, and of `python -m layerswarm.cli`."""

import sys


def main() -> None:
    try:
        from layerswarm.cli import app  # here, so that Ctrl-C during the imports prints no traceback

        app.run()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
