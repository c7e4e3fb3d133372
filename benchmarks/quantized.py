"""Pretrained SmolLM2-135M with quantized weights: its perplexity, and how fast it decodes.

Each function takes a device and the settings, and returns its figures. `perplexity` needs torchao.
"""

import copy
import functools
from pydoc_data.topics import topics

import torch

import ruda_fusion
from benchmarks.races import WARM_UP_CALLS, fused
from ruda_fusion.cli.bench import timing

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The text is the start of each of these topics of Python's help, so it varies a little by version.
TOPICS = "execmodel objects exceptions import try comparisons function assignment".split()
TOPIC_TOKENS = 512
PROMPT_TOKENS, NEW_TOKENS = 16, 32


def _load(device, dtype):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    texts = (" ".join(topics[topic].split()) for topic in TOPICS)
    rows = [tokenizer(text, return_tensors="pt").input_ids[:, :TOPIC_TOKENS] for text in texts]
    return model, [row.to(device) for row in rows]


def _ours(kind, block=None):
    return functools.partial(ruda_fusion.quantize, kind=kind, block=block, skip=["lm_head"])


def _torchao_int4():
    """torchao's int4 methods at 4.5 bits a weight: a scale for 32, or also a zero point for 64.

    The asymmetric ones are the prototype's, as `Int4WeightOnlyConfig` has no layout for a CPU.
    """
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig as Asymmetric
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

    def with_config(config):
        return lambda model: quantize_(model.model, config)

    def asymmetric(method):
        return with_config(Asymmetric(64, method, set_inductor_config=False))

    def symmetric(method):
        options = {"intx_choose_qparams_algorithm": method}
        return with_config(IntxWeightOnlyConfig(torch.int4, PerGroup(32), **options))

    return {
        "torchao_asymmetric": asymmetric("tinygemm"),
        "torchao_asymmetric_hqq": asymmetric("hqq"),
        "torchao_symmetric": symmetric("affine"),
        "torchao_symmetric_hqq": symmetric("hqq_scale_only"),
    }


@torch.no_grad()
def perplexity(device, settings):
    """In bf16 on the CPU. Each int4 method spends 4.5 bits a weight, and spares the head."""
    original, rows = _load("cpu", torch.bfloat16)
    methods = {"bf16": lambda model: None, "int8": _ours("int8"), "int4": _ours("int4", 32)}
    figures = {}
    for name, quantize in (methods | _torchao_int4()).items():
        quantize(model := copy.deepcopy(original))
        _unpack_once(model)
        losses = [model(row, labels=row).loss * (row.numel() - 1) for row in rows]
        figures[name] = (sum(losses) / sum(row.numel() - 1 for row in rows)).exp().item()
    return figures


def _unpack_once(model):
    """Give each layer the plain weight that it computes with, so that all share one matmul."""
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            weight = layer(torch.eye(layer.in_features, dtype=torch.bfloat16)).T.contiguous()
            layer.weight = torch.nn.Parameter(weight, requires_grad=False)


def decoding(device, settings):
    """Greedy `generate()` under `fuse()`, in fp32. A ratio is over the plain model's time."""
    plain, (text, *_) = _load(device, torch.float32)
    models = {"fp32": plain} | {
        kind: _ours(kind)(copy.deepcopy(plain)) for kind in ("int8", "int4")
    }
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    contenders = {
        name: fused(settings, functools.partial(model.generate, text[:, :PROMPT_TOKENS], **options))
        for name, model in models.items()
    }
    for call in contenders.values():
        for _ in range(WARM_UP_CALLS):
            call()
    times = timing.wall_ms(contenders, device, settings.rounds, 1, lambda step: None)
    ratios = {f"{kind}_ratio": times[kind] / times["fp32"] for kind in ("int8", "int4")}
    return {f"{name}_ms": ms for name, ms in times.items()} | ratios


QUANTIZED = {task.__name__: task for task in (perplexity, decoding)}
