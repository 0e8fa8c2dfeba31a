"""A transform's time, predicted by playing one rank's steps. Its peers are taken to do as it does, when it does."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distfft.execution.blueprint import Blueprint
from distfft.planning.steps import Pass, Start, Wait


class Network(NamedTuple):
    bandwidth: float  # bytes per second, out of one node
    latency: float  # seconds per message


def forecast(blueprint: Blueprint, network: Network) -> str:
    at_home = blueprint.node_of == blueprint.node_of[blueprint.rank]
    neighbours = int(np.count_nonzero(at_home))
    latency = network.latency
    if blueprint.delivery.combined:
        # The bytes are the same, but one courier's share of them does not stand for its node's.
        blueprint, latency = (
            replace(blueprint, choices=blueprint.choices._replace(combined=False)),
            latency / neighbours**2,
        )
    now = computing = carrying = link_free = 0.0
    departures: dict[int, list[float]] = {}  # by stage, when each round has crossed
    awaited: dict[int, int] = {}
    for step in blueprint.schedule.forward:
        if isinstance(step, Pass):
            seconds = blueprint.backend.usual_seconds(step)
            now, computing = now + seconds, computing + seconds
        elif isinstance(step, Start) and step.sends:
            sizes = [each.size for each in step.sends if not at_home[blueprint.topology.rank_of(each.peer)]]
            seconds = sum(sizes) * neighbours / network.bandwidth + len(sizes) * latency
            link_free, carrying = max(link_free, now) + seconds, carrying + seconds
            departures.setdefault(step.stage, []).append(link_free)
        elif isinstance(step, Wait):
            rounds, number = departures.get(step.start.stage, [now]), awaited.get(step.start.stage, 0)
            awaited[step.start.stage] = number + 1
            now = max(now, rounds[min(number, len(rounds) - 1)])
    return (
        f"predicted time: {now:.3g} s, from {computing:.3g} s of passes and {carrying:.3g} s on the network "
        f"at {network.bandwidth * 8e-9:g} Gbit/s per node and {network.latency * 1e6:g} us per message"
    )
