"""What a model's signature says about feeding it: which inputs are tokens, masks and caches, and its batch axis."""

from calibrant.data.formats.table import plain_name, quoted
from calibrant.data.generation.ports import empty_cache
from calibrant.data.input_names import CACHE_SWITCH, MASKS, POSITIONS, TOKEN_IDS, TOKEN_TYPES
from calibrant.errors import InputError
from calibrant.graph.signature import Port, Signature


class InputRoles:
    def __init__(self, signature: Signature, batched: bool | None = None) -> None:
        signature = signature.leading
        self.inputs = {port.name: port for port in signature.inputs}
        self.outputs = signature.outputs
        _check_inputs(signature)
        self.mask, self.token_types, self.positions = map(self._token_input, (MASKS, TOKEN_TYPES, POSITIONS))
        self.token_ids = self._token_input(TOKEN_IDS) or self._only_other_integers()
        self.cache_switch = CACHE_SWITCH if self.token_ids and CACHE_SWITCH in self.inputs else None
        self.caches = {port.name: shape for port in signature.inputs if self.token_ids and (shape := empty_cache(port))}
        helpers = (self.mask, self.token_types, self.positions, self.cache_switch, *self.caches)
        self.derivable = {name for name in helpers if name and self.token_ids}

        fed = [port for port in signature.inputs if port.name != self.cache_switch]
        axes = [port.shape[0] for port in fed if port.shape]
        self.batched = _has_batch_axis(fed, signature.outputs) if batched is None else batched
        if self.batched and any(port.shape == () for port in fed):
            raise InputError("The model has a scalar input, so its rows cannot share a batch. Remove reading.batched.")
        self.fixed_batch = next((axis for axis in axes if isinstance(axis, int)), None) if self.batched else None
        # Whether a batch that the user made can be taken apart along axis 0.
        self.divisible = self.batched or (
            batched is None and not any(isinstance(axis, int) for axis in axes) and not any(map(_is_time_major, fed))
        )

    @property
    def class_count(self) -> int | None:
        """The width of the model's scores, if it has one output that could be scores."""
        widths = [port.shape[-1] for port in self.outputs if port.shape and len(port.shape) == 2]
        return widths[0] if len(widths) == 1 and isinstance(widths[0], int) else None

    @property
    def fixed_length(self) -> int | None:
        """The number of tokens in a row, if the model fixes it."""
        shapes = [self.inputs[name].shape for name in (self.token_ids, self.mask) if name]
        return next((shape[1] for shape in shapes if shape and isinstance(shape[1], int)), None)

    def _token_input(self, names: tuple[str, ...]) -> str | None:
        ports = (port for port in self.inputs.values() if port.shape is None or len(port.shape) == 2)
        return next((port.name for port in ports if plain_name(port.name) in names), None)

    def _only_other_integers(self) -> str | None:
        known = (self.mask, self.token_types, self.positions)
        ports = [port for port in self.inputs.values() if port.name not in known]
        fits = len(ports) == 1 and ports[0].dtype in ("int32", "int64") and len(ports[0].shape or ()) == 2
        return ports[0].name if fits else None


def describe(port: Port) -> str:
    """Such as "'x' as float32 [batch, 3]"."""
    axes = ", ".join("?" if axis is None else str(axis) for axis in port.shape or ())
    return f"{quoted(port.name)} as {port.dtype} " + ("of any shape" if port.shape is None else f"[{axes}]")


def _check_inputs(signature: Signature) -> None:
    if not signature.inputs:
        raise InputError("The model has no inputs, so there is nothing to calibrate it on.")
    for port in signature.inputs:
        if port.dtype in ("object", "sequence", "optional"):
            raise InputError(
                f"The model's input {quoted(port.name)} is no tensor of numbers, and cannot be fed. "
                "Export the model without its preprocessing."
            )


def _has_batch_axis(inputs: list[Port], outputs: tuple[Port, ...]) -> bool:
    """Rows share a batch only where nothing speaks against it: one row at a time is always right."""
    if any(port.shape == () for port in (*inputs, *outputs)) or any(map(_is_time_major, inputs)):
        return False
    fed = {port.shape[0] if port.shape else None for port in inputs}
    if None in fed and any(isinstance(axis, int) for axis in fed):
        return False
    given = {port.shape[0] for port in outputs if port.shape}
    if fed == {None}:
        return not any(isinstance(axis, int) for axis in given)
    return len((fed | given) - {None}) == 1


def _is_time_major(port: Port) -> bool:
    return any(isinstance(axis, str) and "batch" in axis.casefold() for axis in (port.shape or ())[1:])
