"""Finds the training interpreter and reads what is installed in it, importing none of it."""

import ast
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from smrun.base.errors import JobError
from smrun.base.text import clip, decode
from smrun.machine.model import Package, Stack

IMAGE_PREFIX = Path("/opt/smrun")
IMAGE_PYTHON = Path("/opt/stack/bin/python")
LOCK_NAME = "smrun-lock.txt"
_TIMEOUT = 60
_FIX = "Set smrun_python or SMRUN_PYTHON to the interpreter that has torch, such as /opt/venv/bin/python."
# It imports nothing that a file of the user's could shadow. Start-up hooks may print, hence the label.
_DESCRIBE = """
import os, sys
uname, own = os.uname(), sys.implementation
dotted = lambda version: ".".join(map(str, version))
print("\\nstack=" + ascii((sys.prefix, [entry for entry in sys.path if entry], {
    "implementation_name": own.name,
    "implementation_version": dotted(own.version[:3]),
    "os_name": os.name,
    "platform_machine": uname.machine,
    "platform_python_implementation": {"cpython": "CPython", "pypy": "PyPy"}.get(own.name, own.name),
    "platform_release": uname.release,
    "platform_system": uname.sysname,
    "platform_version": uname.version,
    "python_full_version": dotted(sys.version_info[:3]),
    "python_version": dotted(sys.version_info[:2]),
    "sys_platform": sys.platform,
})))
"""
_FINDS_TORCH = "import importlib.util, sys; sys.exit(importlib.util.find_spec('torch') is None)"
_HEADER = re.compile(rb"\n(Name|Version|Requires-Dist): *([^\r\n]+)")
_TOP_LEVEL = re.compile(rb"\n([A-Za-z_]\w*)(?:/|\.py,|\.[\w.-]*so,)")
_PIN = re.compile(r"^([A-Za-z0-9][\w.-]*)(?:\[.*?\])? *== *([^\s;\\#]+) *(?:;([^\\#\n]*))?", re.MULTILINE)


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def in_image() -> bool:
    return Path(sys.prefix) == IMAGE_PREFIX


def _has_torch(python: str) -> bool:
    try:
        command = [python, "-c", _FINDS_TORCH]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return done.returncode == 0


def find_python(option: str | None) -> Path:
    """Symbolic links stay as they are: a virtual environment is known by the path of its link."""
    if option:
        found = shutil.which(os.path.expanduser(option))
        if found is None:
            problem = "a folder" if os.path.isdir(option) else "not a program that can be run here"
            raise JobError(f"The option python is {option!r}, which is {problem}.", _FIX, cause="bad-option")
        return Path(found).absolute()
    if in_image() and IMAGE_PYTHON.exists():
        return IMAGE_PYTHON
    if importlib.util.find_spec("torch") is None:
        on_path = (
            shutil.which(name, path=folder) for folder in os.get_exec_path() for name in ("python", "python3")
        )
        for python in dict.fromkeys(filter(None, on_path)):
            if _has_torch(python):
                return Path(python).absolute()
    return Path(sys.executable)


def _describe(python: Path, environ: Mapping[str, str]) -> tuple[str, list[str], dict[str, str]]:
    try:
        done = subprocess.run(
            [python, "-c", _DESCRIBE],
            env=dict(environ),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT,
        )
    except OSError as error:
        problem = error.strerror or str(error)
    except subprocess.TimeoutExpired:
        problem = f"it gave no answer within {_TIMEOUT} s"
    else:
        if answer := re.search(r"^stack=(\(.*\))$", decode(done.stdout), re.MULTILINE):
            prefix, path, markers = ast.literal_eval(answer[1])
            return prefix, path, markers
        problem = clip(" ".join(decode(done.stderr).split()), 300) or f"it exited with code {done.returncode}"
    raise JobError(f"{python} does not work as a Python 3 interpreter: {problem}.", _FIX, cause="bad-option")


def _read(path: str, *, until: bytes = b"") -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            if not until:
                return file.readall()
            data = b""
            while until not in data and (more := file.read(16384)):
                data += more.replace(b"\r", b"")
            return data.partition(until)[0]
    except OSError:
        return b""


def _modules(folder: str) -> tuple[str, ...]:
    names = _read(f"{folder}/top_level.txt").split() or _TOP_LEVEL.findall(b"\n" + _read(f"{folder}/RECORD"))
    return tuple(sorted(name.decode(errors="replace") for name in set(names) - {b"__pycache__"}))


def _packages(folder: str) -> Iterator[tuple[str, Package]]:
    try:
        # Not sorted: of two records of one package, importlib.metadata takes the first that is listed.
        entries = os.listdir(folder)
    except OSError:
        return
    for entry in entries:
        if not entry.endswith((".dist-info", ".egg-info")):
            continue
        info = f"{folder}/{entry}"
        files = (f"{info}/METADATA", f"{info}/PKG-INFO", info)
        headers = next(filter(None, (_read(file, until=b"\n\n") for file in files)), b"")
        fields: dict[bytes, list[str]] = {}
        for key, value in _HEADER.findall(b"\n" + headers):
            fields.setdefault(key, []).append(value.decode(errors="replace").strip())
        if b"Name" in fields and b"Version" in fields:
            package = Package(fields[b"Version"][0], tuple(fields.get(b"Requires-Dist", ())), _modules(info))
            yield canonical(fields[b"Name"][0]), package


def _torch_cuda(sys_path: list[str]) -> str:
    source = next(filter(None, (_read(f"{folder}/torch/version.py") for folder in sys_path)), b"")
    match = re.search(rb"^cuda\b.*= *['\"]([\d.]+)['\"]", source, re.MULTILINE)
    return match[1].decode() if match else ""


def read_stack(python: Path, environ: Mapping[str, str]) -> Stack:
    prefix, sys_path, markers = _describe(python, environ)
    packages: dict[str, Package] = {}
    for folder in sys_path:
        for name, package in _packages(folder):
            packages.setdefault(name, package)
    return Stack(
        python=python,
        sys_path=tuple(map(Path, sys_path)),
        markers=markers,
        packages=dict(sorted(packages.items())),
        prefix=Path(prefix),
        cuda=_torch_cuda(sys_path),
    )


def locked_versions(stack: Stack) -> dict[str, str]:
    """The pins that the stack was built from, as far as they apply to its interpreter."""
    from packaging.markers import Marker

    lock = decode(_read(f"{stack.prefix}/{LOCK_NAME}")) if stack.prefix else ""
    pins = {}
    for name, version, rest in _PIN.findall(lock):
        marker = rest.partition("--hash")[0].strip()
        try:
            if not marker or Marker(marker).evaluate(stack.markers):
                pins[canonical(name)] = version
        except ValueError:
            continue
    return pins
