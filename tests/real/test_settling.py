"""Trainers at their defaults, with changing lengths, a short last batch and evaluations, soon stop tracing."""

import copy
import random

import datasets
import peft
import pytest
import torch
import transformers as hub
import trl

import ortlab
from tests.support import count_ort_runs

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning:torch")

SETTINGS = {
    "per_device_train_batch_size": 3,
    "per_device_eval_batch_size": 3,
    "num_train_epochs": 2,
    "eval_strategy": "epoch",
    "optim": "sgd",
    "learning_rate": 0.05,
    "bf16": False,
    "use_cpu": True,
    "report_to": [],
    "save_strategy": "no",
    "disable_tqdm": True,
}


@pytest.fixture(scope="module")
def tokenizer():
    return hub.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def texts(count, seed):
    draw = random.Random(seed)
    return [" ".join(draw.choices(["red", "green", "blue", "sky"], k=draw.randint(2, 12))) for _ in range(count)]


def trainer(model, tokenizer, folder, rows):
    data = [datasets.Dataset.from_dict(dict(tokenizer(texts(count, 0)))) for count in rows]
    collator = hub.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return hub.Trainer(model, hub.TrainingArguments(folder, **SETTINGS), collator, *data)


def sft_trainer(model, tokenizer, folder, rows):
    train, held_out = (datasets.Dataset.from_dict({"text": texts(count, 0)}) for count in rows)
    data = {"train_dataset": train, "eval_dataset": held_out, "processing_class": tokenizer}
    return trl.SFTTrainer(model, trl.SFTConfig(folder, **SETTINGS), **data)


def dpo_trainer(model, tokenizer, folder, rows):
    columns = "prompt", "chosen", "rejected"
    train, held_out = (
        datasets.Dataset.from_dict({name: texts(count, seed) for seed, name in enumerate(columns)}) for count in rows
    )
    data = {"train_dataset": train, "eval_dataset": held_out, "processing_class": tokenizer}
    lora = peft.LoraConfig(r=4, task_type="CAUSAL_LM")
    return trl.DPOTrainer(model, args=trl.DPOConfig(folder, **SETTINGS), peft_config=lora, **data)


class TraceCounter(hub.TrainerCallback):
    """Sorts a wrapper's traces into those of training and those of evaluation."""

    def __init__(self, wrapped):
        self.wrapped = wrapped
        self.training = []
        self.evaluation = []

    def new(self):
        traces = [each.reason for each in ortlab.transitions(self.wrapped) if "trace" in each.needed]
        return traces[len(self.training) + len(self.evaluation) :]

    def on_step_end(self, *args, **kwargs):
        self.training += self.new()

    def on_evaluate(self, *args, **kwargs):
        self.evaluation += self.new()


@pytest.mark.parametrize("make", [trainer, sft_trainer, dpo_trainer])
def test_two_traces_serve_training_and_two_evaluation(make, tokenizer, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    plain = hub.LlamaForCausalLM(hub.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    wrapped = ortlab.wrap(copy.deepcopy(plain))
    counter = TraceCounter(wrapped)

    def losses(model, *callbacks):
        torch.manual_seed(0)
        made = make(model, tokenizer, tmp_path, rows=(10, 7))  # each ends in a batch of one
        for callback in callbacks:
            made.add_callback(callback)
        made.train()
        return [each.get("eval_loss") or each["train_loss"] for each in made.state.log_history]

    with count_ort_runs() as runs:
        ours = losses(wrapped, counter)
    assert runs and ours == pytest.approx(losses(plain), rel=1e-5)
    assert 0 < len(counter.training) <= 2 and 0 < len(counter.evaluation) <= 2, vars(counter)
