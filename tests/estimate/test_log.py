"""The recorder writes the same tape for a step on real tensors as for its rehearsal."""

import torch

from ortlab._capture.memory_recorder import MemoryRecorder
from ortlab._capture.rehearsal.fake_model import FakeModel
from ortlab._engine.tape import Tape

from .models import Transformer, tokens


def test_a_real_step_has_the_operations_and_buffers_of_its_rehearsal():
    model, batch = Transformer(2), tokens(4, 12)
    rehearsed = FakeModel(model).rehearse(((batch,), {}))
    real = Tape(batch.device)
    recorder = MemoryRecorder(real)

    def step():
        with recorder.following(model):
            loss = model(batch)
        real.forward_end = real.now
        loss.backward(torch.empty_like(loss))

    def listed(tape):
        return [(op.name, op.module, op.flops, [tape.buffers[at].shape for at in op.made]) for op in tape.operations]

    recorder.run(step)
    assert listed(real) == listed(rehearsed) and 0 < real.forward_end < len(real.operations)
    assert ("addmm", "blocks.1.mlp.0", 2 * 48 * 16 * 64, [(48, 64)]) in listed(real)
