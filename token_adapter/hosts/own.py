"""The project's own blocks."""

from __future__ import annotations

from typing import Any

from torch import nn

from token_adapter.blocks.modules import SwinBlock, VitBlock
from token_adapter.blocks.view import View
from token_adapter.hosts.host import GLOBAL, STAGED, Call, Host, plain_linear


def _view(block: Any) -> View:
    for layer in (block.attn.qkv, block.attn.proj):
        plain_linear(layer)
    return block.view()


class Swin(Host):
    layout, library = STAGED, "token_adapter"

    def recognises(self, module: nn.Module) -> bool:
        return isinstance(module, SwinBlock) and type(module).forward is SwinBlock.forward

    def view(self, block: Any, call: Call) -> View:
        return _view(block)


class Vit(Host):
    layout, library = GLOBAL, "token_adapter"

    def recognises(self, module: nn.Module) -> bool:
        return isinstance(module, VitBlock) and type(module).forward is VitBlock.forward

    def unpack(self, block: Any, *args: Any, **kwargs: Any) -> Call:
        return Call(*args)

    def view(self, block: Any, call: Call) -> View:
        return _view(block)
