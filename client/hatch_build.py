"""Takes the package from the folder above, where the worker's distribution finds it too."""

from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Package(BuildHookInterface):
    def initialize(self, version, build_data):
        root = Path(self.root)
        is_sdist = (root / "PKG-INFO").exists()  # an unpacked one has its own copy
        build_data["force_include"][str((root if is_sdist else root.parent) / "bucketline")] = (
            "bucketline"
        )
