"""Where the public names are defined, and where the modules that used to define them are now."""

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Released import paths, and the modules that they now lead to.
MOVED_MODULES = {
    "keyed_estimator.batch.handler": "keyed_estimator.beam.handler",
    "keyed_estimator.batch.transform": "keyed_estimator.beam.transform",
    "keyed_estimator.savedmodel.predictor": "keyed_estimator.scoring.predictor",
    "keyed_estimator.serving.client": "keyed_estimator.serving.remote.client",
}


def lazy_exports(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """Returns a package's `__getattr__`, which imports each name from its module on first use."""

    def get(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return get


class MovedModuleFinder:
    """An import hook that answers each old path in `MOVED_MODULES` with the module itself."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED_MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED_MODULES[module.__name__])
