"""A mount's group, in the words of `status`, `top`, `run`, `warm` and `doctor`."""

from cachefs.control.protocol import Message
from cachefs.units import show_size

_SHOWN = 8


def count_up(report: Message) -> str:
    up = sum(peer["health"] == "up" for peer in report["peers"])
    return f"{up} of {len(report['peers'])} up"


def others(report: Message) -> Message:
    """The nodes whose shares `warm --share` leaves to them."""
    health = [peer["health"] for peer in report["peers"] if not peer["self"]]
    return {"other_nodes": len(health), "other_nodes_up": health.count("up")}


def problems(report: Message) -> list[str]:
    """If this node cannot take part, that is why no other is up."""
    if problem := report["peer_problem"]:
        return [f"this node: {problem}"]
    down = [f"{p['address']}: {p['problem']}" for p in report["peers"] if p["problem"]]
    return down[:_SHOWN] + [f"and {len(down) - _SHOWN} more"] * (len(down) > _SHOWN)


def rows(report: Message, traffic: Message, per: str = "") -> list[tuple[str, str]]:
    if not report["peers"]:
        return []
    received, sent = (show_size(traffic[key]) + per for key in ("peer_bytes", "served_bytes"))
    return [
        ("Peers", f"{count_up(report)}; {received} received, {sent} sent"),
        *(("Peer down", problem) for problem in problems(report)),
    ]
