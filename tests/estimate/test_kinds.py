"""Estimates for kinds of model and of training whose memory follows rules of its own."""

import pytest
import torch
import transformers
from torch import distributed, nn

import ortlab

from .models import Net, Transformer, allocated_peak, tokens


@pytest.fixture(autouse=True)
def no_trace(monkeypatch):
    monkeypatch.setattr("ortlab._capture.rehearsal.wrapper.stays_in_pytorch", lambda *args: True)


class Counting(torch.optim.AdamW):
    def __init__(self, weights):
        super().__init__(weights)
        self.steps = []

    def step(self):
        self.steps.append(1)
        super().step()


def test_an_optimizer_with_attributes_and_a_scheduler_keeps_nothing_for_unused_weights():
    model = Net(lambda net, x: net.used(x).mean(), used=nn.Linear(256, 256), idle=nn.Linear(256, 1024))
    optimizer, x = Counting(model.parameters()), torch.randn(16, 256)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    predicted = ortlab.estimate(model, x, optimizer=optimizer).peak()
    assert not optimizer.steps and not optimizer.state
    assert predicted == pytest.approx(allocated_peak(model, x, optimizer=optimizer), rel=0.02)


def test_muon_leaves_biases_to_adamw():
    estimate = ortlab.estimate(nn.Linear(64, 64), torch.ones(2, 64), optimizer="Muon")
    assert estimate.rows[0].parts["optimizer"] == pytest.approx(4 * (64 * 64 + 2 * 64), abs=8)


def test_the_casts_of_weights_end_with_the_autocast_block():
    model = Net(lambda net, x: net.all(x).float().mean(), all=nn.Sequential(*(nn.Linear(128, 128) for _ in range(12))))
    x = torch.randn(8, 128)
    with torch.autocast("cpu"):
        estimate = ortlab.estimate(model, x[:2])
    measured = allocated_peak(model, x, run=torch.autocast("cpu")(model))
    assert estimate.peak(batch=8) == pytest.approx(measured, rel=0.05)


@pytest.mark.parametrize("as_views", [False, True])
def test_the_buckets_of_ddp(as_views):
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(Transformer(2, 64), gradient_as_bucket_view=as_views)
        optimizer, batch = torch.optim.AdamW(model.parameters()), tokens(2, 8)
        allocated_peak(model, batch, optimizer=optimizer)  # DDP makes its buckets anew after the first step
        measured = allocated_peak(model, batch, optimizer=optimizer) + sum(each.nbytes for each in model.parameters())
        assert ortlab.estimate(model, batch, optimizer=optimizer).peak() == pytest.approx(measured, rel=0.03)
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_far_from_the_call(kind):
    model = Net(lambda net, x: net.rnn(x)[0].mean(), rnn=kind(32, 64, 2, batch_first=True))
    estimate = ortlab.estimate(model, torch.randn(4, 5, 32))
    measured = allocated_peak(model, torch.randn(64, 40, 32))
    assert estimate.peak(batch=64, length=40) == pytest.approx(measured, rel=0.1)


NARROW = {
    "dilated": lambda: [nn.Conv1d(2, 2, 5, dilation=2) for _ in range(3)],
    "one layer": lambda: [nn.Conv2d(1, 4, 3)],
    "eight channels": lambda: [nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 12, 3), nn.ReLU(), nn.Conv2d(12, 2, 3)],
    "strided": lambda: [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3, stride=2)],
    "pointwise": lambda: [nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1)],
    "grouped": lambda: [nn.Conv2d(8, 8, 3, groups=8), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=2)],
    "transposed": lambda: [nn.Conv2d(3, 8, 2, 2), nn.ReLU(), nn.ConvTranspose2d(8, 4, 2, 2)],
    "volumes": lambda: [nn.Conv3d(1, 4, 3), nn.ReLU(), nn.Conv3d(4, 4, 3)],
    "channels last": lambda: [nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last) for _ in range(2)],
}


