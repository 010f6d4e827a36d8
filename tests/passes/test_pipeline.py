import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calibrant.config.passes import PassOptions
from calibrant.errors import InputError
from calibrant.passes.pipeline import pass_names
from calibrant.passes.registry import BUILT_IN, OPTIONAL

DEFAULT = pass_names(PassOptions())
DISPENSABLE = ("fuse-gelu", "fold-pads", "sink-transposes", "skip-padding", "plan-memory", *OPTIONAL)


def test_the_default_list_is_every_pass_but_the_optional_ones():
    assert tuple(name for name in BUILT_IN if name not in OPTIONAL) == DEFAULT


@settings(max_examples=50, derandomize=True, deadline=None)
@given(extra=st.lists(st.sampled_from(list(BUILT_IN))), skip=st.lists(st.sampled_from(DISPENSABLE)))
def test_repeating_copying_and_merging_settings_never_repeats_or_reorders_a_pass(extra, skip):
    options = PassOptions(extra=extra, skip=skip)
    names = pass_names(options)
    assert names == tuple(name for name in BUILT_IN if name in {*DEFAULT, *extra} - set(skip))
    twins = (
        options,
        options.model_copy(deep=True),
        PassOptions.model_validate_json(options.model_dump_json()),
        PassOptions(extra=extra + extra[::-1], skip=skip * 3),
        PassOptions(order=names * 2, extra=extra, skip=skip),
    )
    assert {pass_names(twin) for twin in twins} == {names}
    assert pass_names(PassOptions()) == DEFAULT


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": ["fuse-gleu"]}, "Did you mean 'fuse-gelu'"),
        ({"extra": ["zzz"]}, "The passes are: inline-functions"),
        ({"skip": ["raise-opset"]}, "needs opset 17 or later. Let 'raise-opset' run before it"),
        ({"skip": ["mark-agnostic"]}, "'sink-transposes' needs marks"),
        ({"order": DEFAULT[::-1]}, "needs inferred shapes"),
        ({"order": ["inline-functions", "lift-constants", "raise-opset", "fold-constants"]}, "after 'raise-opset'"),
        ({"order": ["inline-functions"]}, "Quantization needs"),
    ],
)
def test_a_list_that_cannot_work_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        pass_names(PassOptions(**options))
