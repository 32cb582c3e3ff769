"""A researcher's own solvers, written with public names only."""

import math
import random

import torch
from torch import nn
from torch.nn import functional as F

import audiotrain


class Unchanged(audiotrain.Solver):
    pass


class Masked(audiotrain.Solver):
    """The usual model, trained to predict tokens from a copy with some of them replaced."""

    def __init__(self, *args, share=0.5, **kwargs):
        super().__init__(*args, **kwargs)
        self.share = share

    def compute_losses(self, batch):
        real = batch.tokens != self.model.lm.padding_token
        hidden = real & (torch.rand(real.shape, device=self.device) < self.share)
        output = self.model(batch._replace(tokens=batch.tokens.masked_fill(hidden, 0)))
        errors = F.cross_entropy(output.logits.permute(0, 3, 1, 2), batch.tokens * real, reduction="none")
        return {"masked": (errors * hidden).sum()}


class WithAHead(audiotrain.Solver):
    """It has weights outside the model, and returns a plain loss without calling the base class."""

    def build_model(self, config, clips):
        model = super().build_model(config, clips)
        self.head = nn.Linear(model.lm.config.dim, 1)
        return model

    def training_step(self, batch, batch_idx):
        output = self.model(batch)
        noise = random.random() + torch.rand(())
        return (
            output.cross_entropy() / output.mask.sum().clamp(min=1) + (self.head(output.states) - noise).square().mean()
        )

    def on_train_batch_start(self, batch, batch_idx):
        pass

    def on_train_batch_end(self, outputs, batch, batch_idx):
        pass

    def on_validation_epoch_end(self):
        pass


class OwnScheduler(audiotrain.Solver):
    def __init__(self, *args, interval="step", **kwargs):
        super().__init__(*args, **kwargs)
        self.interval = interval

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.trainable().values(), lr=0.5, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": self.interval}}


class Bigram(audiotrain.Solver):
    """Its own model, on tokens."""

    def build_model(self, config, clips):
        size = self.build_codec(config, clips).codebook_size
        return nn.Embedding(size + 1, size + 1)

    def compute_losses(self, batch):
        logits = self.model(batch.tokens[..., :-1]).permute(0, 3, 1, 2)
        padding = self.model.num_embeddings - 1
        return {"next": F.cross_entropy(logits, batch.tokens[..., 1:], ignore_index=padding, reduction="sum")}


class Centre(nn.Module):
    """Subtracts a running mean, so that a buffer affects training as an EMA codebook does."""

    def __init__(self, width):
        super().__init__()
        self.register_buffer("mean", torch.zeros(width, 1))

    def forward(self, x):
        if self.training:
            self.mean = self.mean.lerp(x.detach().float().mean((0, 2))[:, None], 0.5)
        return x - self.mean


class Autoencoder(audiotrain.Solver):
    """Its own model, on audio."""

    sample_rate = 4000

    def __init__(self, *args, width=8, buffers=True, **kwargs):
        super().__init__(*args, **kwargs)
        self.width = width
        self.loss_weights = {"l2": 2.0}
        self.has_buffers = buffers

    def build_model(self, config, clips):
        middle = [nn.BatchNorm1d(self.width), Centre(self.width), nn.Dropout(0.1)] if self.has_buffers else []
        encoder = nn.Conv1d(config.channels, self.width, 4, 4)
        return nn.Sequential(encoder, *middle, nn.ConvTranspose1d(self.width, config.channels, 4, 4))

    def compute_losses(self, batch):
        error = (self.model(batch.audio) - batch.audio) * batch.mask
        return {"l1": error.abs().sum(), "l2": error.square().sum()}


class Adversarial(Autoencoder):
    """Two optimizers. `poison` is a step at which the critic's loss is not finite."""

    def __init__(self, *args, poison=None, **kwargs):
        super().__init__(*args, **kwargs)
        self.automatic_optimization = False
        self.critic = nn.Conv1d(1, 1, 16, 8)
        self.poison = poison

    def configure_optimizers(self):
        return [self.make_optimizer(self.model.parameters()), self.make_optimizer(self.critic.parameters(), lr=0.04)]

    def training_step(self, batch, batch_idx):
        for_model, for_critic = self.optimizers()
        decoded = self.model(batch.audio)

        critic_loss = (self.critic(batch.audio) - 1).square().mean() + self.critic(decoded.detach()).square().mean()
        for_critic.zero_grad()
        self.manual_backward(critic_loss * (math.nan if self.global_step + 1 == self.poison else 1))
        for_critic.step()

        model_loss = F.l1_loss(decoded, batch.audio) + (self.critic(decoded) - 1).square().mean()
        for_model.zero_grad()
        self.manual_backward(model_loss)
        for_model.step()
        self.log_dict({"train/generator": model_loss, "train/critic": critic_loss})


class PlainLightning(audiotrain.Solver):
    """It makes its model in its constructor, and has its own training and validation steps."""

    sample_rate = 4000

    def __init__(self, gain=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.model = nn.Conv1d(1, 1, 1)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.model(batch.audio), self.hparams.gain * batch.audio)

    def validation_step(self, batch, batch_idx):
        self.log("valid/loss", self.training_step(batch, batch_idx), batch_size=len(batch.audio), sync_dist=True)


class NeverValidates(PlainLightning):
    validation_step = audiotrain.Solver.validation_step


class NoLoss(audiotrain.Solver):
    sample_rate = 4000

    def build_model(self, config, clips):
        return nn.Linear(1, 1)
