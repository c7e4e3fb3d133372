"""Small diffusers pipelines with their schedulers, at a resolution that changes."""

import pytest
import torch

from tests.compare import check_against_eager

diffusers = pytest.importorskip("diffusers")

BLOCKS = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
SCHEDULERS = [
    "DDIMScheduler",
    "EulerDiscreteScheduler",
    "DPMSolverMultistepScheduler",
    "DDPMScheduler",
]


def make_vae():
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        **BLOCKS,
    ).eval()


def make_scheduler(name):
    """Mild noise: at the default the first step multiplies every rounding error by 157."""
    return getattr(diffusers, name)(beta_end=0.002)


def check(run):
    stats = check_against_eager(torch.no_grad()(run), "numpy", tolerance=1e-4, replay=False)
    assert stats.fused_ops > 5 * stats.eager_ops, str(stats)


@pytest.mark.exhaustive
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_unet_and_vae(scheduler):
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
        sample_size=8,
        **BLOCKS,
    ).eval()
    parts = dict.fromkeys(("text_encoder", "tokenizer", "safety_checker", "feature_extractor"))
    pipeline = diffusers.StableDiffusionPipeline(
        vae=make_vae(),
        unet=unet,
        scheduler=make_scheduler(scheduler),
        requires_safety_checker=False,
        **parts,
    )
    pipeline.set_progress_bar_config(disable=True)
    wanted, unwanted = torch.randn(2, 1, 5, 8)
    options = {"prompt_embeds": wanted, "negative_prompt_embeds": unwanted, "output_type": "pt"}

    def run():
        sizes = [(16, 16), (24, 16), (32, 40)]
        return [
            pipeline(height=h, width=w, num_inference_steps=3, **options).images for h, w in sizes
        ]

    check(run)


def test_dit():
    torch.manual_seed(0)
    transformer = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=8, out_channels=8, num_layers=2, sample_size=8
    ).eval()
    pipeline = diffusers.DiTPipeline(transformer, make_vae(), make_scheduler("DDIMScheduler"))
    pipeline.set_progress_bar_config(disable=True)

    def draw(size):
        transformer.register_to_config(sample_size=size)
        return pipeline([1, 7], num_inference_steps=3, output_type="np").images

    check(lambda: [draw(size) for size in (8, 12, 6)])


def test_vae_round_trip():
    torch.manual_seed(0)
    vae = make_vae()
    images = [torch.randn(1, 3, *size) for size in ((16, 16), (18, 26), (40, 12))]
    check(lambda: [vae(image, sample_posterior=True).sample for image in images])
