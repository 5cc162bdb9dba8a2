"""`python -m support.release.launch PACKAGE MODULE ...` runs a module, but only on the layerswarm in PACKAGE."""

import runpy
import sys
from pathlib import Path


class _Guard:
    """An import hook that ends the process at any module of layerswarm that another copy would supply."""

    def __init__(self, package):
        self._package = package
        self._finders = list(sys.meta_path)

    def find_spec(self, name, path, target=None):
        if not name.startswith("layerswarm."):
            return None
        specs = (finder.find_spec(name, path, target) for finder in self._finders)
        spec = next(filter(None, specs), None)
        if spec is not None and spec.origin and not Path(spec.origin).is_relative_to(self._package):
            sys.exit(f"{name} would come from {spec.origin}, not from {self._package}.")
        return spec


if __name__ == "__main__":
    sys.meta_path.insert(0, _Guard(Path(sys.argv.pop(1))))
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
