"""Writing GPTQ and AWQ checkpoints, field by field from the formats' definitions."""

import numpy as np
import torch
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from tests.support.files import edit_json


def pack(fields, bits):
    """Along the last axis, lowest bits first."""
    groups = fields.astype(np.uint32).reshape(*fields.shape[:-1], -1, 32 // bits)
    words = (groups << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, dtype=np.uint32)
    return words.view(np.int32)


def save_quantized(model, folder, format="gptq", bits=4, group_size=32, sym=False, act_order=False):
    """Quantize each layer, leave the model holding the dequantized weights, and save it."""
    rng, top, tensors = np.random.default_rng(0), (1 << bits) - 1, {}
    for name, module in model.named_modules():
        if not isinstance(module, torch.nn.Linear | Conv1D) or name == "lm_head":
            continue
        view = module.weight.data if isinstance(module, Conv1D) else module.weight.data.T
        weight = view.numpy()  # [inputs, outputs]
        groups = np.arange(len(weight)) // (group_size if group_size > 0 else len(weight))
        groups = rng.permutation(groups) if act_order else groups
        parts = [weight[groups == group] for group in range(groups.max() + 1)]
        high = np.stack([np.abs(x).max(0) if sym else x.max(0).clip(0.01) for x in parts])
        low = -high if sym else np.stack([x.min(0).clip(None, -0.01) for x in parts])
        scales = ((high - low) / top).astype(np.float16).astype(np.float32)
        zeros = np.full_like(low, (top + 1) // 2) if sym else np.round(-low / scales).clip(0, top)
        if not sym:
            zeros[0, 0] = 0  # where writers of the first format differ
        codes = np.round(weight / scales[groups] + zeros[groups]).clip(0, top)
        view.copy_(torch.tensor((codes - zeros[groups]) * scales[groups]))
        parts = {"scales": scales.astype(np.float16)}
        if format == "awq":
            order = [0, 2, 4, 6, 1, 3, 5, 7] if bits == 4 else [0, 2, 1, 3]
            for part, x in (("qweight", codes), ("qzeros", zeros)):
                parts[part] = pack(
                    x.reshape(len(x), -1, len(order))[..., order].reshape(x.shape), bits
                )
        else:
            parts |= {"qweight": pack(codes.T, bits).T, "g_idx": groups.astype(np.int32)}
            parts["qzeros"] = {
                "gptq_v2": pack(zeros, bits),
                "gptq": pack((zeros - 1) % (top + 1), bits),
                "gptqmodel": pack(zeros, bits) - pack(np.ones_like(zeros), bits),
            }[format]
        tensors |= {f"{name}.{part}": torch.tensor(x.copy()) for part, x in parts.items()}
    for name, tensor in model.state_dict().items():
        if name.replace(".weight", ".qweight") not in tensors or name.endswith("bias"):
            tensors[name] = tensor.clone()
    model.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": act_order}
    settings |= {
        "awq": {"quant_method": "awq", "version": "gemm"},
        "gptq_v2": {"quant_method": "gptq", "checkpoint_format": "gptq_v2"},
        "gptq": {"quant_method": "gptq"},
        "gptqmodel": {"quant_method": "gptq", "meta": {"quantizer": ["gptqmodel:7.6.0"]}},
    }[format]
    edit_json(folder / "config.json", quantization_config=settings)
    return settings