@pytest.mark.parametrize("kind", NARROW)
def test_narrow_convolutions(kind):
    model = Net(lambda net, x: net.all(x).mean(), all=nn.Sequential(*NARROW[kind]()))
    first = model.all[0]
    x = torch.randn(32, first.in_channels, *{3: [4000], 4: [64, 64], 5: [16, 16, 16]}[first.weight.dim()])
    assert ortlab.estimate(model, x[:2]).peak(batch=32) == pytest.approx(allocated_peak(model, x), rel=0.1)


def test_a_branch_that_only_larger_batches_take_is_found():
    def body(net, x):
        return (net.first(x).repeat(1, 4) if len(x) > 100 else net.first(x)).sin().sin().mean()

    model = Net(body, first=nn.Linear(8, 512))
    estimate = ortlab.estimate(model, torch.randn(4, 8), device="cuda", within="1.05GB")
    measured = allocated_peak(model, torch.randn(estimate.rows[0].largest_batch, 8))
    assert 0.9 * estimate.room < measured <= estimate.room


def experts(net, x):
    gates = torch.zeros(len(x), 4).scatter(1, net.router(x).topk(2).indices, 1.0)
    shares = x[gates.T.nonzero()[:, 1]].split((gates > 0).sum(0).tolist())
    return torch.cat([expert(share) for expert, share in zip(net.experts, shares, strict=True)]).mean()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tokens_that_are_split_by_their_counts(device):
    model = Net(experts, router=nn.Linear(64, 4), experts=nn.ModuleList(nn.Linear(64, 256) for _ in range(4)))
    x = torch.randn(1024, 64)
    measured = allocated_peak(model, x)
    estimate = ortlab.estimate(model.to(device), x[:512])
    assert estimate.peak(batch=1024) == pytest.approx(measured, rel=0.1)
    assert "forward pass was computed" in str(estimate) and ("random" in str(estimate)) == (device == "meta")


def test_a_model_that_casts_a_layer_in_forward():
    model = Net(lambda net, x: net.layer.float()(net.layer.float()(x)).mean(), layer=nn.Linear(64, 64))
    x = torch.randn(256, 64)
    assert ortlab.estimate(model, x).peak() == pytest.approx(allocated_peak(model, x), rel=0.1)


def test_a_list_of_images_is_a_batch():
    model = Net(lambda net, images: sum(net.conv(each).sin().mean() for each in images), conv=nn.Conv2d(3, 16, 3))
    images = [torch.randn(3, 40, 50), torch.randn(3, 60, 30)]
    estimate = ortlab.estimate(model, (images,))
    larger = [each.clone() for each in images * 8]
    assert (estimate.batch, estimate.length) == (2, None)
    assert estimate.peak(batch=16) == pytest.approx(allocated_peak(model, larger), rel=0.1)


def test_detr_matches_its_boxes_in_scipy_and_stays_as_it_was():
    sizes = {"embedding_size": 16, "hidden_sizes": [16, 32], "depths": [1, 1], "out_features": ["stage2"]}
    layers = {f"{side}coder_{name}": size for side in ("en", "de") for name, size in [("layers", 1), ("ffn_dim", 64)]}
    config = transformers.DetrConfig(backbone_config=transformers.ResNetConfig(**sizes), d_model=32, **layers)
    model = transformers.DetrForObjectDetection(config).train()
    labels = [{"class_labels": torch.ones(count).long(), "boxes": torch.rand(count, 4) / 4 + 0.3} for count in (2, 3)]
    before = {name: each.clone() for name, each in model.state_dict().items()}
    estimate = ortlab.estimate(model, kwargs={"pixel_values": torch.randn(2, 3, 64, 64), "labels": labels})
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    measured = allocated_peak(model, pixel_values=torch.randn(8, 3, 64, 64), labels=labels * 4)
    assert estimate.peak(batch=8) == pytest.approx(measured, rel=0.1)
