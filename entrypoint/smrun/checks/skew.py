"""Whether all hosts have the same versions."""

from collections import Counter
from collections.abc import Mapping

from msgspec import Struct

from smrun.checks.packages import public


class Difference(Struct, frozen=True):
    """Versions are "" for a package that is not installed."""

    host: str
    package: str
    version: str
    # What the others have, and one of them.
    usual: str
    usual_host: str

    def __str__(self) -> str:
        own = f"{self.package} {self.version}" if self.version else f"no {self.package}"
        return f"{self.host} has {own}, but {self.usual_host} has {self.usual or 'none'}"


def differences(versions: Mapping[str, Mapping[str, str]], locked: Mapping[str, str]) -> list[Difference]:
    """The odd hosts out. In a tie the locked version is the usual one, and then the first host's."""
    found = []
    for package in sorted({name for installed in versions.values() for name in installed}):
        # A CPU group may rightly have the +cpu build of the same release.
        by_host = {host: public(installed.get(package, "")) for host, installed in versions.items()}
        counts = Counter(by_host.values())
        _, _, _, usual = max(
            (count, version == public(locked.get(package, "")), -order, version)
            for order, (version, count) in enumerate(counts.items())
        )
        usual_host = next(host for host, version in by_host.items() if version == usual)
        found += [
            Difference(host, package, version, usual, usual_host)
            for host, version in by_host.items()
            if version != usual
        ]
    return found
