"""Programs from other people's libraries, run as their users run them. Weights are random.

They need the extra `zoo`. Each builder takes a device and returns `(fn, args)`. On a CPU
the programs shrink.
"""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.models import from_config
from benchmarks.sizes import float_type, is_small, sized

ZOO = {}


def program(builder):
    ZOO[builder.__name__] = builder
    return builder


def batch(device, size):
    return sized(device, size, cpu=min(size, 2))


def inference(net, device, call=lambda net, *args: net(*args), dtype=None):
    net = net.to(device, dtype or float_type(device)).eval()

    def fn(*args):
        with torch.no_grad():
            return call(net, *args)

    return fn


def training(net, device, loss_of, mixed=True, optimizer=torch.optim.AdamW):
    net = net.to(device).train()
    optimizer = optimizer(net.parameters(), lr=1e-5)

    def fn(*args):
        with torch.autocast(
            torch.device(device).type, torch.bfloat16, mixed and not is_small(device)
        ):
            loss = loss_of(net, *args)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return fn


def images(device, count, side=224, dtype=None):
    return torch.randn(
        batch(device, count), 3, side, side, device=device, dtype=dtype or float_type(device)
    )


def tokens(device, count, length):
    return torch.randint(
        5, 20000, (batch(device, count), sized(device, length, cpu=16)), device=device
    )


def hf(device, kind, config, **sizes):
    if is_small(device) and "num_hidden_layers" in sizes:
        sizes["num_hidden_layers"] = 2
    return from_config(device, kind, config, **sizes)


def timm_inference(device, name, count):
    import timm

    return inference(timm.create_model(name), device), (images(device, count),)


def timm_training(device, name, count, layout=torch.contiguous_format):
    import timm

    net = timm.create_model(name).to(memory_format=layout)
    x = images(device, count, dtype=torch.float32).to(memory_format=layout)
    labels = torch.randint(1000, (len(x),), device=device)
    return training(net, device, lambda net, x, y: F.cross_entropy(net(x), y)), (x, labels)


# Vision


@program
def vit(device):
    return timm_inference(device, "vit_base_patch16_224", 64)


@program
def eva02(device):
    return timm_inference(device, "eva02_small_patch14_224", 64)


@program
def densenet(device):
    return timm_inference(device, "densenet121", 64)


@program
def mobilenet_single(device):
    return timm_inference(device, "mobilenetv3_large_100", 1)


@program
def deeplab_fp32(device):
    from torchvision.models.segmentation import deeplabv3_resnet50

    net = deeplabv3_resnet50(weights_backbone=None)
    fn = inference(net, device, lambda net, x: net(x)["out"], torch.float32)
    return fn, (images(device, 8, sized(device, 512, cpu=64), torch.float32),)


@program
def raft(device):
    from torchvision.models.optical_flow import raft_large

    fn = inference(raft_large(), device, lambda net, a, b: net(a, b)[-1], torch.float32)
    side = sized(device, 384, cpu=128)
    return fn, tuple(images(device, 2, side, torch.float32) for _ in range(2))


@program
def resnet_train(device):
    return timm_training(device, "resnet50", 64, torch.channels_last)


@program
def efficientnet_train(device):
    return timm_training(device, "efficientnet_b0", 64)


# Diffusion


@program
def sd_unet(device):
    import diffusers

    small = sized(device, {}, cpu={"block_out_channels": (32, 32, 64, 64)})
    with torch.device(device):
        net = diffusers.UNet2DConditionModel(cross_attention_dim=768, **small)
    fn = inference(net, device, lambda net, x, t, text: net(x, t, text).sample)
    like = {"device": device, "dtype": float_type(device)}
    side = sized(device, 64, cpu=16)
    step = torch.tensor(500, device=device)
    return fn, (torch.randn(2, 4, side, side, **like), step, torch.randn(2, 77, 768, **like))


# Language and speech

DECODER = {
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
}


def logits(net, ids):
    return net(ids, use_cache=False).logits


def states(net, x):
    return net(x).last_hidden_state


@program
def qwen_generate(device):
    net = hf(
        device,
        "Qwen3ForCausalLM",
        "Qwen3Config",
        intermediate_size=3072,
        num_hidden_layers=14,
        **DECODER,
    )
    options = {"max_new_tokens": 24, "min_new_tokens": 24, "do_sample": False, "pad_token_id": 0}
    return inference(net, device, lambda net, ids: net.generate(ids, **options)), (
        tokens(device, 1, 64),
    )


