"""Settings of the passes over the float graph."""

from calibrant.config.section import Section


class PassOptions(Section):
    """Which passes run. Naming a pass twice is the same as naming it once."""

    skip: tuple[str, ...] = ()
    """Passes to leave out. One that a later step needs cannot be skipped."""
    extra: tuple[str, ...] = ()
    """Your own passes, by their names in the entry-point group `calibrant.passes`. They run in this order."""
    order: tuple[str, ...] = ()
    """The whole list of passes, in place of the default one. An order that cannot work is refused."""
