"""The project's own blocks."""

from __future__ import annotations

from typing import Any

from torch import nn

from token_adapter.hosts.block import BlockView
from token_adapter.hosts.libraries.host import Call, Host
from token_adapter.hosts.modules import SwinBlock, VitBlock


class Swin(Host):
    is_swin = True

    def recognises(self, module: nn.Module) -> bool:
        return isinstance(module, SwinBlock)

    def view(self, block: Any, call: Call) -> BlockView:
        return block.view()


class Vit(Host):
    is_swin = False

    def recognises(self, module: nn.Module) -> bool:
        return isinstance(module, VitBlock)

    def unpack(self, block: Any, *args: Any, **kwargs: Any) -> Call:
        return Call(*args)

    def view(self, block: Any, call: Call) -> BlockView:
        return block.view()