@program
def llama_generate(device, prepare=lambda net: net):
    sizes = {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "vocab_size": 128256,
    }
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
    net = hf(device, "LlamaForCausalLM", "LlamaConfig", **sizes, **heads)
    net = prepare(net.to(device, float_type(device)))
    options = {"max_new_tokens": 48, "min_new_tokens": 48, "do_sample": False, "pad_token_id": 0}
    return inference(net, device, lambda net, ids: net.generate(ids, **options)), (
        tokens(device, 1, 64),
    )


@program
def gemma_softcap(device):
    sizes = {
        "intermediate_size": 4096,
        "num_hidden_layers": 6,
        "head_dim": 128,
        "attn_implementation": "eager",
    }
    net = hf(device, "Gemma2ForCausalLM", "Gemma2Config", **sizes, **DECODER)
    return inference(net, device, logits), (tokens(device, 4, 2048),)


@program
def t5_encoder(device):
    return inference(hf(device, "T5EncoderModel", "T5Config"), device, states), (
        tokens(device, 32, 512),
    )


@program
def deberta(device):
    sizes = {
        "hidden_size": 768,
        "num_attention_heads": 12,
        "intermediate_size": 3072,
        "num_hidden_layers": 6,
    }
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 256}
    net = hf(device, "DebertaV2Model", "DebertaV2Config", **sizes, **relative)
    return inference(net, device, states), (tokens(device, 16, 512),)


@program
def wav2vec2(device):
    net = hf(device, "Wav2Vec2Model", "Wav2Vec2Config", num_hidden_layers=12)
    samples = sized(device, 160_000, cpu=4000)
    return inference(net, device, states), (
        torch.randn(batch(device, 8), samples, device=device, dtype=float_type(device)),
    )


@program
def bert_finetune(device):
    net = hf(device, "BertForSequenceClassification", "BertConfig", num_hidden_layers=12)
    ids = tokens(device, 32, 128)
    labels = torch.randint(2, (len(ids),), device=device)
    return training(net, device, lambda net, ids, y: net(ids, labels=y).loss), (ids, labels)


# Graphs, science and control


def graph(device):
    nodes = sized(device, 100_000, cpu=500)
    edges = torch.randint(nodes, (2, nodes * 10), device=device)
    return torch.randn(nodes, 128, device=device), edges, torch.randint(40, (nodes,), device=device)


def node_loss(net, x, edges, labels):
    return F.cross_entropy(net(x, edges), labels)


@program
def gcn_train(device):
    from torch_geometric.nn import GCN

    return training(GCN(128, 128, 3, 40), device, node_loss, mixed=False), graph(device)


@program
def lorenz_ensemble(device):
    from torchdiffeq import odeint

    def slope(t, state):
        x, y, z = state.unbind(-1)
        return torch.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], -1)

    start = torch.randn(sized(device, 1_000_000, cpu=20_000), 3, device=device)
    times = torch.linspace(0, 0.2, 3, device=device)
    return lambda start: odeint(slope, start, times, rtol=1e-4, atol=1e-5), (start,)


@program
def split_step(device):
    side = sized(device, 2048, cpu=256)
    k = torch.fft.fftfreq(side, device=device) * 20
    kinetic = torch.exp(-0.005j * (k[:, None] ** 2 + k**2))

    def fn(psi):
        for _ in range(10):
            psi = psi * torch.exp(-0.01j * psi.abs() ** 2)
            psi = torch.fft.ifft2(torch.fft.fft2(psi) * kinetic)
            psi = psi / (psi * psi.conj()).real.mean().sqrt()
        return torch.view_as_real(psi)

    return fn, (torch.randn(side, side, device=device, dtype=torch.complex64),)


@program
def ppo_update(device):
    def mlp(out):
        return nn.Sequential(
            nn.Linear(48, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, out)
        )

    net = nn.ModuleDict({"actor": mlp(24), "critic": mlp(1)})

    def loss(net, seen, action, old, advantage, target):
        mean, log_std = net.actor(seen).chunk(2, -1)
        policy = torch.distributions.Normal(mean, log_std.exp())
        ratio = (policy.log_prob(action).sum(-1) - old).exp()
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        return (
            0.5 * F.mse_loss(net.critic(seen)[:, 0], target) - gain - 0.01 * policy.entropy().mean()
        )

    def draw(*shape):
        return torch.randn(4096, *shape, device=device)

    return training(net, device, loss, mixed=False), (
        draw(48),
        draw(12),
        draw() - 17,
        draw(),
        draw(),
    )


@program
def ssim_metric(device):
    from torchmetrics.functional.image import multiscale_structural_similarity_index_measure as ssim

    a = images(device, 16, sized(device, 512, cpu=192), torch.float32).sigmoid()
    return lambda a, b: ssim(a, b, data_range=1.0), (
        a,
        (a + 0.05 * torch.randn_like(a)).clamp(0, 1),
    )
