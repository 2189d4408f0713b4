"""Where the files of ortlab and of torch lie, by which their frames are told from the user's."""

import os
from pathlib import Path

import torch

# With the separator, "torch" does not also match "torchvision".
OWN_FOLDER = f"{Path(__file__).parents[1]}{os.sep}"
TORCH_FOLDER = f"{Path(torch.__file__).parent}{os.sep}"
