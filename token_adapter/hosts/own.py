"""The project's own blocks."""

from __future__ import annotations

from typing import Any

from torch import nn

from token_adapter.blocks.modules import SwinBlock, VitBlock
from token_adapter.blocks.view import View
from token_adapter.hosts.host import PLAIN, STAGED, Call, Host, plain_linear


class Swin(Host):
    layout, library = STAGED, "token_adapter"
    block_class: type[nn.Module] = SwinBlock

    def recognises(self, module: nn.Module) -> bool:
        return type(module).forward is self.block_class.forward

    def view(self, block: Any, call: Call) -> View:
        for layer in (block.attn.qkv, block.attn.proj):
            plain_linear(layer)
        return block.view()


class Vit(Swin):
    layout, block_class = PLAIN, VitBlock

    def unpack(self, block: Any, *args: Any, **kwargs: Any) -> Call:
        return Call(*args)
