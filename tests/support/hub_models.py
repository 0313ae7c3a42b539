"""A tiny OWL-ViT, SAM and SAM 2 with random weights, saved as transformers saves them."""

import string

import torch
import transformers

from tests.support.helpers import shake
from token_adapter.d2.config.loading import find_config

TOWER = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}


def write_owl(folder):
    """Return the config file."""
    torch.manual_seed(0)
    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    words = ["!", *letters, "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {word: index for index, word in enumerate(words)}
    transformers.CLIPTokenizer(vocabulary, [], pad_token="!").save_pretrained(folder / "owl")
    tower = TOWER | {"intermediate_size": 64}
    text = {"vocab_size": len(words), "max_position_embeddings": 32, "num_hidden_layers": 1}
    config = transformers.OwlViTConfig(
        text_config=tower | text | {"bos_token_id": 53, "eos_token_id": 54},
        vision_config=tower | {"image_size": 64, "patch_size": 8},
        projection_dim=32,
    )
    model = transformers.OwlViTForObjectDetection(config)
    for name, parameter in model.named_parameters():  # each release starts them otherwise
        parameter.data.fill_("norm" in name and name.endswith("weight"))
    torch.manual_seed(0)
    shake(model).save_pretrained(folder / "owl")
    return _write_config(folder, "owl", "OWL: {PATCH_SIZE: 8}")


def write_sam(folder):
    """Return the config file. It finds its boxes with the tiny OWL-ViT."""
    write_owl(folder)
    torch.manual_seed(0)
    sizes = {"image_size": 64, "patch_size": 8}
    vision = {"output_channels": 32, "num_pos_feats": 16, "mlp_dim": 64, "window_size": 3}
    config = transformers.SamConfig(
        vision_config=TOWER | sizes | vision | {"global_attn_indexes": [1, 3]},
        prompt_encoder_config=sizes | {"hidden_size": 32},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 64, "num_attention_heads": 2},
    )
    model = shake(transformers.SamModel(config))
    model.mask_decoder.upscale_conv2.bias.data.zero_()  # or every mask is full
    model.mask_decoder.upscale_conv2.weight.data *= 0.1
    model.save_pretrained(folder / "sam")
    own = f"OWL: {{PATCH_SIZE: 8}}, SAM: {{PATCH_SIZE: 8, FINDER: {folder / 'owl'}}}"
    return _write_config(folder, "sam", own)


def small_sam2():
    """Its stages have 1, 2, 3 and 1 blocks beside those that pool. The last two need padding."""
    torch.manual_seed(0)
    widths = [8, 16, 32, 64]
    hiera = transformers.Sam2HieraDetConfig(
        hidden_size=8,
        blocks_per_stage=[1, 3, 4, 2],
        embed_dim_per_stage=widths,
        num_attention_heads_per_stage=[1, 2, 2, 4],
        window_size_per_stage=[8, 4, 6, 3],
        global_attention_blocks=[6],
    )
    vision = {
        "backbone_config": hiera,
        "backbone_channel_list": widths[::-1],
        "fpn_hidden_size": 32,
    }
    decoder = {"hidden_size": 32, "mlp_dim": 64, "num_attention_heads": 2}
    config = transformers.Sam2Config(
        vision_config=vision | {"backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]]},
        prompt_encoder_config={"image_size": 128, "hidden_size": 32},
        mask_decoder_config=decoder | {"dynamic_multimask_stability_thresh": 0.9},
    )
    return shake(transformers.Sam2Model(config))


def write_sam2(folder):
    """Return the config file. It needs the tiny OWL-ViT in the same folder."""
    small_sam2().save_pretrained(folder / "sam2")
    own = f"OWL: {{PATCH_SIZE: 8}}, SAM: {{FINDER: {folder / 'owl'}}}"
    return _write_config(folder, "sam2", own, "hiera_tiny", 128)


def _write_config(folder, name, own, base="vit_base", side=64):
    path = folder / f"{name}.yaml"
    path.write_text(
        f"_BASE_: {find_config(f'coco/{name}/{base}')}\n"
        f"MODEL: {{WEIGHTS: {folder / name}, DEVICE: cpu, {own}}}\n"
        f"INPUT: {{MAX_SIZE_TEST: {side}}}\n"
    )
    return path
