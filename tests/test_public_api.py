import inspect
import re
import sys
import typing

import pytest

import mapsam_edge
from mapsam_edge.common.optional_dependencies import MissingExtraError

FUNCTION_NAMES = ["bench", "distil", "evaluate", "export", "infer", "info", "merge", "report"]
FUNCTION_NAMES += ["serve", "studio", "train", "vectorise", "watch"]


def test_all_lists_the_public_names():
    assert sorted(mapsam_edge.__all__) == ["MapSamError", "Segmenter", *FUNCTION_NAMES]
    for public_name in mapsam_edge.__all__:
        assert getattr(mapsam_edge, public_name).__name__ == public_name
    assert not hasattr(mapsam_edge, "missing")


@pytest.mark.parametrize("public_name", [*FUNCTION_NAMES, "Segmenter", "Segmenter.segment"])
def test_docstring_describes_every_keyword(public_name):
    function = mapsam_edge
    for attribute in public_name.split("."):
        function = getattr(function, attribute)
    expected = set()
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            (keywords_type,) = typing.get_args(parameter.annotation)
            expected |= keywords_type.__annotations__.keys()
        elif parameter.name != "self":
            expected.add(parameter.name)
    actual = set(re.findall(r"^    (\w+): \S", inspect.getdoc(function), re.MULTILINE))
    assert not expected - actual


@pytest.mark.parametrize(
    ("public_name", "module_name", "extra_name"),
    [
        ("train", "mapsam_edge.training.api", "export"),
        ("serve", "mapsam_edge.web.predict_api.app", "serve"),
        ("studio", "mapsam_edge.web.studio.app", "studio"),
    ],
)
def test_import_error_names_the_extra(monkeypatch, public_name, module_name, extra_name):
    monkeypatch.delitem(vars(mapsam_edge), public_name, raising=False)
    monkeypatch.setitem(sys.modules, module_name, None)
    with pytest.raises(MissingExtraError, match=rf"\[{extra_name}\]"):
        getattr(mapsam_edge, public_name)
