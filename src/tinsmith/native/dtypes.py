"""The dtypes that the ops take."""

import torch

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
FLOAT_DTYPES = (*KERNEL_DTYPES, torch.float64)  # float64 takes the portable path
# An activation's, and that of the weight or table beside it.
DTYPE_PAIRS = tuple((dtype, other) for dtype in KERNEL_DTYPES for other in dict.fromkeys([dtype, torch.float32]))
