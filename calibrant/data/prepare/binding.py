"""Which of a table's columns feed which of the model's inputs."""

from dataclasses import dataclass, field

from calibrant.config.metrics import AUTO, NONE, MetricSpec
from calibrant.config.reading import ReadOptions
from calibrant.data.formats.media import MediaFolder
from calibrant.data.formats.npy import ArrayTable
from calibrant.data.formats.table import (
    LABEL_NAMES,
    TAG_NAMES,
    UNNAMED,
    Table,
    find_column,
    listed,
    quoted,
    require_column,
)
from calibrant.data.prepare.audio import takes_audio
from calibrant.data.prepare.features import find_features
from calibrant.data.prepare.images import PIXEL_MASK, takes_images
from calibrant.data.prepare.input_roles import InputRoles, describe
from calibrant.data.prepare.text_columns import are_separate, find_text
from calibrant.data.prepare.words import find_words
from calibrant.errors import InputError


@dataclass
class Binding:
    tensors: dict[str, str] = field(default_factory=dict)
    """The column of each input that is given as numbers."""
    features: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The columns of an input that has one for each of its values."""
    images: dict[str, str] = field(default_factory=dict)
    clips: dict[str, str] = field(default_factory=dict)
    text: tuple[str, ...] = ()
    separate: bool = False
    in_words: bool = False
    """Whether the one text comes as a list of words."""
    tagged: bool = False
    """Whether the label has a tag for each of them."""
    label: str | None = None

    @property
    def columns(self) -> list[str]:
        features = [column for columns in self.features.values() for column in columns]
        label = [self.label] if self.label else []
        media = self.images | self.clips
        return list(dict.fromkeys([*self.tensors.values(), *features, *media.values(), *self.text, *label]))

    def describe(self, table: Table) -> str:
        """Which of the table's columns are read as what."""
        texts = "text" if len(self.text) < 2 else "two texts" if self.separate else "one pair of texts"
        read = [
            *(
                ((column,), "tensors" if column == name else f"input {quoted(name)}")
                for name, column in self.tensors.items()
            ),
            *((columns, f"the values of {quoted(name)}") for name, columns in self.features.items()),
            (tuple(self.images.values()), "images"),
            (tuple(self.clips.values()), "audio"),
            (self.text, texts),
            (tuple(filter(None, [self.label])), "labels"),
        ]
        kinds: dict[str, list[str]] = {}
        for columns, kind in read:
            kinds.setdefault(kind, []).extend(columns)
        parts = [
            f"{'each row' if columns == [UNNAMED] else listed(columns)} as {kind}"
            for kind, columns in kinds.items()
            if columns
        ]
        used = set(self.columns)
        if unused := [column for column in table.columns if column not in used]:
            parts.append(f"passed over {listed(unused)}")
        return "; ".join(parts) + "."

    def column_of(self, name: str) -> str | None:
        """The one column that an input comes from."""
        return (self.tensors | self.images | self.clips).get(name) or (self.text[0] if len(self.text) == 1 else None)


def bind(table: Table, roles: InputRoles, options: ReadOptions, metric: MetricSpec) -> Binding:
    binding = Binding(label=_find_label(table, options, metric))
    wanted = [name for name in roles.inputs if name not in options.constants]
    _bind_by_name(binding, table, roles, wanted, options)
    if roles.token_ids in wanted:
        _bind_words(binding, table, roles, options, metric)

    def free() -> list[str]:
        taken = set(binding.columns)
        unused_label = LABEL_NAMES if options.label is not None else ()
        return [name for name in table.columns if name not in taken and not find_column([name], *unused_label)]

    def missing() -> list[str]:
        given = {*binding.tensors, *binding.images, *binding.features, *([roles.token_ids] if binding.text else [])}
        given |= {*binding.clips, roles.mask} if binding.clips else set()
        given |= {PIXEL_MASK} if binding.images else set()
        return [name for name in wanted if name not in given and name not in roles.derivable]

    if roles.token_ids in missing():
        binding.text = find_text(table, free(), options)
        binding.separate = are_separate(table, binding.text, roles, options, metric)
    clips = [name for name in free() if name in table.clips]
    listeners = [name for name in missing() if takes_audio(roles.inputs[name]) and name != roles.mask]
    if clips and listeners and not binding.clips:
        binding.clips[listeners[0]] = clips[0]
    pictures = [name for name in free() if name in table.images]
    takers = [name for name in missing() if takes_images(roles.inputs[name])]
    if pictures and takers:
        binding.images[max(takers, key=lambda name: len(roles.inputs[name].shape or ()))] = pictures[0]
    if table.is_in_input_order:
        _bind_by_position(binding, table, free(), wanted, missing(), options)
    numbers = [name for name in free() if name not in table.texts and name not in table.media]
    if len(missing()) == 1 and (features := find_features(table, numbers, roles.inputs[missing()[0]])):
        binding.features[missing()[0]] = features
    if missing():
        raise _unfed(table, roles, missing())
    if options.label is False or metric is NONE:
        binding.label = None
    return binding


