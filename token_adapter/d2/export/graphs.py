"""The parts of a ready ONNX file whose shapes follow the photo, in ONNX's own text form.

The photo is H x W. It is resized to `size`, which lies at the top left of the fixed `canvas`.
"""

from __future__ import annotations

TO_CANVAS = """
    photo = Shape <end = 2> (image)
    sides = Cast <to = 1> (photo)
    canvas_sides = Cast <to = 1> (canvas)
    {size}
    size = Cast <to = 7> (lengths)
    planes = Transpose <perm = [2, 0, 1]> (image)
    ordered = Gather (planes, channels)
    batch = Unsqueeze (ordered, zero)
    real = Cast <to = 1> (batch)
    resized = Resize <axes = [2, 3], {filter}> (real, , , size)
    rounded = Round (resized)
    clipped = Clip (rounded, nought, white)
    centred = Sub (clipped, mean)
    normalised = Div (centred, deviation)
    margin = Sub (canvas, size)
    margins = Concat <axis = 0> (corner, margin)
    images = Pad (normalised, margins, nought, plane)
"""

STRETCHED = "lengths = Identity (canvas_sides)"

FITTED = """
    shortest = ReduceMin (sides)
    longest = ReduceMax (sides)
    rooms = Div (canvas_sides, sides)
    room = ReduceMin (rooms)
    by_short = Div (short_side, shortest)
    by_long = Div (long_side, longest)
    scale = Min (by_short, by_long, most_scale, room)
    exact = Mul (sides, scale)
    nudged = Add (exact, half)
    floored = Floor (nudged)
    lengths = Max (floored, unit)
"""

# At least one candidate goes on, since onnxruntime cannot resize nothing.
CANDIDATES = """
    passes = GreaterOrEqual (top_scores, threshold)
    ones = Cast <to = 7> (passes)
    passing = ReduceSum (ones)
    count = Max (passing, one)
    class_scores = Slice (top_scores, zero, count)
"""

SCORES_AS_THEY_ARE = "final_scores = Identity (class_scores)"

MASKS = """
    coarse = Slice (top_masks, zero, count, one)
    on_canvas = Resize <axes = [2, 3], mode = "linear"> (coarse, , , canvas)
    cropped = Slice (on_canvas, corner, size, plane)
    on_photo = Resize <axes = [2, 3], mode = "linear"> (cropped, , , photo)
    mask_logits = Squeeze (on_photo, zero)
    inside = Greater (mask_logits, nought)
"""

SCORES_BY_MASK = """
    covered = Cast <to = 1> (inside)
    chances = Sigmoid (mask_logits)
    weighted = Mul (chances, covered)
    total = ReduceSum <keepdims = 0> (weighted, mask_plane)
    area = ReduceSum <keepdims = 0> (covered, mask_plane)
    some_area = Max (area, unit)
    confidence = Div (total, some_area)
    final_scores = Mul (class_scores, confidence)
"""

INSTANCES = """
    ranked, ranks = TopK (final_scores, count)
    kept = GreaterOrEqual (ranked, threshold)
    order = Compress <axis = 0> (ranks, kept)
    scores = Gather (final_scores, order)
    classes = Gather (top_classes, order)
    shares = Gather (top_boxes, order)
    enlargement = Div (sides, lengths)
    extent = Mul (canvas_sides, enlargement)
    corner_extent = Gather (extent, xyxy)
    limits = Gather (sides, xyxy)
    corners = Mul (shares, corner_extent)
    positive = Max (corners, nought)
    boxes = Min (positive, limits)
"""

KEPT_MASKS = "masks = Gather (inside, order)"

LABELS = """
    photo_labels = Resize <axes = [2, 3]> (top_labels, , , photo)
    labels = Squeeze (photo_labels, leading)
"""

INTEGERS = {
    "zero": [0],
    "one": [1],
    "corner": [0, 0],
    "leading": [0, 1],
    "mask_plane": [1, 2],
    "plane": [2, 3],
    "xyxy": [1, 0, 1, 0],
}
REALS = {"nought": 0, "half": 0.5, "unit": 1, "white": 255}

FILTERS = {  # Pillow's
    "bilinear": 'mode = "linear", antialias = 1',
    "bicubic": 'mode = "cubic", antialias = 1, cubic_coeff_a = -0.5, exclude_outside = 1',
    "plain": 'mode = "linear"',
}
OUTPUTS = {
    "instance": "float[n] scores, int64[n] classes, float[n, 4] boxes, bool[n, H, W] masks",
    "detection": "float[n] scores, int64[n] classes, float[n, 4] boxes",
    "semantic": "int32[H, W] labels",
}
