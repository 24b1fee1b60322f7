"""Write an 8-bit copy of a checkpoint that vLLM runs on a CPU. Needs torch and safetensors.

    python benchmarks/int8.py HuggingFaceTB/SmolLM3-3B FOLDER

Each linear layer's weights are rounded with one scale a row. vLLM rounds the activations, with one scale a token.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from surefoot.engines.inprocess.hub import fetch_checkpoint

source, target = fetch_checkpoint(sys.argv[1], print), Path(sys.argv[2])
target.mkdir(parents=True, exist_ok=True)
tensors = {}
for path in sorted(source.iterdir()):
    if path.suffix == ".safetensors":
        tensors |= load_file(path)
    elif "safetensors" not in path.name:
        shutil.copyfile(path, target / path.name)
for name in [name for name in tensors if name.endswith("_proj.weight")]:
    weight = tensors[name].float()
    scale = weight.abs().amax(1, keepdim=True).clamp(min=1e-8) / 127
    tensors[name], tensors[f"{name}_scale"] = (weight / scale).round().to(torch.int8), scale
save_file(tensors, target / "model.safetensors")

int8 = {"num_bits": 8, "type": "int", "symmetric": True}
scheme = {
    "targets": ["Linear"],
    "weights": int8 | {"strategy": "channel", "dynamic": False},
    "input_activations": int8 | {"strategy": "token", "dynamic": True},
}
config = json.loads((target / "config.json").read_text())
config["quantization_config"] = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "quantization_status": "compressed",
    "config_groups": {"group_0": scheme},
    "ignore": ["lm_head"],
}
(target / "config.json").write_text(json.dumps(config, indent=1))
