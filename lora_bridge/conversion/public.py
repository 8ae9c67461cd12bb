"""What every public function does around its own work."""

import inspect
import re
from collections.abc import Callable, Collection
from functools import wraps
from typing import ParamSpec, TypeVar, get_args

from ..common.errors import explain_os_errors
from ..common.messages import lacking
from ..common.notes import log_notes, logging_once
from .options import ConvertOptions, Declaration, ReadOptions, declarations

P = ParamSpec("P")
R = TypeVar("R")
# The operation to which advice sends the user of one that lacks an option.
_OWNERS = {
    **dict.fromkeys([*declarations(ConvertOptions), "to"], "convert"),
    **dict.fromkeys(declarations(ReadOptions), "open_adapter"),
}


def options_of(function: Callable[..., object]) -> dict[str, Declaration]:
    """Those that a function takes as `**options: Unpack[Group]`."""
    unpacked = inspect.unwrap(function).__annotations__.get("options")
    return declarations(get_args(unpacked)[0]) if unpacked else {}


def owners_for(taken: Collection[str]) -> dict[str, str]:
    """For an operation with these keywords: where each other option can be passed. They all know their base."""
    return {keyword: owner for keyword, owner in _OWNERS.items() if keyword not in (*taken, "model")}


def public(function: Callable[P, R]) -> Callable[P, R]:
    """Refuse unknown keywords, explain OSErrors, keep advice to what the caller can pass, and log the result's notes.

    The function's signature and docstring get a line for each of its options, for `help` and for completion.
    """
    declared, signature = options_of(function), inspect.signature(function)
    named = [parameter for parameter in signature.parameters.values() if parameter.kind is not parameter.VAR_KEYWORD]
    added = [inspect.Parameter(keyword, inspect.Parameter.KEYWORD_ONLY, default=None) for keyword in declared]
    signature = signature.replace(parameters=[*named, *added])
    owners = owners_for(signature.parameters)

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        for keyword in kwargs:
            if keyword not in signature.parameters:
                raise TypeError(f"{function.__name__}() got an unexpected keyword argument {keyword!r}")
        with lacking(owners), logging_once():
            result = explain_os_errors(function)(*args, **kwargs)
            log_notes(getattr(result, "notes", ()))
        return result

    lines = "".join(f"        {keyword}: {declaration.option.help}\n" for keyword, declaration in declared.items())
    run.__doc__ = re.sub(r" +\*\*options: .*\n", lambda _: lines, function.__doc__ or "")
    run.__signature__ = signature  # type: ignore[attr-defined]
    return run
