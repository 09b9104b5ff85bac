"""Decides whether ranks hang, and whom they wait for.

A hang is ranks that wait in a collective while nothing in their world does anything. One that works is slow.
"""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from smrun.base.text import listed
from smrun.diagnose.causes import known
from smrun.diagnose.model import Frame, Verdict
from smrun.job.options import Options
from smrun.supervise.status import STALE_S, RankState, View

REPORT_S = 30
# A rank that has gone cannot come back; this only lets a collective that it had completed arrive.
LEFT_EARLY_S = 6
_FRAMES_SHOWN = 8
_PLACES_SHOWN = 12

Placed = tuple[str, RankState]


class Hang(Struct, frozen=True):
    verdict: Verdict
    idle: float
    # It has lasted long enough to end the job.
    final: bool


def rank_names(numbers: Iterable[int]) -> str:
    """Such as `ranks 0-6, 9`."""
    ordered = sorted(set(numbers))
    runs: list[list[int]] = []
    for number in ordered:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    spans = (str(first) if first == last else f"{first}-{last}" for first, last in runs)
    return f"rank{'s' * (len(ordered) > 1)} {listed(spans)}"


def _doing(state: RankState) -> str:
    if state.state == "waiting":
        return f"waiting in {state.pending[0].name if state.pending else 'a collective'}"
    return {"running": "not in a collective", "leaving": "exiting", "finished": "exited with code 0"}[
        state.state
    ]


def stacks(ranks: Sequence[Placed]) -> str:
    """Grouped by place, the rarest first: that is usually the culprit."""
    places: dict[tuple[str, tuple[Frame, ...]], list[Placed]] = {}
    for host, state in ranks:
        frames = state.stack[-_FRAMES_SHOWN:]
        if state.place and state.place not in frames and state.state != "finished":
            frames = [state.place, *frames]
        places.setdefault((_doing(state), tuple(frames)), []).append((host, state))
    ordered = sorted(places.items(), key=lambda item: (len(item[1]), item[0][0].startswith("waiting")))
    lines = []
    for (doing, shown), members in ordered[:_PLACES_SHOWN]:
        hosts = listed(dict.fromkeys(host for host, _ in members), 4)
        lines.append(f"{rank_names(state.rank for _, state in members)} on {hosts}: {doing}")
        lines += [f"    {frame}" for frame in shown]
    if len(ordered) > _PLACES_SHOWN:
        lines.append(f"and {len(ordered) - _PLACES_SHOWN} more places")
    return "\n".join(lines)


def blame(cause: str, error: str, culprit: Placed, ranks: Sequence[Placed]) -> Verdict:
    host, state = culprit
    diagnosis = known(cause, error, state.place)
    return Verdict(exit_code=1, diagnosis=diagnosis, host=host, rank=state.rank, details=stacks(ranks))


def left_early(gone: Sequence[Placed], needing: str, ranks: Sequence[Placed]) -> Verdict:
    names = rank_names(state.rank for _, state in gone)
    return blame(
        "rank-left-early", f"{names.capitalize()} exited with code 0 while {needing}", gone[0], ranks
    )


def _waits(waiting: Sequence[Placed]) -> str:
    first = waiting[0][1]
    where = f" at {first.place.file}:{first.place.line}" if first.place else ""
    verb = "waits" if len(waiting) == 1 else "wait"
    return f"{rank_names(state.rank for _, state in waiting)} {_doing(first).replace('waiting', verb)}{where}"


def _mismatch(waiting: Sequence[Placed]) -> list[list[Placed]]:
    """Ranks that are in different collectives at one place in a group's sequence, by collective."""
    calls: dict[tuple[str, int], dict[str, list[Placed]]] = {}
    for placed in waiting:
        for call in placed[1].pending:
            if call.number is not None:
                calls.setdefault((call.group, call.number), {}).setdefault(call.name, []).append(placed)
    return next((sorted(by_name.values(), key=len) for by_name in calls.values() if len(by_name) > 1), [])


def _limit(waiting: Sequence[Placed], options: Options) -> float:
    """With no timeout of the user's or torch's, the job could yet go on, and is only reported."""
    if options.hang_timeout is not None:
        return options.hang_timeout or float("inf")
    timeouts = [call.timeout for _, state in waiting for call in state.pending if call.timeout > 0]
    return min(timeouts, default=float("inf"))


def _in_world(views: Sequence[View], options: Options) -> Hang | None:
    if any(view.age > STALE_S or view.status.starting or view.status.failures for view in views):
        return None
    ranks = sorted(
        ((view.host, state) for view in views for state in view.status.ranks), key=lambda r: r[1].rank
    )
    waiting = [placed for placed in ranks if placed[1].state == "waiting"]
    if not waiting:
        return None
    laggards = [placed for placed in ranks if placed[1].state == "running"]
    gone = [placed for placed in ranks if placed[1].state in ("leaving", "finished")]
    needs_all = any(not state.pending or any(c.group == "0" for c in state.pending) for _, state in waiting)
    waited = min(state.idle for _, state in waiting + laggards)
    idle, limit = min(waited, *(view.status.idle for view in views)), _limit(waiting, options)
    # A wrapper whose rank has finished may be about to start the next one.
    over = {view.host for view in views if view.status.done} | {host for host, _ in waiting}
    if gone and needs_all and not laggards:
        sure = any(host in over or state.state == "leaving" for host, state in gone)
        verdict = left_early(gone, f"{_waits(waiting)}.", ranks)
        return Hang(verdict, idle, (waited if sure else idle) >= (LEFT_EARLY_S if sure else limit))
    if groups := _mismatch(waiting):
        error = "Ranks are in different collectives: " + "; ".join(map(_waits, groups[:3])) + "."
        return Hang(blame("collective-mismatch", error, groups[0][0], ranks), idle, idle >= limit)
    if laggards:
        names, has = rank_names(state.rank for _, state in laggards), "has" if len(laggards) == 1 else "have"
        error = f"Hang: {names} {has} done nothing for {idle:.0f} s, while {_waits(waiting)}."
        return Hang(blame("hang", error, laggards[0], ranks), idle, idle >= limit)
    # With everyone waiting, a link may be down for a while, or a transfer that we cannot see under way.
    error = f"Hang: nothing has moved for {idle:.0f} s, and {_waits(waiting)}."
    if absent := [view.host for view in views if not view.status.ranks]:
        error += f" No rank runs on {listed(absent)}."
    return Hang(blame("hang", error, waiting[0], ranks), idle, idle >= max(limit, 2 * options.peer_timeout))


def find_hang(views: Sequence[View], options: Options) -> Hang | None:
    worlds: dict[str, list[View]] = {}
    for view in views:
        worlds.setdefault(view.status.world, []).append(view)
    hangs = filter(None, (_in_world(world, options) for world in worlds.values()))
    return max(hangs, key=lambda hang: (hang.final, hang.idle), default=None)
