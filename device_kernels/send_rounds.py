"""Packs point-to-point sends into rounds. A round takes as long as its longest message."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

_MAX_EQUAL_ROUNDS = 16
_MAX_EQUAL_MESSAGES = 4096  # The packing time is quadratic in the number of messages.


class Message(NamedTuple):
    length: int
    sender: int
    source: int
    receiver: int
    target: int

    @property
    def endpoints(self) -> tuple[int, int]:
        """The sender and the receiver, in disjoint index ranges."""
        return self.sender, ~self.receiver


Round = Sequence[Message]  # Longest first. No device sends or receives twice.


def pack_first_fit(messages: Sequence[Message]) -> list[Round]:
    """Assigns each message, longest first, to the first round in which its devices are free."""
    rounds: dict[int, list[Message]] = defaultdict(list)
    sending, receiving = defaultdict(int), defaultdict(int)  # One bit per round.
    for message in sorted(messages, key=lambda message: -message.length):
        busy = sending[message.sender] | receiving[message.receiver]
        free = ~busy & (busy + 1)
        rounds[free].append(message)
        sending[message.sender] |= free
        receiving[message.receiver] |= free
    return list(rounds.values())


def pack_shortest_rounds(messages: Sequence[Message]) -> list[Round]:
    """Splits messages to equal lengths if that reduces the total to the busiest device's load."""
    rounds, load = pack_first_fit(messages), Counter[int]()
    for message in messages:
        load.update(dict.fromkeys(message.endpoints, message.length))
    max_load, unit = (
        max(load.values(), default=0),
        math.gcd(*(message.length for message in messages)),
    )
    if (
        sum(messages[0].length for messages in rounds) == max_load
        or max_load > unit * _MAX_EQUAL_ROUNDS
        or sum(message.length for message in messages) > unit * _MAX_EQUAL_MESSAGES
    ):
        return rounds
    units = [
        Message(
            unit, message.sender, message.source + offset, message.receiver, message.target + offset
        )
        for message in messages
        for offset in range(0, message.length, unit)
    ]
    return _color_edges(units)


def _color_edges(messages: Sequence[Message]) -> list[Round]:
    """Colors the edges of a bipartite graph, by swapping two colors along alternating paths."""
    assigned: dict[int, dict[int, Message]] = defaultdict(dict)  # By endpoint, then by round.
    for message in messages:
        a, b = (
            next(r for r in itertools.count() if r not in assigned[end])
            for end in message.endpoints
        )
        moving, end = message, message.endpoints[0]
        while moving:  # Round a is free at `end`. The other endpoint's message in a moves to b.
            other = sum(moving.endpoints) - end
            displaced = assigned[other].get(a)
            assigned[end][a] = assigned[other][a] = moving
            if displaced:
                del assigned[sum(displaced.endpoints) - other][a]
            moving, end, a, b = displaced, other, b, a
    rounds: dict[int, list[Message]] = defaultdict(list)
    for sender in (end for end in assigned if end >= 0):
        for index, message in assigned[sender].items():
            rounds[index].append(message)
    return list(rounds.values())
