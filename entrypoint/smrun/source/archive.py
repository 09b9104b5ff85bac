"""Unpacks a source tarball, or refuses it whole.

tarfile's own filters are missing from the Python of Debian 12, and they limit no size.
"""

import bz2
import contextlib
import gzip
import lzma
import os
import shutil
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast

from smrun.base import log
from smrun.base.errors import JobError
from smrun.base.text import GIB, MIB, clip, size

MAX_BYTES = 10 * GIB
MAX_MEMBERS = 200_000
SIZE_FIX = "Keep only code in source_dir, and send data and models through a channel."
_REPACK_FIX = "Pack it again with `tar -czf sourcedir.tar.gz -C SOURCE_DIR .`, or let the SDK do that."
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}


class _Refused(Exception):
    """What is wrong with the archive, and the fix."""


class _Bounded:
    """tarfile reads a long name or an extended header in one piece, whatever size it claims."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.seek, self.tell = stream.seek, stream.tell

    def read(self, count: int) -> bytes:
        if not 0 <= count <= MIB:
            raise tarfile.ReadError(f"a header claims {size(count)}")
        return self._stream.read(count)


def _escapes(what: str) -> _Refused:
    return _Refused(
        f"holds {what}, which leads outside its folder",
        "Pack only relative paths, and files in place of links: `tar -czhf sourcedir.tar.gz -C SOURCE_DIR .`",
    )


def _inside(root: Path, name: str) -> Path:
    if name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise _escapes(repr(clip(name, 200)))
    return root / name


def _write(tar: tarfile.TarFile, member: tarfile.TarInfo, target: Path) -> None:
    with cast(IO[bytes], tar.extractfile(member)) as data, target.open("xb") as file:
        shutil.copyfileobj(data, file, MIB // 2)
    target.chmod(member.mode & 0o755 | 0o600)
    with contextlib.suppress(OverflowError, ValueError):
        os.utime(target, (member.mtime, member.mtime))


def _link(links: dict[Path, tarfile.TarInfo], root: Path) -> None:
    """Links come after all files, so that none is written through one; and are judged once all exist."""
    for target, member in links.items():
        target.symlink_to(member.linkname)
    for target, member in links.items():
        if not Path(os.path.realpath(target)).is_relative_to(root):
            raise _escapes(f"the link {clip(member.name, 200)!r} to {clip(member.linkname, 200)!r}")


def _extract(tar: tarfile.TarFile, root: Path) -> None:
    links: dict[Path, tarfile.TarInfo] = {}
    total = 0
    for count, member in enumerate(tar, 1):
        total += max(member.size, 0)
        if total > MAX_BYTES:
            raise _Refused(f"unpacks to more than the limit of {size(MAX_BYTES)}", SIZE_FIX)
        if count > MAX_MEMBERS:
            raise _Refused(f"holds more than the limit of {MAX_MEMBERS:,} files", SIZE_FIX)
        target = _inside(root, member.name)
        if member.isdir():
            target.mkdir(parents=True, exist_ok=True)
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        if member.islnk() and _inside(root, member.linkname) == target:
            continue  # GNU tar's record of a file that it was given twice.
        # Of two members with one name, the later counts.
        target.unlink(missing_ok=True)
        links.pop(target, None)
        if member.issym():
            links[target] = member
        elif member.islnk():
            os.link(_inside(root, member.linkname), target)
        elif member.isfile():
            _write(tar, member, target)
        else:
            log.warn(f"{member.name} is a device or a pipe, and is left out of the code")
    _link(links, root)


def _read_to_end(stream: IO[bytes]) -> None:
    """tarfile takes a damaged header for the end, and gzip tests its checksum only at the real one."""
    for _ in range(64):
        padding = stream.read(MIB)
        if padding.strip(b"\0"):
            raise tarfile.ReadError("a header is damaged")
        if not padding:
            return


def unpack(archive: Path, folder: Path, label: str) -> None:
    """Fills an empty folder. `label` is what the user calls the archive."""
    try:
        with archive.open("rb") as file:
            start = file.read(8)
        if start.startswith(b"PK\x03\x04"):
            raise _Refused("is a zip file, not a tar archive", _REPACK_FIX)
        opener = next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), open)
        with (
            opener(archive, "rb") as stream,
            tarfile.open(fileobj=cast(IO[bytes], _Bounded(stream)), mode="r:") as tar,
        ):
            _extract(tar, folder.resolve())
            _read_to_end(stream)
    except _Refused as refusal:
        problem, fix = refusal.args
        raise JobError(f"The source archive {label} {problem}.", fix, cause="bad-source") from None
    except (
        OSError,
        EOFError,
        ValueError,
        RecursionError,
        tarfile.TarError,
        zlib.error,
        lzma.LZMAError,
    ) as error:
        if isinstance(error, OSError) and error.errno:
            raise JobError(f"Cannot unpack {label}: {clip(str(error), 300)}.", cause="bad-source") from None
        raise JobError(
            f"The source archive {label} is corrupt or not a tar archive ({clip(str(error), 200)}).",
            _REPACK_FIX,
            cause="bad-source",
        ) from None
