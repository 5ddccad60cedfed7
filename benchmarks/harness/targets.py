"""The speed-up over the best peer that we aim for, with the default's accurate sums.

A mean is geometric, over the cases of one format in one column of a suite's table.
"""

from .cases import FORMATS, WEIGHT_ONLY

MEANS: dict[str, dict[str, list[float | None]]] = {
    "linears": {  # 1, 16, 128 and 2,048 rows
        "fp8": [1.25, 1.12, 1.05, 1.0],
        "block_fp8": [1.4, 1.25, 1.05, 1.08],
        **{format: [1.35, 1.25, 1.15, 1.05] for format in WEIGHT_ONLY},
    },
    "blocks": {  # 1, 16, 256 and 4,096 tokens
        "sparse_fp8": [1.85, 1.54, 1.57, 1.45],
        "fp8": [1.28, 1.03, 1.06, 1.22],
        "block_fp8": [1.35, 1.03, 1.09, 1.18],
        "w4a8": [1.5, 1.12, 1.17, 1.3],
        "mxfp4": [1.05, 1.05, 1.05, 1.2],
        "w4a16": [1.3, 1.08, 1.15, 1.08],
        "w4a16_g32": [1.25, 1.05, 1.1, 1.05],
        "w8a16": [1.25, 1.03, 1.08, 1.1],
        "nvfp4": [1.3, 1.08, 1.15, 1.08],
    },
    "gemms": {  # dense decode and prefill, then MoE decode and prefill
        "sparse_fp8": [1.25, 1.15, 1.55, 1.55],
        "fp8": [1.05, 1.02, None, None],
        "block_fp8": [1.1, 1.05, 1.03, 1.1],
        "w4a8": [None, None, 1.18, 1.3],
        "mxfp4": [None, None, 1.05, 1.2],
    },
    "drawn": {format: [1.0, 0.98 if format == "fp8" else 1.0, 1.0, 1.0] for format in FORMATS},
}

WORST_CASE = {"linears": 0.95, "blocks": 0.98, "gemms": 0.97, "drawn": 0.9}
