"""A tiny OWL-ViT and a tiny SAM with random weights, saved as transformers saves them."""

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
    for parameter in (*model.box_head.parameters(), *model.class_head.parameters()):
        parameter.data.zero_()  # they start far too large
    for part in (model.owlvit.vision_model, model.box_head, model.class_head, model.layer_norm):
        shake(part)
    model.save_pretrained(folder / "owl")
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


def _write_config(folder, name, own):
    path = folder / f"{name}.yaml"
    path.write_text(
        f"_BASE_: {find_config(f'coco/{name}/vit_base')}\n"
        f"MODEL: {{WEIGHTS: {folder / name}, DEVICE: cpu, {own}}}\n"
        "INPUT: {MAX_SIZE_TEST: 64}\n"
    )
    return path
