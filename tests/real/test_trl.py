"""A chat model as it loads, in bfloat16, under TRL's defaults: autocast, checkpointing and a loss of its own."""

import copy

import datasets
import peft
import pytest
import torch
import transformers as hub
import trl

import ortlab
from tests.support import count_ort_runs

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DIALOGUES = [
    ("Hi!", "Hello there."),
    ("Name a colour, please.", "Blue."),
    ("Two and two?", "That makes four, of course."),
]


def fine_tune(model, tokenizer, folder, **options):
    chats = [[{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in DIALOGUES]
    settings = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "optim": "sgd", "learning_rate": 0.05}
    quiet = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    torch.manual_seed(0)
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(folder, **settings, **quiet, **options),
        train_dataset=datasets.Dataset.from_dict({"messages": chats}),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=4, task_type="CAUSAL_LM"),
    )
    trainer.train()
    return torch.cat([each.detach().double().flatten() for name, each in model.named_parameters() if "lora_B" in name])


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning:torch")
def test_sft_trainer_with_lora(tmp_path):
    tokenizer = hub.AutoTokenizer.from_pretrained(NAME)
    tokenizer.chat_template = "{% for each in messages %}{{ each.content }}{{ eos_token }}{% endfor %}"
    model = hub.AutoModelForCausalLM.from_pretrained(NAME, num_hidden_layers=2)
    assert model.dtype == torch.bfloat16
    exact = fine_tune(copy.deepcopy(model).float(), tokenizer, tmp_path, bf16=False)
    theirs = fine_tune(copy.deepcopy(model), tokenizer, tmp_path)
    model = ortlab.wrap(model)
    with count_ort_runs() as runs:
        ours = fine_tune(model, tokenizer, tmp_path)
    assert runs and exact.any()
    assert (ours - exact).norm() <= (theirs - exact).norm()
    report = ortlab.report(model)
    assert not [entry for entry in report.left_out if "layers" in entry.module]
    assert "of FLOPs are inside PythonOps" in str(report)
