"""All that torch 2.11 and 2.12 need. The rest of ortlab is written for 2.13, and this folder goes when they do."""

import torch

RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
BEFORE_2_12, BEFORE_2_13 = RELEASE < (2, 12), RELEASE < (2, 13)
