"""Pretrained models on the device."""

import pytest
import torch

pytestmark = [pytest.mark.exhaustive, pytest.mark.pretrained]


def test_smollm2_gives_the_cpus_tokens(wgpu):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(name)("The capital of France is").input_ids
    options = {"max_new_tokens": 5, "do_sample": False}
    want, before = model.generate(torch.tensor([ids]), **options), torch.wgpu.stats().cpu_ops
    got = model.to(wgpu).generate(torch.tensor([ids], device=wgpu), **options)
    assert got.tolist() == want.tolist() and torch.wgpu.stats().cpu_ops == before


def test_resnet18_gives_the_cpus_classes(wgpu):
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-18")
    images = torch.nn.functional.interpolate(torch.randn(2, 3, 9, 9), 96, mode="bicubic")
    with torch.no_grad():
        want, before = model(images).logits, torch.wgpu.stats().cpu_ops
        got = model.to(wgpu)(images.to(wgpu)).logits
    assert got.topk(3).indices.tolist() == want.topk(3).indices.tolist()
    torch.testing.assert_close(got.cpu(), want, rtol=0, atol=1e-4)
    assert torch.wgpu.stats().cpu_ops == before
