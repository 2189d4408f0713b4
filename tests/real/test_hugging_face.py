import json
import threading
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers as hub

import ortlab
from ortlab._capture.state import state_of
from tests.parity.harness import Twins, assert_close
from tests.support import count_ort_runs

from . import models
from .models import share_outside_pytorch, training_step


@pytest.mark.parametrize("name", ["t5", "vit", "resnet", "whisper", "mixtral_with_a_loop"])
def test_a_training_step(name):
    model, batch = getattr(models, name)()
    twins = Twins(model.train())
    twins.agree(training_step(batch))
    assert share_outside_pytorch(twins, training_step(batch)) > 0.9


def test_new_lengths_and_batch_sizes_settle():
    twins = Twins(models.distilbert()[0].train())
    for size, length in (3, 8), (4, 9), (5, 12), (2, 30), (7, 7):
        twins.agree(training_step(models.text(size, length) | {"labels": torch.ones(size, dtype=torch.long)}))
    assert len(ortlab.transitions(twins.wrapped)) == 2


@pytest.mark.parametrize("checkpointing", [False, True])
def test_trainer(checkpointing, tmp_path):
    model, batch = models.distilbert()
    examples = [{name: values[index % 3] for name, values in batch.items()} for index in range(6)]
    arguments = hub.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=3,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.1,
        gradient_checkpointing=checkpointing,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    twins = Twins(model)
    twins.agree(lambda model: hub.Trainer(model, arguments, train_dataset=examples).train().training_loss)
    assert share_outside_pytorch(twins, training_step(batch)) > 0.9


def test_save_pretrained(tmp_path):
    model, _ = models.llama()
    ortlab.wrap(model).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == ["LlamaForCausalLM"]
    assert_close(hub.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize(("name", "options"), [("llama", {"do_sample": True}), ("t5", {"num_beams": 2})])
def test_generate(name, options):
    def generate(count):
        return lambda model: model.generate(prompt, min_new_tokens=count, max_new_tokens=count, **options)

    model, batch = getattr(models, name)()
    twins, prompt = Twins(model.eval()), batch["input_ids"]
    twins.agree(generate(5))
    settled = ortlab.transitions(twins.wrapped)
    twins.agree(generate(12))
    assert ortlab.transitions(twins.wrapped) == settled
    assert share_outside_pytorch(twins, generate(5)) > 0.9


def test_lora():
    model, batch = models.llama()
    config = peft.LoraConfig(r=2, lora_dropout=0.1, init_lora_weights=False, task_type="CAUSAL_LM")
    twins = Twins(peft.get_peft_model(model, config).train())
    twins.agree(training_step(batch))

    def without_the_adapter(model):
        with model.disable_adapter(), torch.no_grad():
            return model(**batch).logits

    twins.agree(without_the_adapter)
    assert share_outside_pytorch(twins, training_step(batch)) > 0.9


@pytest.mark.parametrize("name", ["distilbert", "resnet"])
def test_a_classifier_is_traced_once(name):
    model, batch = getattr(models, name)()
    model.config.problem_type = None
    twins = Twins(model.train())
    for _ in range(2):
        twins.agree(training_step(batch))
    assert twins.model.config.problem_type == "single_label_classification"
    assert len(ortlab.transitions(twins.wrapped)) == 1


def test_threads_get_their_own_hidden_states():
    """Both threads are held at a graph break, with the first block's states collected."""
    model, batch = models.llama()
    barrier, batches = threading.Barrier(1), [batch["input_ids"], batch["input_ids"].flip(1)]

    @model.model.layers[1].register_forward_pre_hook
    @torch.compiler.disable
    def wait_for_the_other(*_):
        barrier.wait(60)

    def hidden_states(model, tokens):
        return model(input_ids=tokens, output_hidden_states=True).hidden_states

    expected, wrapped = [hidden_states(model.eval(), each) for each in batches], ortlab.wrap(model)
    hidden_states(wrapped, batches[0])
    barrier = threading.Barrier(2)
    with count_ort_runs() as runs, ThreadPoolExecutor(2) as pool:
        for other in wrapped, model:
            assert_close(list(pool.map(hidden_states, [wrapped, other], batches)), expected)
    assert runs and ortlab.report(wrapped).flops_share > 0.9
    assert len(state_of(wrapped).engine.last.events) <= 5  # no block is cut where it reads the collector
