"""`ortlab.watch` around the loops of Lightning and of transformers' Trainer."""

import math

import lightning
import pytest
import torch
import transformers

import ortlab

from .test_training_setups import Autoencoder

both_ways = pytest.mark.parametrize("wrap", [ortlab.wrap, lambda model: model], ids=["wrapped", "plain"])


@both_ways
@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning(wrap):
    model, data = wrap(Autoencoder()), torch.randn(40, 32)
    data[29, 0] = math.nan
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, accumulate_grad_batches=2, **options)
    with pytest.raises(ortlab.OrtlabError, match="given an input"), ortlab.watch(model, every=2) as run:
        trainer.fit(model, torch.utils.data.DataLoader(data, batch_size=4))
    assert run.stopped_at == trainer.global_step == 3 and run.first_nonfinite.module == "model.encoder.0"
    torch.testing.assert_close(run.batch[0], data[28:32], equal_nan=True)
    assert len(run.rows) == 6 and all(row["activation_rms"] and row["update_ratio"] for row in run.rows)
    assert all(each.isfinite().all() for each in model.parameters())


@both_ways
def test_trainer(wrap, tmp_path):
    config = transformers.DistilBertConfig(vocab_size=50, dim=32, hidden_dim=64, n_layers=1, n_heads=2, num_labels=1)
    model = wrap(transformers.DistilBertForSequenceClassification(config))
    data = [{"input_ids": torch.randint(1, 50, (8,)), "labels": 1e30 if at == 21 else 0.5} for at in range(32)]
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(tmp_path, save_strategy="no", use_cpu=True, report_to=[], **options)
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    with pytest.raises(ortlab.OrtlabError, match="mse_loss"), ortlab.watch(model, every=1) as run:
        trainer.train()
    assert run.stopped_at == trainer.state.global_step > 0 and run.batch["labels"].max() > 1e29
    assert all(row["activation_rms"] and row["gradient_rms"] for row in run.rows)
    assert all(each.isfinite().all() for each in model.parameters())