def _find_label(table: Table, options: ReadOptions, metric: MetricSpec) -> str | None:
    if options.label:
        return require_column(table, options.label, "--label")
    if metric.labels == "text":
        # A class, such as the folder of a speaker, is no transcript.
        return None if isinstance(table, MediaFolder) else find_column(table.columns, *metric.columns, *LABEL_NAMES)
    if metric.labels == "boxes" and type(table) is MediaFolder:
        return None
    return find_column(table.columns, *LABEL_NAMES, *metric.columns)


def _bind_by_name(binding: Binding, table: Table, roles: InputRoles, wanted: list[str], options: ReadOptions) -> None:
    for name in wanted:
        given = tuple(require_column(table, column, "reading.columns") for column in options.columns.get(name, ()))
        if len(given) > 1:
            binding.features[name] = given
            continue
        column = given[0] if given else find_column(table.columns, name)
        if column is None or (name == roles.token_ids and column in table.texts):
            continue
        is_image = column in table.images and takes_images(roles.inputs[name])
        (binding.images if is_image else binding.clips if column in table.clips else binding.tensors)[name] = column


def _bind_words(binding: Binding, table: Table, roles: InputRoles, options: ReadOptions, metric: MetricSpec) -> None:
    tags = binding.label if options.label else find_column(table.columns, *TAG_NAMES) or binding.label
    is_tagger = any(len(port.shape or ()) == 3 for port in roles.outputs) and not roles.class_count
    # Unasked, a column that is named in reading.text stays a text, whatever its labels are called.
    wants_tags = is_tagger and not options.text if metric is AUTO else metric.labels in ("tags", "token classes")
    tagged = bool(tags) and wants_tags and options.label is not False
    words, ids = find_words(table, options, tagged=tagged), roles.token_ids or ""
    # Token ids that the data has beside the words come first.
    if words and binding.tensors.get(ids, words) == words:
        binding.tensors.pop(ids, None)
        binding.text, binding.in_words, binding.tagged = (words,), True, tagged
        binding.label = tags if tagged else binding.label


def _bind_by_position(
    binding: Binding, table: Table, free: list[str], wanted: list[str], missing: list[str], options: ReadOptions
) -> None:
    """Columns without telling names are the inputs in order, and then perhaps the label."""
    ranks = [len(table.arrays[column].shape) for column in free] if isinstance(table, ArrayTable) else []
    # Token ids may be followed by their mask or by labels, which have fewer axes.
    ends_in_label = len(ranks) == len(missing) + 1 and ranks[-1] < ranks[0]
    names = wanted if len(table.columns) == len(free) >= len(wanted) and not ends_in_label else missing
    if len(free) - len(names) not in (0, 1) or any(
        column in table.texts + table.media for column in free[: len(names)]
    ):
        return
    binding.tensors |= zip(names, free, strict=False)
    if len(free) > len(names) and not options.label:
        binding.label = binding.label or free[-1]


def _unfed(table: Table, roles: InputRoles, missing: list[str]) -> InputError:
    takes = " and ".join(describe(roles.inputs[name]) for name in missing[:4])
    takes += f" and {len(missing) - 4} more" if len(missing) > 4 else ""
    problem = f"{table.origin} has no column for the model's input {takes}."
    if len(missing) == len(roles.inputs.keys() - roles.derivable) and (table.texts or table.media):
        kind = "images" if table.images else "audio" if table.clips else "text"
        problem += f" It holds {kind}, which the model does not seem to take: prepare tensors in a module:function."
    name = quoted(missing[0])[1:-1]
    fix = f"Name one after the input, or map one with --set reading.columns.{name}=COLUMN."
    # A constant in place of the samples, or of their mask, would leave the gate nothing to judge.
    is_setting = len(roles.inputs[missing[0]].shape or ()) < 2 and len(missing) < len(roles.inputs)
    if is_setting and missing[0] not in (roles.token_ids, roles.mask):
        fix += f" If it is the same in all rows, give --set reading.constants.{name}=VALUE."
    return InputError(f"{problem} Its columns are {listed(table.columns)}. {fix}")
