import json
import os
from pathlib import Path

import lightning as L
import smdistributed.dataparallel.torch.torch_smddp  # noqa: F401
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        self.log("mean_rank", float(self.global_rank), sync_dist=True)
        return torch.nn.functional.mse_loss(self.line(batch), 3 * batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)


cluster = LightningEnvironment()
cluster.world_size = lambda: int(os.environ["WORLD_SIZE"])
cluster.global_rank = lambda: int(os.environ["RANK"])

points = torch.tensor(json.loads(Path(os.environ["SM_CHANNEL_TRAIN"], "points.json").read_text()))
trainer = L.Trainer(
    strategy=DDPStrategy(cluster_environment=cluster, process_group_backend="smddp"),
    devices=max(int(os.environ["SM_NUM_GPUS"]), 1),
    num_nodes=len(json.loads(os.environ["SM_HOSTS"])),
    accumulate_grad_batches=2,
    max_steps=3,
    default_root_dir=os.environ["SM_OUTPUT_DATA_DIR"],
)
trainer.fit(Regression(), torch.utils.data.DataLoader(points, batch_size=2))
print(f"mean rank {trainer.callback_metrics['mean_rank']}")
