"""Which floating-point type the encoders compute in."""

import torch


def has_bfloat16(device_type: str) -> bool:
    """Whether the hardware computes in bfloat16 itself. Emulating it is slower than float32."""
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def usable_on_cpu(dtype: torch.dtype) -> torch.dtype:
    """The type for a CPU copy of a policy that was trained in `dtype` on other hardware."""
    return dtype if dtype == torch.bfloat16 and has_bfloat16("cpu") else torch.float32
