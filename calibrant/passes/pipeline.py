"""The list of passes, as a pure function of the settings."""

from calibrant.config.passes import PassOptions
from calibrant.errors import InputError
from calibrant.passes.contract import Fact
from calibrant.passes.registry import BUILT_IN, FINISHING, OPTIONAL, REWRITING, SHAPED, find_pass


def pass_names(options: PassOptions) -> tuple[str, ...]:
    """The passes to run, each once."""
    for name in (*options.skip, *options.extra, *options.order):
        find_pass(name)
    if options.order:
        listed = (*options.order, *options.extra)
    else:
        listed = (
            *(name for name in REWRITING if name not in OPTIONAL or name in options.extra),
            *(name for name in options.extra if name not in BUILT_IN),
            *FINISHING,
        )
    names = tuple(name for name in dict.fromkeys(listed) if name not in options.skip)
    _check_order(names)
    return names


def _check_order(names: tuple[str, ...]) -> None:
    facts: set[Fact] = set()
    broken_by: dict[Fact, str] = {}

    def require(needs: tuple[Fact, ...], who: str) -> None:
        for fact in needs:
            if fact not in facts:
                givers = " or ".join(repr(name) for name, known in BUILT_IN.items() if fact in known.gives)
                place = f"after {broken_by[fact]!r} and before it" if fact in broken_by else "before it"
                raise InputError(f"{who} needs {fact}. Let {givers} run {place}: see passes.skip and passes.order.")

    for name in names:
        current = find_pass(name)
        require(current.needs, f"The pass {name!r}")
        broken_by |= dict.fromkeys(facts.intersection(current.breaks), name)
        facts = facts.difference(current.breaks).union(current.gives)
    require(SHAPED, "Quantization")
