"""A host reads another library's layers for our blocks. These are the checks that all share."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, ClassVar, TypeVar

from torch import Tensor, nn

from token_adapter.blocks.hooks import wants_attentions
from token_adapter.blocks.mlp import is_class
from token_adapter.errors import UnsupportedModelError
from token_adapter.hosts.unused_parts import unused_parts
from token_adapter.hosts.versions import too_old
from token_adapter.ops.backend import is_recording
from token_adapter.ops.linear import refuse_wrapper

AnyView = TypeVar("AnyView")
Arguments = Mapping[str, Any]  # of one call of a `forward`, by name

# True while a module runs that was asked for attention weights, and does not tell its parts.
attentions_wanted = ContextVar("attentions_wanted", default=False)


class UnknownBlockError(UnsupportedModelError):
    """A block that is built in a way that we do not know, unlike one with a hook or a wrapper."""


class Host:
    """Classes are known by their exact names, since a subclass may compute otherwise."""

    library: ClassVar[str] = "transformers"  # the top-level package; a checkout has none
    classes: ClassVar[Sequence[str]] = ()
    attention_classes: ClassVar[Sequence[str]] = ()
    ignored: ClassVar[Sequence[str]] = ()  # names of parts that the view rightly leaves out
    tuple_length: ClassVar[int] = 0  # of the layer's output: the tokens, and attention weights

    def recognises(self, module: Any) -> bool:
        return is_class(module, self.library, *self.classes)

    def pack(self, tokens: Tensor) -> Any:
        """Return `tokens` as the layer's `forward` would."""
        return (tokens, None)[: self.tuple_length] if self.tuple_length else tokens

    def require_usual(self, attention: nn.Module) -> None:
        is_usual = not self.library or is_class(attention, self.library, *self.attention_classes)
        require(is_usual, attention, "its attention is not the usual")

    def refuse_attentions(self, module: nn.Module, arguments: Arguments) -> None:
        if self.library == "transformers":
            is_asked = arguments.get("output_attentions") or are_attentions_wanted()
            reason = "it has no attention weights to return (output_attentions)"
            require(not is_asked, module, reason)

    def checked_view(self, layer: nn.Module, make_view: Callable[[], AnyView]) -> AnyView:
        """Refuse a layer whose library is too old, or which has other parts than its view names."""
        refusal = f"{type(layer).__name__} cannot be reduced"
        if upgrade := too_old(self.library):
            raise UnknownBlockError(f"{refusal}: {upgrade}")
        try:
            view = make_view()
        except AttributeError as error:
            raise UnknownBlockError(
                f"{refusal}: this version of its library is laid out differently ({error})"
            ) from error
        if skipped := ", ".join(unused_parts(layer, view, self.ignored)):
            raise UnknownBlockError(f"{refusal}: our form of it would skip its {skipped}")
        return view


def require(condition: bool, module: nn.Module, reason: str) -> None:
    if not condition:
        raise UnsupportedModelError(f"{type(module).__name__} cannot be reduced: {reason}")


def plain_linear(layer: nn.Module) -> nn.Linear:
    """Our block reads weights directly, which would skip a wrapper such as LoRA."""
    if type(layer) is not nn.Linear:
        refuse_wrapper(layer)
    return layer


def part(module: nn.Module, *names: str) -> Any:
    """Return a part of `module` that libraries call by different `names`."""
    for name in names:
        if hasattr(module, name):
            return getattr(module, name)
    raise AttributeError(f"{type(module).__name__} has no {' or '.join(names)}")


def argument_names(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def named_arguments(module: nn.Module, args: Sequence[Any], kwargs: Arguments) -> dict[str, Any]:
    return {**dict(zip(argument_names(module), args, strict=False)), **kwargs}


def are_attentions_wanted() -> bool:
    return not is_recording() and (wants_attentions() or attentions_wanted.get())
