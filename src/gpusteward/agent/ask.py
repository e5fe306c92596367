"""When to ask the controller for GPUs, and which to keep from the kubelet meanwhile. No I/O."""

import secrets
from collections.abc import Set

from msgspec.structs import replace

from gpusteward.agent.checkpoint import Course
from gpusteward.api.change import DisruptionGrant, DisruptionRequest


def is_granted(ask: DisruptionRequest | None, grant: DisruptionGrant | None) -> bool:
    return bool(ask and grant and grant.id == ask.id and grant.stage != "Queued")


def withhold(
    course: Course,
    disrupted: frozenset[str],
    grant: DisruptionGrant | None,
    *,
    proven: Set[str],
    held: Set[str],
    narrowed: Set[str],
    may_ask: bool,
) -> Course:
    """Return the course with its ask and its withheld GPUs up to date. All sets hold addresses.

    `narrowed` has the withheld GPUs of which less is to be kept than has been so far.
    """
    ask, gpus = course.ask, tuple(sorted(disrupted))
    withheld = (course.withheld & disrupted) - narrowed
    begun, granted = ask is not None and ask.begun, is_granted(ask, grant)
    without_place = grant is None or grant.stage == "Queued"
    if ask and without_place and not begun:
        withheld = frozenset()
    in_use = disrupted & (held | (proven - withheld))

    # A grant covers the GPUs that were emptied for it, and no others.
    covered = ask is not None and granted and in_use <= set(ask.gpus) - narrowed
    if covered or not in_use:  # the latter needs no grant, as nobody would notice
        stands = ask and (begun or (covered and disrupted))
        ask = replace(ask, gpus=gpus) if ask and stands else None
        return replace(course, ask=ask, withheld=disrupted)
    if not (may_ask or begun):
        return replace(course, ask=None, withheld=frozenset())
    repair = ask is not None and ask.repair
    id = ask.id if ask and not granted else secrets.token_hex(4)
    return replace(
        course, ask=DisruptionRequest(id, "", gpus, begun=begun, repair=repair), withheld=withheld
    )
