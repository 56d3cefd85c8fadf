"""Real models compute the same bits under the guard."""

import contextlib

import torch
import torch.nn.functional as F
from support.guarded import finding_of, offenders
from torch import nn

import nbcuda


def train(device, context):
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(32, 2, 64, batch_first=True) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(50, 32), *layers, nn.Linear(32, 50)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    with context:
        for _ in range(4):
            tokens = torch.randint(50, (4, 9), device=device)
            loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters())


def test_training_is_bit_identical(device):
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):  # the others may vary on a GPU
        assert torch.equal(train(device, contextlib.nullcontext()), train(device, nbcuda.guard()))
    assert nbcuda.last_report().calls_checked == 4 * 4  # lookup and loss, forward and backward


def test_generation_is_bit_identical(device, distilgpt2):
    tokenizer, lm = distilgpt2
    lm = lm.to(device)
    prompt = tokenizer("The kernel died because", return_tensors="pt").to(device)

    def generate():
        torch.manual_seed(0)
        options = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2, "max_new_tokens": 8}
        result = lm.generate(**prompt, **options, output_logits=True, return_dict_in_generate=True)
        return result.sequences, torch.stack(result.logits)

    plain = generate()
    with nbcuda.guard():
        guarded = generate()
    assert all(map(torch.equal, plain, guarded))
    assert nbcuda.last_report().calls_checked > 8

    prompt["input_ids"][0, 2] = 50257
    finding = finding_of(lambda: lm(**prompt))
    assert (finding.module, finding.expression) == ("lm.transformer.wte", "input_ids")
    assert offenders(finding) == [([0, 2], "50257")]
