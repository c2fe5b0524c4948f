"""train.py in float64, where two runs that differ in nothing but rounding agree to many digits."""

import sys
from pathlib import Path

import torch

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parent.parent))
    import train

    torch.set_default_dtype(torch.float64)
    train.main()
