"""Cells from real training code give the notebook's own result under a check."""

import pytest


def same_both_ways(notebook, code):
    """The check comes first, since it leaves the notebook as it was."""
    checked = notebook.check(code)
    assert checked.report.status == "ok", "\n".join([checked.report.to_text(), *checked.tracebacks])
    assert checked.report.warnings == ()
    assert checked.result is not None
    assert checked.result == notebook.define(code).result
    return checked


@pytest.mark.usefixtures("distilgpt2")
def test_a_pretrained_model_with_its_tokenizer_and_trainer(notebook, device):
    pytest.importorskip("accelerate")
    notebook.define(
        "import torch, transformers\n"
        "tokenizer = transformers.AutoTokenizer.from_pretrained('distilbert/distilgpt2')\n"
        "lm = transformers.AutoModelForCausalLM.from_pretrained('distilbert/distilgpt2')\n"
        "lm.requires_grad_(False).transformer.h[-1].requires_grad_(True)\n"
        "tokenizer.pad_token = tokenizer.eos_token\n"
        "rows = [tokenizer(text) for text in ['a cat sat', 'on the mat', 'and it slept', 'well']]\n"
        "arguments = transformers.TrainingArguments(\n"
        "    'runs', max_steps=2, per_device_train_batch_size=2, save_strategy='no',\n"
        f"    report_to=[], use_cpu={device == 'cpu'})\n"
        "collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)\n"
        "trainer = transformers.Trainer(lm, arguments, collate, rows)"
    )
    cell = same_both_ways(
        notebook,
        "loss = trainer.train().training_loss\n"
        "prompt = tokenizer('The cat', return_tensors='pt').to(lm.device)\n"
        "round(loss, 3), tokenizer.decode(lm.eval().generate(**prompt, max_new_tokens=3)[0])",
    )
    assert cell.report.calls_checked > 0
    notebook.define("%reset -f")


def test_a_lightning_module(notebook, device):
    pytest.importorskip("lightning")
    notebook.define(
        "import lightning, torch\n"
        "class Classifier(lightning.LightningModule):\n"
        "    def __init__(self, classes):\n"
        "        super().__init__()\n"
        "        self.save_hyperparameters()\n"
        "        self.layer = torch.nn.Linear(4, classes)\n"
        "    def training_step(self, batch, index):\n"
        "        loss = torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])\n"
        "        self.log('loss', loss)\n"
        "        return loss\n"
        "    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)\n"
        "model = Classifier(3)\n"
        "rows = torch.utils.data.TensorDataset(torch.randn(6, 4), torch.arange(6) % 3)\n"
        "loader = torch.utils.data.DataLoader(rows, 2, shuffle=True)\n"
        f"trainer = lightning.Trainer(max_epochs=2, accelerator={device!r}, devices=1)"
    )
    same_both_ways(notebook, "trainer.fit(model, loader)\nmodel.layer.bias.data")
    notebook.define("%reset -f")


def test_a_shuffled_loader_with_workers_over_a_notebook_dataset(notebook):
    notebook.define(
        "import torch\n"
        "class Noisy(torch.utils.data.Dataset):\n"
        "    def __len__(self): return 8\n"
        "    def __getitem__(self, i): return offset + i + torch.rand(())\n"
        "offset = 100\n"
        "loader = torch.utils.data.DataLoader(Noisy(), 2, shuffle=True, num_workers=2)"
    )
    same_both_ways(notebook, "torch.cat(list(loader))")
