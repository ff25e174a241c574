"""llm-compressor's GPTQ to int4 in blocks of 32: SCRIPT MODEL TEXT OUTPUT OBSERVER ORDER DAMPING.

It runs in llm-compressor's own environment, on the windows that `qtool observe` makes of the text.
"""

import sys
from pathlib import Path

from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoTokenizer

WINDOW = 512

model, text, output, observer, order, damping = sys.argv[1:]
tokens = AutoTokenizer.from_pretrained(model)(Path(text).read_text("utf-8")).input_ids
windows = [tokens[first : first + WINDOW] for first in range(0, len(tokens), WINDOW)]
masks = [[1] * len(window) for window in windows]
weights = QuantizationArgs(
    num_bits=4, type="int", symmetric=True, strategy="group", group_size=32, observer=observer
)
recipe = GPTQModifier(
    config_groups={"all": QuantizationScheme(targets=["Linear"], weights=weights)},
    ignore=["lm_head"],
    actorder=None if order == "none" else order,
    dampening_frac=float(damping),
)
oneshot(
    model=model,
    dataset=Dataset.from_dict({"input_ids": windows, "attention_mask": masks}),
    recipe=recipe,
    num_calibration_samples=len(windows),
    max_seq_length=WINDOW,
    output_dir=output,
)
