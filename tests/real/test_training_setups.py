import subprocess
import sys

import lightning
import pytest
import torch
from torch import nn

from tests.capture.helpers import modules_in_ort
from tests.parity.harness import Twins

from .models import share_outside_pytorch


class Autoencoder(lightning.LightningModule):
    """Has no forward."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 8))
        self.decoder = nn.Linear(8, 32)

    def loss(self, x):
        return nn.functional.mse_loss(self.decoder(self.encoder(x)), x)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore:::lightning")
def test_a_lightning_module_without_forward():
    def fit(model):
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, logger=False, enable_checkpointing=False)
        trainer.fit(model, torch.utils.data.DataLoader(data, batch_size=4))
        return trainer.callback_metrics["loss"]

    twins, data = Twins(Autoencoder()), torch.randn(10, 32)
    twins.agree(fit)
    assert share_outside_pytorch(twins, lambda model: model.loss(data).backward()) > 0.9


@pytest.mark.filterwarnings("ignore:.*nested tensor")
def test_transformer_with_masks():
    source, target = torch.randn(2, 5, 16), torch.randn(2, 4, 16)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    masks["tgt_mask"] = nn.Transformer.generate_square_subsequent_mask(4)

    def step(model):
        model.zero_grad()
        output = model(source, target, **masks)
        (output * target).sum().backward()
        return output

    twins = Twins(nn.Transformer(16, 2, 2, 2, 32, batch_first=True))
    twins.agree(step)
    assert share_outside_pytorch(twins, step) > 0.9


@pytest.mark.filterwarnings("ignore:.*nested tensor", "ignore::ortlab.OrtlabWarning")
@torch.no_grad()
def test_transformer_encoder_in_inference():
    twins = Twins(nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval())
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    for mask in padding, padding.flip(1), padding:  # PyTorch packs the first kind, and gives zeros where it pads
        torch.testing.assert_close(twins.wrapped(x, src_key_padding_mask=mask), twins.plain(x, None, mask))
    twins.agree(lambda model: model(x))
    twins.agree(lambda model: model(x, src_key_padding_mask=padding.flip(1)))
    assert "linear1" in " ".join(modules_in_ort(twins.wrapped))


def test_saliency_through_hooks():
    def grad_cam(model):
        seen = {}
        layer = model[2]
        with (
            layer.register_forward_hook(lambda module, args, output: seen.update(activation=output)),
            layer.register_full_backward_hook(lambda module, inputs, outputs: seen.update(gradient=outputs[0])),
        ):
            model(image)[0, 1].backward()
        return (seen["gradient"].mean((2, 3), keepdim=True) * seen["activation"]).sum(1).relu()

    body = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU()
    twins = Twins(nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)).eval())
    image = torch.randn(1, 3, 12, 12)
    twins.agree(grad_cam)
    assert share_outside_pytorch(twins, grad_cam) > 0.9


def test_two_ranks_under_torchrun():
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", "-m", "tests.real.distributed_worker"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("agrees") == 2
