"""The user's own module, which every story's script imports."""

import torch


def rows(count=64):
    tokens = torch.randint(1, 64, (count, 8), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in tokens]
