"""TRL's SFTTrainer, which puts the adapter on the model itself."""

import datasets
import pytest
import transformers
import trl
from peft import PeftModel

from tests.pytorch.peft_models import Checkpoint, assert_near, config, tokens_on, trainable
from tests.pytorch.test_demo import save_tokenizer


def fine_tuned(model, folder):
    save_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, eos_token="end", pad_token="end")
    settings = {"max_steps": 3, "learning_rate": 0.1, "optim": "sgd", "per_device_train_batch_size": 2}
    arguments = trl.SFTConfig(folder, use_cpu=True, bf16=False, report_to="none", **settings)
    texts = datasets.Dataset.from_dict({"text": ["the train takes the left track", "the left train"]})
    transformers.set_seed(0)
    trainer = trl.SFTTrainer(
        model,
        arguments,
        train_dataset=texts,
        processing_class=tokenizer,
        peft_config=config(init_lora_weights=True),
    )
    trainer.train()
    trainer.save_model()
    return trainer.model


@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_moe in nvfp4", "stored gpt_oss"])
def test_it_trains_the_adapter_that_it_would_without_turnout(kind, tmp_path):
    checkpoint = Checkpoint(kind, tmp_path)
    ours = fine_tuned(checkpoint.ours(), tmp_path / "ours")
    eager = fine_tuned(checkpoint.eager(), tmp_path / "eager")
    assert sum("experts" in name for name in trainable(ours)) == 8
    assert_near(trainable(ours), trainable(eager), 1e-3)
    again = PeftModel.from_pretrained(checkpoint.eager(), tmp_path / "ours")
    assert_near(again(tokens_on()).logits, ours.eval()(tokens_on()).logits)
