"""Acts on a module just after the script has imported it."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_actions: dict[str, list[Callable[[ModuleType], None]]] = {}


def _act(name: str, module: ModuleType) -> None:
    for action in _actions.pop(name, ()):
        try:  # noqa: SIM105  (contextlib would slow the start of every process.)
            action(module)
        except Exception:
            pass  # Another version of the library, which then runs as it would without us.


class _Finder:
    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _actions:
            return None
        later = sys.meta_path[sys.meta_path.index(cls) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        # Only a loader that belongs to this one module may be changed.
        if spec is None or spec.loader is None or getattr(spec.loader, "name", None) != name:
            return spec
        loader, execute = spec.loader, spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            execute(module)
            _act(name, module)

        loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def after(name: str, action: Callable[[ModuleType], None]) -> None:
    _actions.setdefault(name, []).append(action)
    if name in sys.modules:
        _act(name, sys.modules[name])
    elif _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
