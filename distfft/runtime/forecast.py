"""Predicts a transform's time on a network, for `explain`."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distfft.planner.steps import Pass, Start, Wait
from distfft.runtime.report import report
from distfft.runtime.specification import PlanSpec


class Network(NamedTuple):
    bandwidth: float  # bytes per second, out of one node
    latency: float  # seconds per message


def report_with_forecast(spec: PlanSpec, network: Network) -> str:
    embedded = spec.four_step and spec.four_step.is_embedded
    return report(spec) if embedded else f"{report(spec)}\n{forecast(spec, network)}"


def forecast(spec: PlanSpec, network: Network) -> str:
    """Predicts a transform's time by playing one rank's steps. Its peers are taken to do as it does, when it does."""
    on_node = spec.node_of == spec.node_of[spec.rank]
    neighbours = int(np.count_nonzero(on_node))
    latency = network.latency
    if spec.delivery.combined:
        # The bytes are the same, but one gateway's share of them does not stand for its node's.
        spec = replace(spec, choices=spec.choices._replace(combined=False))
        latency = latency / neighbours**2
    now = computing = carrying = link_free = 0.0
    departures: dict[int, list[float]] = {}  # by stage, when each round has crossed
    awaited: dict[int, int] = {}
    for step in spec.schedule.forward:
        if isinstance(step, Pass):
            seconds = spec.backend.usual_seconds(step)
            now, computing = now + seconds, computing + seconds
        elif isinstance(step, Start) and step.sends:
            sizes = [each.size for each in step.sends if not on_node[spec.topology.rank_of(each.peer)]]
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
