"""These need a GPU."""

import pytest
import torch

import ortlab
from ortlab._tools.inspection import describe

from .models import ConvNet, Net, Transformer, Twins, tokens

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.filterwarnings("ignore:.*stayed in PyTorch"),
]


def measured_peak(model, batch, optimizer):
    def step():
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()

    step()  # makes the optimizer's state, and cuBLAS's workspace, which is outside the count
    optimizer.zero_grad()
    state = [each for own in optimizer.state.values() for each in own.values()]
    others = torch.cuda.memory_allocated() - sum(each.nbytes for each in (*model.parameters(), *state) if each.is_cuda)
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated() - others


@pytest.mark.parametrize("spec", ["cheap", "layers", "70%", "blocks.1"])
@pytest.mark.parametrize("name", ["transformer", "conv_net"])
def test_recompute_keeps_the_numbers_the_statistics_and_the_generator(name, spec):
    model, batch = (Transformer(), tokens(3, 20)) if name == "transformer" else (ConvNet(), torch.randn(4, 3, 8, 8))
    twins = Twins(model.cuda(), batch.cuda(), recompute=spec).step().step()  # each ends with a draw on the device
    assert any(node.recomputed for node in describe(twins.wrapped).nodes)
    assert "PyTorch ran the recompute" in str(ortlab.report(twins.wrapped))


@pytest.mark.parametrize("setting", ["pytorch", "cheap", "layers"])
def test_the_estimate_is_near_the_most_that_was_allocated(setting):
    model = Transformer(4, 256).cuda()
    optimizer, generator = torch.optim.AdamW(model.parameters()), torch.cuda.get_rng_state()
    estimate = ortlab.estimate(model, (tokens(8, 256, "cuda"),), optimizer=optimizer, within="1TB")
    assert torch.equal(torch.cuda.get_rng_state(), generator) and "the CUDA context" in str(estimate)
    real = model if setting == "pytorch" else ortlab.wrap(model, recompute=setting)
    measured = measured_peak(real, tokens(64, 256, "cuda"), optimizer)
    assert estimate.peak(setting, batch=64) == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_so_is_the_estimate_that_was_made_without_the_gpu(dtype):
    layers = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(256, 4, batch_first=True), 4)
    model, x = Net(lambda net, x: net.layers(x).mean(), layers=layers).to(dtype), torch.randn(32, 512, 256, dtype=dtype)
    predicted = ortlab.estimate(model, x, optimizer="AdamW", device="cuda").peak()
    measured = measured_peak(model.cuda(), x.cuda(), torch.optim.AdamW(model.parameters()))
    assert predicted == pytest.approx(measured, rel=0.1)


class Tabled(torch.nn.Embedding):
    """Its table of positions is a small buffer of integers, on which a rehearsal runs real kernels."""

    def __init__(self):
        super().__init__(50, 8)
        self.register_buffer("kinds", torch.zeros(40, dtype=torch.long))

    def forward(self, tokens):
        kinds = self.kinds.gather(0, torch.arange(tokens.shape[1], device=tokens.device))
        return super().forward(tokens + kinds).sum()


def test_looking_for_the_longest_length_sets_off_no_assertion_on_the_device():
    estimate = ortlab.estimate(Tabled().cuda(), (tokens(2, 8, "cuda"),), within="1TB")
    torch.cuda.synchronize()
    assert estimate.rows[0].largest_length == 40


def test_a_peak_is_met():
    model, batch = ortlab.wrap(Transformer(4, 256).cuda()), tokens(64, 256, "cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    limit = 0.7 * measured_peak(model, batch, optimizer)
    ortlab.set_recompute(model, f"peak:{limit:.0f}B")
    assert 0.8 * limit < measured_peak(model, batch, optimizer) < 1.02 * limit
