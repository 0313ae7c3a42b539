"""Small deformable models of transformers, and an encoder as a user's checkout has it."""

import torch
import transformers
from torch import nn
from torch.nn import functional as F

from tests.support.helpers import shake

SWIN = {"embed_dim": 8, "depths": [1, 1, 2, 1], "num_heads": [1, 1, 2, 2], "window_size": 4}
SEGMENTER = {"hidden_dim": 32, "encoder_feedforward_dim": 48, "dim_feedforward": 32}
SEGMENTER |= {"encoder_layers": 2, "decoder_layers": 4, "num_attention_heads": 2}
SEGMENTER |= {"num_queries": 7, "num_labels": 5}
DETECTOR = {"d_model": 32, "encoder_ffn_dim": 48, "decoder_ffn_dim": 32, "num_queries": 7}
DETECTOR |= {"encoder_layers": 2, "decoder_layers": 2}
DETECTOR |= {"encoder_attention_heads": 4, "decoder_attention_heads": 2}
TEXT = {"model_type": "bert", "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
TEXT |= {"intermediate_size": 16, "vocab_size": 1100}


def backbone_config(kind, stages):
    features = [f"stage{stage}" for stage in stages]
    if kind == "swin":
        return transformers.SwinConfig(**SWIN, drop_path_rate=0.0, out_features=features)
    return transformers.ResNetConfig(
        embedding_size=8,
        hidden_sizes=[8] * 4,
        depths=[1] * 4,
        layer_type="basic",
        out_features=features,
    )


def mask2former(backbone="swin", **options):
    sizes = SEGMENTER | {"feature_size": 32, "mask_feature_size": 32} | options
    config = transformers.Mask2FormerConfig(
        backbone_config=backbone_config(backbone, (1, 2, 3, 4)), **sizes
    )
    return shake(transformers.Mask2FormerForUniversalSegmentation(config))


def oneformer(backbone="swin", **options):
    sizes = SEGMENTER | {"conv_dim": 32, "mask_dim": 32, "task_seq_len": 4} | options
    config = transformers.OneFormerConfig(
        backbone_config=backbone_config(backbone, (1, 2, 3, 4)), **sizes
    )
    return shake(transformers.OneFormerForUniversalSegmentation(config))


def grounding_dino(backbone="swin", family="GroundingDino", **options):
    config = getattr(transformers, f"{family}Config")(
        backbone_config=backbone_config(backbone, (2, 3, 4)),
        text_config=dict(TEXT),
        **DETECTOR | {"max_text_len": 16} | options,
    )
    return shake(getattr(transformers, f"{family}ForObjectDetection")(config))


def deformable_detr(backbone="swin", stages=(2, 3, 4), **options):
    config = transformers.DeformableDetrConfig(
        backbone_config=backbone_config(backbone, stages), **DETECTOR | options
    )
    return shake(transformers.DeformableDetrForObjectDetection(config))


def padded_batch(model):
    """Return two images of different sizes, with whatever else `model` takes."""
    random = torch.Generator().manual_seed(0)
    mask = torch.ones(2, 96, 136, dtype=torch.long)
    mask[0, 70:], mask[1, :, 90:] = 0, 0
    images = torch.randn(2, 3, 96, 136, generator=random)
    inputs = {"pixel_values": images, "pixel_mask": mask}
    if "oneformer" in model.config.model_type:
        inputs["task_inputs"] = torch.randint(3, (2, 4), generator=random)
    if "grounding" in model.config.model_type:
        ids = torch.tensor([[101, 7, 1012, 8, 9, 1012, 102], [101, 5, 1012, 102, 0, 0, 0]])
        inputs |= {"input_ids": ids, "attention_mask": (ids > 0).long()}
    return inputs


class MSDeformAttn(nn.Module):
    """Has the names and the calling convention of the original, and samples point by point."""

    def __init__(self, width=16, levels=2, heads=2, points=3):
        super().__init__()
        self.n_levels, self.n_heads, self.n_points = levels, heads, points
        self.sampling_offsets = nn.Linear(width, heads * levels * points * 2)
        self.attention_weights = nn.Linear(width, heads * levels * points)
        self.value_proj, self.output_proj = nn.Linear(width, width), nn.Linear(width, width)

    def forward(
        self,
        query,
        reference_points,
        input_flatten,
        input_spatial_shapes,
        input_level_start_index,
        input_padding_mask=None,
    ):
        values = self.value_proj(input_flatten)
        if input_padding_mask is not None:
            values = values * ~input_padding_mask[..., None]
        shape = self.n_heads, self.n_levels, self.n_points
        offsets = self.sampling_offsets(query).unflatten(2, (*shape, 2))
        logits = self.attention_weights(query).unflatten(2, (self.n_heads, -1))
        weights = logits.softmax(dim=3).unflatten(3, shape[1:])
        heads = [0] * self.n_heads
        for head, level, point in torch.cartesian_prod(*map(torch.arange, shape)).tolist():
            size, start = input_spatial_shapes[level], input_level_start_index[level]
            grid = values.chunk(self.n_heads, dim=2)[head][:, start : start + size.prod()]
            reference = reference_points[:, :, level]
            is_box = reference.shape[2] == 4
            unit = reference[..., 2:] / (2 * self.n_points) if is_box else 1 / size.flip(0)
            location = reference[..., :2] + offsets[:, :, head, level, point] * unit
            sample = self.sample(grid.mT.unflatten(2, size.tolist()), location)
            heads[head] = heads[head] + weights[:, :, head, level, point, None] * sample
        return self.output_proj(torch.cat(heads, dim=2))

    def sample(self, grid, location):
        return F.grid_sample(grid, 2 * location[:, None] - 1, align_corners=False)[:, :, 0].mT


class CheckoutLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.self_attn, self.activation = MSDeformAttn(), F.relu
        self.dropout1, self.dropout2, self.dropout3 = (nn.Dropout(0.1) for _ in range(3))
        self.norm1, self.norm2 = nn.LayerNorm(16), nn.LayerNorm(16)
        self.linear1, self.linear2 = nn.Linear(16, 24), nn.Linear(24, 16)

    def forward(
        self, src, pos, reference_points, spatial_shapes, level_start_index, padding_mask=None
    ):
        geometry = spatial_shapes, level_start_index, padding_mask
        attended = self.self_attn(src + pos, reference_points, src, *geometry)
        src = self.norm1(src + self.dropout1(attended))
        hidden = self.dropout2(self.activation(self.linear1(src)))
        return self.norm2(src + self.dropout3(self.linear2(hidden)))


class CheckoutHead(nn.Module):
    """Two encoder layers and a decoder's attention, on fixed inputs with padding."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([CheckoutLayer(), CheckoutLayer()])
        self.cross_attn = MSDeformAttn()
        shake(self)

    def forward(self):
        random = torch.Generator().manual_seed(0)
        tokens, positions = torch.randn(2, 2, 54, 16, generator=random)
        references = torch.rand(2, 54, 2, 4, generator=random)
        geometry = (
            torch.tensor([[6, 7], [3, 4]]),
            torch.tensor([0, 42]),
            references[..., 0, 3] > 0.7,
        )
        centres = references[..., :2]
        for layer in self.layers:
            tokens = layer(tokens, positions, centres, *geometry)
        return self.cross_attn(positions[:, :5], references[:, :5], tokens, *geometry)
