"""AutoRound in symmetric int4 with blocks of 32, with its extended algorithm and 200 steps.

    python -m benchmarks.autoround MODEL TOKENS.npy OUTPUT

The output is a plain checkpoint with the values that its codes stand for, as qtool's --fake is.
"""

import sys

import numpy as np
import torch
from auto_round import AutoRound
from transformers import AutoModelForCausalLM, AutoTokenizer

folder, tokens, output = sys.argv[1:]
windows = torch.from_numpy(np.load(tokens))
model = AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
stored_type = model.dtype
tuned, _ = AutoRound(
    model,
    AutoTokenizer.from_pretrained(folder),
    scheme="W4A16",
    group_size=32,
    dataset=[
        {"input_ids": row, "attention_mask": torch.ones_like(row)} for row in windows.split(1)
    ],
    nsamples=len(windows),
    seqlen=windows.shape[1],
    iters=200,
    enable_alg_ext=True,
).quantize()
plain = AutoModelForCausalLM.from_pretrained(folder, dtype=stored_type)
plain.load_state_dict(tuned.state_dict())
plain.save_pretrained(output)
