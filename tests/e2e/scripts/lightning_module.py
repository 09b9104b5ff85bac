"""A Lightning script that knows nothing of the cluster. Each rank has other data, and prints its weights."""

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def train_dataloader(self):
        rows = torch.randn(32, 4, generator=torch.Generator().manual_seed(self.global_rank))
        return torch.utils.data.DataLoader(rows, batch_size=2)

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.layer(batch), batch.sum(1, keepdim=True))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


torch.manual_seed(0)
model = Model()
before = model.layer.weight.flatten().tolist()
trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer.fit(model)
print(
    f"rank {trainer.global_rank} of {trainer.world_size}: {before} -> {model.layer.weight.flatten().tolist()}"
)
