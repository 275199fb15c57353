"""GRPO's advantages by group, where a group is spread over the ranks.

The "image" is one number, and the reward is its nearness to the prompt's length. Put your sampler
and your reward model in their place.

t2i train --model grpo.GRPO --data prompts.yaml --data.group_size 8 --trainer.devices 2
"""

import lightning
import torch

from datamodules import Batch


def advantages(rewards: torch.Tensor, groups: torch.Tensor, valid: torch.Tensor) -> torch.Tensor:
    """Each reward against those of its group. A row that only evens out the ranks gets 0."""
    peers = (groups[:, None] == groups) & valid
    count = peers.sum(1).clamp(min=1)
    mean = (peers * rewards).sum(1) / count
    variance = (peers * (rewards - mean[:, None]).square()).sum(1) / count
    return (rewards - mean) / (variance.sqrt() + 1e-6) * valid


class GRPO(lightning.LightningModule):
    def __init__(self, lr: float = 0.1) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.scale = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch: Batch) -> torch.Tensor:
        lengths = torch.tensor(list(map(len, batch["prompts"])), device=self.device) / 10
        generators = (torch.Generator().manual_seed(seed) for seed in batch["seeds"].tolist())
        noise = torch.stack([torch.randn((), generator=own) for own in generators]).to(self.device)
        policy = torch.distributions.Normal(self.scale * lengths, 0.3)
        samples = (policy.mean + policy.stddev * noise).detach()
        rewards = -(samples - lengths).abs()

        of_all_ranks = self.all_gather([rewards, batch["groups"], batch["valid"].int()])
        rewards, groups, valid = (own.flatten() for own in of_all_ranks)
        own = advantages(rewards, groups, valid.bool()).view(-1, len(samples))[self.global_rank]
        self.log("reward", rewards.mean(), prog_bar=True)
        return -(own * policy.log_prob(samples)).mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), self.hparams.lr)
