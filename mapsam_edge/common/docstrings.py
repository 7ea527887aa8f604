"""Docstrings for public functions that take `**keywords: Unpack[SomeTypedDict]`."""

import inspect
from collections.abc import Callable


def document_keywords[Function](keywords_type: type) -> Callable[[Function], Function]:
    """Append the "Attributes:" entries of a TypedDict and its bases to a function's docstring."""

    def append_entries(function: Function) -> Function:
        typed_dicts = keywords_type, *getattr(keywords_type, "__orig_bases__", ())
        docstrings = (inspect.cleandoc(typed_dict.__doc__ or "") for typed_dict in typed_dicts)
        entries = "".join(docstring.partition("Attributes:")[2] for docstring in docstrings)
        function.__doc__ = f"{inspect.getdoc(function)}\n\nKeyword Args:{entries}"
        return function

    return append_entries
