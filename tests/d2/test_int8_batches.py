"""int8's rounding would amplify the last bits in which a batch changes float sums."""

import pytest
import torch

from token_adapter.d2 import Predictor
from token_adapter.ops.backend import onednn_types
from token_adapter.ops.versions import trust_versions


@pytest.mark.skipif(not onednn_types(), reason="int8 needs an x86 processor")
def test_the_sample_model_gives_a_photo_the_same_result_in_a_batch(scenes):
    options = ["MODEL.DEVICE", "cpu", "MODEL.PRECISION", "int8", "TEST.IMS_PER_BATCH", 8]
    predictor, photo = Predictor("sample/panoptic", options), scenes / "images/000000.png"
    trust_versions(predictor.model)  # as the commands do: float weights are then packed by size
    alone, (batched, *_) = predictor(photo), predictor([photo] * 4)
    assert len(alone["instances"]) > 0
    assert torch.equal(alone["instances"].scores, batched["instances"].scores)
    assert torch.equal(alone["panoptic_seg"][0], batched["panoptic_seg"][0])
