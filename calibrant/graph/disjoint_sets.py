"""Disjoint sets that come out in the order they went in."""

from collections.abc import Hashable
from typing import Generic, TypeVar

Member = TypeVar("Member", bound=Hashable)


class Groups(Generic[Member]):
    def __init__(self) -> None:
        self._parents: dict[Member, Member] = {}

    def leader(self, member: Member) -> Member:
        parents = self._parents
        while (parent := parents.setdefault(member, member)) != member:
            parents[member] = parents[parent]
            member = parents[parent]
        return member

    def join(self, *members: Member) -> None:
        for member in members:
            self._parents[self.leader(member)] = self.leader(members[0])

    def all(self) -> list[list[Member]]:
        groups: dict[Member, list[Member]] = {}
        for member in list(self._parents):
            groups.setdefault(self.leader(member), []).append(member)
        return list(groups.values())
