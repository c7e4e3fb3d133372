"""Whole training steps, and what users build on autograd."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import ruda_fusion
from tests.compare import check_against_eager, compare
from tests.integration.test_models import TEXT, WIDE, fused_share

WITHOUT_DROPOUT = {f"{place}_pdrop": 0.0 for place in ("resid", "embd", "attn")}


def language_model(name, device, **changes):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**TEXT | changes)).to(device).train()


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("GPT2LMHeadModel", {}), ("LlamaForCausalLM", WIDE | {"num_key_value_heads": 2})],
    ids=["gpt2", "llama"],
)
def test_nearly_all_of_a_mixed_precision_step_fuses(name, sizes, backend, device):
    model = language_model(name, device, **sizes)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    tokens = torch.randint(99, (2, 16), device=device)

    def step():
        with torch.autocast(device, torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    with ruda_fusion.fuse(backend=backend) as context:
        step()
    assert fused_share(context.stats) >= 0.97, str(context.stats)


def gpt2_task(device):
    model = language_model("GPT2LMHeadModel", device, num_hidden_layers=1, **WITHOUT_DROPOUT)
    batches = torch.randint(20, (50, 4, 13), device=device)

    def loss(model, step):
        logits = model(batches[step, :, :-1].clone(), use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), batches[step, :, 1:].flatten())

    return model, loss, lambda parameters: torch.optim.AdamW(parameters, foreach=True)


def resnet_task(device):
    sizes = {"depths": [1], "hidden_sizes": [8], "embedding_size": 8, "layer_type": "basic"}
    config = transformers.ResNetConfig(**sizes, num_labels=4)
    model = transformers.ResNetForImageClassification(config).to(device).train()
    images = torch.randn(50, 8, 3, 16, 16, device=device)
    labels = images[:, :, 0].mean((2, 3)).gt(0).long()

    def loss(model, step):
        logits = model(images[step].to(model.dtype, copy=True)).logits
        return F.cross_entropy(logits, labels[step].clone())

    return model, loss, lambda parameters: torch.optim.SGD(parameters, 0.01, 0.9, foreach=True)


@pytest.mark.parametrize("task", [gpt2_task, resnet_task], ids=["gpt2", "resnet"])
def test_losses_stay_as_close_to_float64_as_eagers(task, backend, device):
    start, loss_of, make_optimizer = task(device)

    def losses(dtype):
        model, seen = copy.deepcopy(start).to(dtype), []
        optimizer = make_optimizer(model.parameters())
        for step in range(50):
            loss = loss_of(model, step)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            seen.append(loss.item())
        return torch.tensor(seen, dtype=torch.float64)

    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        truth, eagers = losses(torch.float64), losses(torch.float32)
        with ruda_fusion.fuse(backend=backend) as context:
            ours = losses(torch.float32)
    assert fused_share(context.stats) > 0.9, str(context.stats)
    assert truth[-5:].mean() < truth[:5].mean()
    assert (ours - truth).norm() <= 2 * (eagers - truth).norm()


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        scale = x.abs().amax(-1, keepdim=True)
        ctx.save_for_backward(x / scale)
        return x.sign() * scale

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 - ctx.saved_tensors[0].square())


def double_backward(net, x):
    (slope,) = torch.autograd.grad(net(x).log_softmax(-1)[:, 0].sum(), x, create_graph=True)
    slope.square().mean().backward()
    return slope


def hooks(net, x):
    seen = []
    net[1].register_full_backward_hook(lambda _, grads, given: (grads[0] * 2,))
    net[0].weight.register_hook(lambda grad: seen.append(grad.norm().item()) or grad.clamp(-1, 1))
    net[0].bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.cpu() + 1))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        loss = net(x).square().mean()
    loss.backward()
    return seen


def custom_function(net, x):
    net(StraightThrough.apply(x * 2)).square().mean().backward()


def checkpointing(net, x):
    for reentrant in (False, True):
        checkpoint(net, x + 1, use_reentrant=reentrant).square().mean().backward()


def scaled_and_clipped(net, x):
    optimizer = torch.optim.SGD(net.parameters(), 0.1, foreach=True)
    scaler = torch.amp.GradScaler(x.device.type, 2.0**8, growth_interval=1)
    for factor in (1.0, torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(net(x.detach()).square().mean() * factor).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(net.parameters(), 0.1, foreach=True)
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale()


def small_net(device):
    with torch.device(device):
        layers = nn.Linear(12, 20), nn.LayerNorm(20), nn.GELU(), nn.Dropout(0.25), nn.Linear(20, 12)
    return nn.Sequential(*layers)


@pytest.mark.parametrize(
    "use", [double_backward, hooks, custom_function, checkpointing, scaled_and_clipped]
)
def test_autograd_behaves_as_in_eager(use, backend, device):
    def fn():
        net, x = small_net(device), torch.randn(16, 12, device=device, requires_grad=True)
        return use(net, x), x.grad, [(p, p.grad) for p in net.parameters()]

    stats = check_against_eager(fn, backend)
    assert fused_share(stats) > 0.7, str(stats)


@pytest.mark.parametrize("replay", [False, True])
def test_a_checkpoint_saved_in_mid_context(backend, device, replay):
    def train(counted, saves=True):
        torch.manual_seed(0)
        net, x, file = small_net(device), torch.randn(16, 12, device=device), io.BytesIO()
        optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9, foreach=True)
        for step in range(5):
            net(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 2 and saves:
                torch.save((net.state_dict(), optimizer.state_dict()), file)
            counted()
        file.seek(0)
        return saves and torch.load(file), net.state_dict()

    def kernels_of_the_last_step(saves):
        kernels = []
        with ruda_fusion.fuse(backend=backend, replay=replay) as context:
            got = train(lambda: (ruda_fusion.sync(), kernels.append(context.stats.kernels)), saves)
        compare(got, train(lambda: None, saves))
        return kernels[4] - kernels[3]

    # Saving asks for the address of every weight, which must not cut the later steps apart.
    assert 0 < kernels_of_the_last_step(True) <= kernels_of_the_last_step(False)
