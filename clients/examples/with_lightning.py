"""Lightning: torchrun --standalone --nproc-per-node 2 with_lightning.py"""

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader


class Regression(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.layer(inputs), inputs.sum(1, keepdim=True))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


torch.manual_seed(0)
model = Regression()
strategy = DDPStrategy(process_group_backend="ranklink")
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=3)
trainer.fit(model, DataLoader(torch.randn(64, 8), batch_size=8))

print(f"trained on {dist.get_backend()}")
