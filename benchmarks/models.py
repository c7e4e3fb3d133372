"""Whole models, most with random weights. Each builder takes a device and returns `(fn, args)`."""

import functools
import random

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.sizes import float_type, is_small, randn, sized
from ruda_fusion.cli.bench.hub import HubOptions, hub_builder

# A prime, so that a sample of a matrix visits all of its columns.
_SAMPLE_STEP = 101


def _inference(net, device, field="logits", **options):
    net = net.to(device, float_type(device)).eval()

    def fn(x):
        with torch.no_grad():
            return getattr(net(x, **options), field)

    return fn


def _training(net, device):
    net = net.to(device).train()
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-5)
    mixed = not is_small(device)

    def fn(tokens):
        with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=mixed):
            loss = net(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    fn.observe = lambda: _learned(optimizer)
    return fn


class _Adapted(nn.Module):
    """A frozen projection plus a low-rank one in fp32."""

    def __init__(self, base, rank=16):
        super().__init__()
        self.base = base
        self.dropout = nn.Dropout(0.05)
        self.down = nn.Linear(base.in_features, rank, bias=False, device=base.weight.device)
        self.up = nn.Linear(rank, base.out_features, bias=False, device=base.weight.device)
        # As in mid-training: from zeros, `down` would have no gradient to check.
        nn.init.normal_(self.up.weight, std=0.01)

    def forward(self, x):
        result = self.base(x)
        return (result + self.up(self.down(self.dropout(x.float()))) * 2).to(result.dtype)


def lora_training(net, lengths):
    """A call takes a step at each length, so that every contender meets the same ones."""
    net.train().requires_grad_(False)
    for layer in net.model.layers:
        for block in (layer.self_attn, layer.mlp):
            for name, part in list(block.named_children()):
                if isinstance(part, nn.Linear):
                    setattr(block, name, _Adapted(part))
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    optimizer = torch.optim.AdamW([p for p in net.parameters() if p.requires_grad], lr=1e-5)

    def fn(batches):
        losses = []
        for batch, length in zip(batches, lengths, strict=True):
            tokens = batch[:, :length].contiguous()
            loss = net(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        return losses

    fn.observe = lambda: _learned(optimizer)
    return fn


def _learned(optimizer):
    """The loss says nothing of backward or the update. Adam's means hold the gradients."""
    weights = optimizer.param_groups[0]["params"]
    return _sample(weights), _sample(optimizer.state[weight]["exp_avg"] for weight in weights)


def _sample(tensors):
    return torch.cat([tensor.detach().flatten()[::_SAMPLE_STEP] for tensor in tensors])


def _tokens(device, full, *, cpu):
    return (torch.randint(0, 30000, sized(device, full, cpu=cpu), device=device),)


def from_config(device, kind, config, **sizes):
    import transformers

    with torch.device(device):
        return getattr(transformers, kind)(getattr(transformers, config)(**sizes))


def llama(device):
    width, layers = sized(device, (2048, 16), cpu=(512, 4))
    return from_config(
        device,
        "LlamaForCausalLM",
        "LlamaConfig",
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 256,
    )


def _gpt2(device):
    return from_config(device, "GPT2LMHeadModel", "GPT2Config", n_layer=sized(device, 12, cpu=4))


def bert(device, **sizes):
    sizes = {"num_hidden_layers": sized(device, 12, cpu=4)} | sizes
    net = from_config(device, "BertModel", "BertConfig", **sizes)
    return _inference(net, device, "last_hidden_state")


def _vision(device, name):
    net = from_config(device, f"{name}ForImageClassification", f"{name}Config")
    return _inference(net, device), (randn(device, sized(device, 128, cpu=2), 3, 224, 224),)


def llama_prefill(device):
    fn = _inference(llama(device), device, use_cache=False)
    return fn, _tokens(device, (8, 1024), cpu=(2, 256))


def llama_short(device):
    fn = _inference(llama(device), device, use_cache=False)
    return fn, _tokens(device, (1, 16), cpu=(1, 16))


def gpt2_prefill(device):
    fn = _inference(_gpt2(device), device, use_cache=False)
    return fn, _tokens(device, (16, 1024), cpu=(2, 128))


def bert_batch(device):
    return bert(device), _tokens(device, (64, 512), cpu=(4, 128))


def bert_single(device):
    return bert(device), _tokens(device, (1, 128), cpu=(1, 128))


def swin(device):
    return _vision(device, "Swin")


def convnext(device):
    return _vision(device, "ConvNext")


def resnet50(device):
    return _vision(device, "ResNet")


def gpt2_train(device):
    return _training(_gpt2(device), device), _tokens(device, (16, 1024), cpu=(2, 64))


def llama_train(device):
    return _training(llama(device), device), _tokens(device, (8, 1024), cpu=(2, 128))


def gemma_train(device):
    """Its attention is written out, so eager saves the scores of 4,096 tokens."""
    net = from_config(
        device,
        "Gemma2ForCausalLM",
        "Gemma2Config",
        num_hidden_layers=sized(device, 4, cpu=2),
        hidden_size=1024,
        intermediate_size=2048,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=128,
        vocab_size=30000,
        attn_implementation="eager",
    )
    return _training(net, device), _tokens(device, (1, 4096), cpu=(2, 64))


def lora_train(device):
    steps, batch, longest = sized(device, (4, 8, 1024), cpu=(4, 2, 128))
    lengths = random.Random(0).sample(range(longest // 4, longest), steps)
    fn = lora_training(llama(device).to(float_type(device)), lengths)
    return fn, (torch.randint(0, 30000, (steps, batch, longest), device=device),)


def pretrained(name, batch, device):
    return hub_builder(name, HubOptions(batch))(device)


PRETRAINED = {
    f"{name.partition('/')[2]}_{batch}": functools.partial(pretrained, name, batch)
    for name in ("openai-community/gpt2", "google-bert/bert-base-uncased", "microsoft/resnet-50")
    for batch in (1, 8)
}
INFERENCE = [
    llama_prefill,
    llama_short,
    gpt2_prefill,
    bert_batch,
    bert_single,
    swin,
    convnext,
    resnet50,
]
# Their time is the host's.
SMALL = ("llama_short", "bert_single")
TRAINING = [gpt2_train, llama_train, gemma_train, lora_train]
MODELS = {build.__name__: build for build in (*INFERENCE, *TRAINING)}
