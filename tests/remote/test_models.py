"""Other libraries' models through the device, behind a line with 20 ms of delay."""

import contextlib

import pytest
import torch

import ruda_fusion
from benchmarks.network import Proxy, Served
from tests.remote.harness import Counted, assert_close
from tests.tensors.models import losses

pytestmark = pytest.mark.exhaustive
CONTEXTS = {"plain": contextlib.nullcontext, "fused": ruda_fusion.fuse}


@pytest.fixture(scope="module")
def ticket(tmp_path_factory):
    with Served(tmp_path_factory.mktemp("models")) as served:
        yield served.ticket


@contextlib.contextmanager
def delayed(ticket):
    with Proxy(ticket, delay=0.02) as proxy:
        try:
            yield ruda_fusion.device(proxy.ticket), proxy
        finally:
            torch.remote.close()


@pytest.mark.pretrained
def test_smollm2_generates_the_local_tokens(client, ticket):
    import transformers

    name, count = "HuggingFaceTB/SmolLM2-135M-Instruct", 32
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The sea is", return_tensors="pt")
    options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
    want = model.generate(**prompt, **options)
    with delayed(ticket) as (remote, proxy):
        model, prompt = model.to(remote), prompt.to(remote)
        for kind, context in CONTEXTS.items():
            for _ in range(2):
                with Counted() as counted, context():
                    before = proxy.sent
                    assert torch.equal(model.generate(**prompt, **options).cpu(), want)
                    sent = proxy.sent - before
            print(
                f"{kind}: {counted.round_trips / count} round trips, {sent / count} bytes a token"
            )
            assert not counted.cpu_ops
            assert counted.round_trips <= 1.2 * count
            assert sent < 2048 * count


def _bert(transformers):
    config = transformers.BertConfig(num_hidden_layers=2, vocab_size=1000)
    inputs = {"input_ids": torch.randint(1000, (2, 16))}
    return transformers.BertForSequenceClassification(config), inputs


def _resnet18(transformers):
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    config = transformers.ResNetConfig(layer_type="basic", **sizes)
    inputs = {"pixel_values": torch.randn(4, 3, 64, 64)}
    return transformers.ResNetForImageClassification(config), inputs


@pytest.mark.parametrize("kind", CONTEXTS)
@pytest.mark.parametrize("make", [_bert, _resnet18])
def test_training_gives_the_local_losses(client, ticket, make, kind):
    import transformers

    def train(device, context):
        torch.manual_seed(0)
        model, inputs = make(transformers)
        inputs["labels"] = torch.arange(len(*inputs.values())) % 2
        optimizer = torch.optim.SGD(model.to(device).train().parameters(), lr=1e-4, momentum=0.9)

        def loss_of(model, _):
            return model(**{name: own.to(device) for name, own in inputs.items()}).loss

        torch.manual_seed(1)
        with context():
            # The first step also waits to hear that the server has the weights of an earlier run.
            found = losses(model, optimizer, loss_of, 1)
            with Counted() as counted:
                found += losses(model, optimizer, loss_of, 6)
        return found, counted

    with delayed(ticket) as (remote, _):
        got, counted = train(remote, CONTEXTS[kind])
        want, _ = train("cpu", contextlib.nullcontext)
    assert_close(got, want, rtol=1e-3, atol=1e-5)
    assert (counted.round_trips, counted.cpu_ops) == (6, {})
    assert counted.compiled_runs
