"""Python runs this at start-up, since its folder leads PYTHONPATH. The one that it hides runs next."""

import os
import sys


def _run_hidden() -> None:
    from importlib.machinery import PathFinder

    here = os.path.dirname(os.path.realpath(__file__))
    spec = PathFinder.find_spec(__name__, [entry for entry in sys.path if os.path.realpath(entry) != here])
    if spec and spec.loader:
        from importlib.util import module_from_spec

        sys.modules[__name__] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if os.environ.get("SMRUN_HOOK"):
    import _smrun_hook  # noqa: F401
_run_hidden()
