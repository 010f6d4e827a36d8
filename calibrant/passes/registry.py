"""Every pass by name, in the default order."""

from difflib import get_close_matches
from importlib.metadata import entry_points

from calibrant.errors import InputError
from calibrant.passes.contract import Fact, Pass

ENTRY_POINT_GROUP = "calibrant.passes"
CANONICAL = (Fact.INLINED, Fact.OPSET, Fact.INITIALIZERS, Fact.FLOAT32, Fact.NAMES, Fact.FOLDED)
SHAPED = (*CANONICAL, Fact.SHAPES)


def _built_in(
    place: str, needs: tuple[Fact, ...] = (), gives: tuple[Fact, ...] = (), breaks: tuple[Fact, ...] = ()
) -> tuple[str, Pass]:
    """The pass at `folder/a-b` is named `a-b`. It is the function `a_b(model, store)` in `passes/folder/a_b.py`."""
    folder, name = place.split("/")
    function = name.replace("-", "_")
    return name, Pass(f"calibrant.passes.{folder}.{function}:{function}", needs, gives, breaks)


REWRITING = dict(
    [
        _built_in(
            "canonical/inline-functions", gives=(Fact.INLINED,), breaks=(Fact.INITIALIZERS, Fact.FOLDED, Fact.SHAPES)
        ),
        _built_in(
            "canonical/raise-opset", needs=(Fact.INLINED,), gives=(Fact.OPSET,), breaks=(Fact.INITIALIZERS, Fact.FOLDED)
        ),
        _built_in("canonical/lift-constants", needs=(Fact.INLINED,), gives=(Fact.INITIALIZERS,)),
        _built_in("canonical/unique-names", needs=(Fact.INLINED,), gives=(Fact.NAMES,)),
        _built_in("canonical/widen-fp16", needs=(Fact.OPSET, Fact.INITIALIZERS), gives=(Fact.FLOAT32,)),
        _built_in("lowering/expand-fused", needs=(Fact.OPSET, Fact.INITIALIZERS), breaks=(Fact.FOLDED,)),
        _built_in("canonical/fold-constants", needs=(Fact.OPSET, Fact.INITIALIZERS), gives=(Fact.FOLDED, Fact.SHAPES)),
        _built_in("canonical/remove-identities", needs=(Fact.OPSET, Fact.INITIALIZERS)),
        _built_in("canonical/simplify-shapes", needs=SHAPED),
        _built_in("lowering/lower-einsum", needs=SHAPED),
        _built_in("canonical/merge-subexpressions", needs=(Fact.INITIALIZERS,)),
        _built_in("canonical/tie-tables", needs=CANONICAL),
        _built_in("fusion/fuse-layernorm", needs=SHAPED),
        _built_in("fusion/fuse-rmsnorm", needs=SHAPED),
        _built_in("fusion/fuse-gelu", needs=SHAPED),
        _built_in("fusion/fuse-hardswish", needs=SHAPED),
        _built_in("layout/mark-agnostic", needs=(Fact.INLINED,), gives=(Fact.AGNOSTIC,)),
        _built_in("layout/sink-transposes", needs=(*SHAPED, Fact.AGNOSTIC)),
        _built_in("layout/pool-means", needs=SHAPED),
        _built_in("fusion/fold-focus", needs=SHAPED),
        _built_in("fusion/fold-pads", needs=CANONICAL),
        _built_in("fusion/fold-batchnorm", needs=CANONICAL),
        _built_in("layout/unflatten-gemm", needs=SHAPED),
        _built_in("attention/remove-nan-guards", needs=SHAPED),
        _built_in("fusion/fold-scales", needs=SHAPED),
        _built_in("attention/drop-unread-rows", needs=SHAPED),
        _built_in("fusion/merge-matmuls", needs=CANONICAL),
        _built_in("attention/skip-padded-outputs", needs=SHAPED),
        _built_in("attention/skip-unpooled-padding", needs=SHAPED),
        _built_in("attention/skip-padding", needs=SHAPED),
        _built_in("attention/fuse-rotary", needs=SHAPED),
        _built_in("attention/fuse-attention", needs=SHAPED),
        _built_in("attention/share-keys", needs=SHAPED),
        _built_in("fusion/unfuse-residuals", needs=CANONICAL),
    ]
)
# These run only when `passes.extra` names them.
OPTIONAL = ("merge-matmuls", "skip-padded-outputs")
# These tidy up, after users' passes too.
FINISHING = dict(
    [
        _built_in("canonical/remove-dead-code"),
        _built_in("canonical/infer-shapes", needs=(Fact.INLINED,), gives=(Fact.SHAPES,)),
        _built_in("layout/plan-memory", needs=(Fact.SHAPES,)),
    ]
)
BUILT_IN = REWRITING | FINISHING


def find_pass(name: str) -> Pass:
    """A built-in pass, or one that an installed package offers."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    offered = entry_points(group=ENTRY_POINT_GROUP)
    if name not in offered.names:
        known = [*BUILT_IN, *sorted(offered.names)]
        nearest = get_close_matches(name, known, n=1)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else f"The passes are: {', '.join(known)}."
        raise InputError(f"There is no pass named {name!r}. {hint}")
    try:
        found = offered[name].load()
    except Exception as error:
        raise InputError(f"The pass {name!r} ({offered[name].value}) cannot be imported: {error}") from error
    if not isinstance(found, Pass):
        raise InputError(f"The entry point of the pass {name!r} must name a calibrant.passes.contract.Pass.")
    return found
