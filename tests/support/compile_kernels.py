"""Build each kernel for GPUs that need not be present, and print what it uses.

A script, because the interpreter that the other tests use cannot share a process with this.
"""

import json
from itertools import product

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from token_adapter.ops.kernels import deformable, layer_norm, window_attention


def forms(dtype):
    for window, grouped in (([12, 12], False), ([12, 12], True), ([7, 7], True), ([8, 8], False)):
        pointers = {"qkv": dtype, "padding": dtype, "bias_table": "fp32"}
        pointers |= {"groups": "i64" if grouped else dtype, "output": "fp32" if grouped else dtype}
        constants = window_attention.constants(24, 32, window, False, grouped) | {
            "PRODUCTS": "ieee"
        }
        yield (
            window_attention.window_attention_kernel,
            pointers,
            constants,
            window_attention.OPTIONS,
        )
    for many, references, coordinates in ((True, 5, 2), (True, 1, 2), (False, 1, 4)):
        pointers = dict.fromkeys(("values", "offsets", "output"), dtype)
        pointers |= {"levels": "i64", "references": "fp32"}
        constants, options = deformable.constants(many, 8, 32, 20, 4)
        constants |= {"REFERENCES": references, "COORDINATES": coordinates}
        yield deformable.deformable_kernel, pointers, constants, options
    pointers = dict.fromkeys(("tokens", "weight", "bias"), "fp32")
    pointers |= {"update": dtype, "output": dtype}
    yield layer_norm.layer_norm_kernel, pointers, layer_norm.constants(192, True), {}


for architecture, dtype in product((80, 90), ("fp32", "fp16", "bf16")):
    for kernel, pointers, constants, options in forms(dtype):
        types = {name: f"*{kind}" for name, kind in pointers.items()} | {"scale": "fp32"}
        types["eps"] = "fp32"
        types |= dict.fromkeys(constants, "constexpr")
        signature = {name: types.get(name, "i32") for name in kernel.arg_names}
        # At run time Triton sees that torch's tensors are aligned, and vectorises for it.
        aligned = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in pointers}
        source = ASTSource(kernel, signature, constants, aligned)
        built = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
        sizes = {"shared_bytes": built.metadata.shared, "binary_bytes": len(built.asm["cubin"])}
        print(
            json.dumps({"kernel": built.name, "architecture": architecture, "dtype": dtype} | sizes)
        )
