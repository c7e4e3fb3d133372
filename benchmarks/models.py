"""Whole models with random weights. Each builder takes a device and returns `(fn, args)`."""

import torch

from benchmarks.sizes import float_type, is_small, randn, sized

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

    def observe():
        """The loss says nothing of backward or the update. Adam's means hold the gradients."""
        weights = list(net.parameters())
        return _sample(weights), _sample(optimizer.state[weight]["exp_avg"] for weight in weights)

    fn.observe = observe
    return fn


def _sample(tensors):
    return torch.cat([tensor.detach().flatten()[::_SAMPLE_STEP] for tensor in tensors])


def _tokens(device, full, *, cpu):
    return (torch.randint(0, 30000, sized(device, full, cpu=cpu), device=device),)


def _hf(device, kind, config, **sizes):
    import transformers

    with torch.device(device):
        return getattr(transformers, kind)(getattr(transformers, config)(**sizes))


def llama(device):
    width, layers = sized(device, (2048, 16), cpu=(512, 4))
    return _hf(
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
    return _hf(device, "GPT2LMHeadModel", "GPT2Config", n_layer=sized(device, 12, cpu=4))


def bert(device, **sizes):
    sizes = {"num_hidden_layers": sized(device, 12, cpu=4)} | sizes
    net = _hf(device, "BertModel", "BertConfig", **sizes)
    return _inference(net, device, "last_hidden_state")


def _vision(device, name):
    net = _hf(device, f"{name}ForImageClassification", f"{name}Config")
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
TRAINING = [gpt2_train, llama_train]
MODELS = {build.__name__: build for build in (*INFERENCE, *TRAINING)}
