"""MaskDINO with Swin-L, with random weights, on one 800 x 1199 photo: int8 and fp32, in turns.

The results are named for the instruction set. A newer processor stands in for AVX2 with
ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 ATEN_CPU_CAPABILITY=avx2.
"""

from __future__ import annotations

from functools import partial

import torch

from benchmarks.saving import save_results
from token_adapter.d2 import load_config
from token_adapter.d2.modeling.build import build_untrained
from token_adapter.measure.timer import time_in_turns
from token_adapter.ops.versions import trust_versions
from token_adapter.patch.apply import apply_setting
from token_adapter.patch.copies import twin
from token_adapter.setting import Setting

SIZE, TURNS = (800, 1199), 5


def main() -> None:
    torch.manual_seed(0)
    model = build_untrained(load_config("coco/instance/swin_large", ["MODEL.DEVICE", "cpu"])).eval()
    trust_versions(model)  # as the commands do
    in_int8 = apply_setting(twin(model, castable=True), Setting(precision="int8"))
    inputs = [{"image": torch.randint(256, (3, *SIZE), dtype=torch.uint8)}]
    passes = {"fp32": partial(model, inputs), "int8": partial(in_int8, inputs)}
    latencies = time_in_turns(passes, TURNS)
    rows = [
        {"precision": precision}
        | {f"{kind}_seconds": round(seconds, 2) for kind, seconds in latency._asdict().items()}
        | {"speed_up": round(latencies["fp32"].median / latency.median, 2)}
        | {"threads": torch.get_num_threads()}
        for precision, latency in latencies.items()
    ]
    save_results(f"int8_speed_{torch.backends.cpu.get_cpu_capability().lower()}", rows)


if __name__ == "__main__":
    main()
