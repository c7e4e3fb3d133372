"""Quantized models in transformers and PEFT: saved, loaded, resized, fine-tuned and merged."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import ruda_fusion
from ruda_fusion import quantize
from tests.quantization.test_models import swapped

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings(
    "ignore:quantize left", "ignore:a quantized layer's weight was changed", "ignore:fan_in_fan_out"
)

SLOW = pytest.mark.exhaustive
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 64,
    "pad_token_id": 0,
}
# The class of each model, and what its configuration needs besides.
FAMILIES = {
    "llama": ("LlamaForCausalLM", {}),
    "tied": ("LlamaForCausalLM", {"tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", {"bos_token_id": 1, "eos_token_id": 1}),
    "bert": ("BertForSequenceClassification", {}),
    "t5": ("T5ForConditionalGeneration", {"d_ff": 64, "d_kv": 16, "decoder_start_token_id": 0}),
    "neox": ("GPTNeoXForCausalLM", {}),
    "falcon": ("FalconForCausalLM", {}),
    "mixtral": ("MixtralForCausalLM", {"num_local_experts": 2}),
    "vit": ("ViTForImageClassification", {"image_size": 16, "patch_size": 8}),
    "siglip": ("SiglipVisionModel", {"image_size": 16, "patch_size": 8}),
}
OTHERS = [pytest.param(name, marks=SLOW) for name in list(FAMILIES)[3:]]
IDS = torch.arange(2, 14).view(2, 6)


def tiny(family):
    name, more = FAMILIES[family]
    kind = getattr(transformers, name)
    return kind(kind.config_class(**SIZES | more)).eval()


@torch.no_grad()
def outputs(model):
    if model.main_input_name == "pixel_values":
        return model(torch.linspace(-1, 1, 768).view(1, 3, 16, 16))[0]
    more = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return model(input_ids=IDS, **more)[0]


def check_loads(model, folder, **options):
    loaded, info = type(model).from_pretrained(folder, output_loading_info=True, **options)
    assert swapped(loaded) == swapped(model)
    assert torch.equal(outputs(loaded), outputs(model))
    return loaded, info


@pytest.mark.parametrize("family", ["llama", "tied", "gpt2", *OTHERS])
def test_a_saved_model_loads_and_saves_again(family, tmp_path):
    model = quantize(tiny(family), "int4")
    assert swapped(model)
    model.save_pretrained(tmp_path, max_shard_size=2000)
    loaded, info = check_loads(model, tmp_path)
    assert not any(info.values())
    loaded.save_pretrained(tmp_path / "again")
    check_loads(model, tmp_path / "again", device_map="cpu")
    assert torch.equal(outputs(copy.deepcopy(loaded).float()), outputs(model))


@pytest.mark.parametrize("family", ["tied", "gpt2", *OTHERS])
def test_a_plain_checkpoint_is_quantized_as_it_loads(family, tmp_path):
    model = tiny(family)
    model.save_pretrained(tmp_path)
    config = {"quant_method": "ruda_fusion", "kind": "int4", "block": 16}
    loaded, _ = check_loads(quantize(model, "int4", 16), tmp_path, quantization_config=config)
    loaded.save_pretrained(tmp_path / "quantized")
    check_loads(model, tmp_path / "quantized")


def test_it_loads_in_another_type_or_without_its_head(tmp_path):
    model = quantize(tiny("llama"), "int8")
    model.save_pretrained(tmp_path)
    body = transformers.AutoModel.from_pretrained(tmp_path)
    assert swapped(body) and torch.equal(outputs(body), outputs(model.model))
    narrow = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert torch.equal(narrow.lm_head.weight, model.lm_head.weight.bfloat16())


@pytest.mark.parametrize("family", ["tied", pytest.param("vit", marks=SLOW)])
@pytest.mark.parametrize("has_markers", [True, False])
def test_a_model_whose_config_does_not_tell(family, has_markers, tmp_path):
    """Quantizing its layers one by one, even a tied head, leaves no note on the model."""
    model = tiny(family)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            quantize(layer, "int8")
    model.save_pretrained(tmp_path)
    if has_markers:
        with pytest.raises(RuntimeError, match="mismatch"):
            type(model).from_pretrained(tmp_path)
    else:
        file = tmp_path / "model.safetensors"
        state = {key: x.clone() for key, x in load_file(file).items() if x.dtype != torch.uint8}
        save_file(state, file)
    check_loads(model, tmp_path, quantization_config={"quant_method": "ruda_fusion"})


@pytest.mark.parametrize(
    ("lost", "message"), [(".scales", "lacks its scales"), ("lm_head.weight.", "mismatch")]
)
def test_a_damaged_checkpoint_is_refused(lost, message, tmp_path):
    quantize(tiny("llama"), "int4").save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file({key: x.clone() for key, x in load_file(file).items() if lost not in key}, file)
    with pytest.raises((ValueError, RuntimeError), match=message):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_plain_weight_of_another_shape_is_refused(tmp_path):
    """It would broadcast, so nothing would fail later."""
    quantize(tiny("llama"), "int4").save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    state = {key: x.clone() for key, x in load_file(file).items()}
    save_file(state | {"model.norm.weight": torch.ones(1)}, file)
    with pytest.raises((ValueError, RuntimeError), match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("family", ["llama", "tied", "gpt2"])
def test_resizing_the_vocabulary(family, tmp_path):
    model = quantize(tiny(family), "int8")
    before = outputs(model)
    model.tie_weights()
    model.resize_token_embeddings(70, mean_resizing=False)
    assert outputs(model).shape[-1] == 70
    torch.testing.assert_close(outputs(model)[..., :64], before)
    is_tied = model.lm_head.weight is model.get_input_embeddings().weight
    assert is_tied == (family != "llama")
    model.save_pretrained(tmp_path)
    check_loads(model, tmp_path)


def fine_tuned(model, steps=3, rate=1e-2, ids=IDS, **options):
    options = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options
    tuned = peft.get_peft_model(model, peft.LoraConfig(**options))
    optimizer = torch.optim.Adam([p for p in tuned.parameters() if p.requires_grad], rate)
    losses = []
    for _ in range(steps):
        losses.append(tuned(input_ids=ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0]
    return tuned


@pytest.mark.parametrize(
    ("family", "options", "is_safe"),
    [
        ("tied", {}, False),
        ("gpt2", {}, True),
        ("llama", {"use_dora": True, "target_modules": ["q_proj", "up_proj"]}, False),
        ("llama", {"modules_to_save": ["lm_head"], "target_modules": ["v_proj"]}, False),
    ],
    ids=["lora", "transposed", "dora", "head"],
)
def test_an_adapter_trains_as_on_plain_layers_and_merges(family, options, is_safe, tmp_path):
    model = quantize(tiny(family), "int4")
    before, plain = outputs(model), copy.deepcopy(model).dequantize()
    assert not swapped(plain)
    results = []
    for own in (plain, model):
        torch.manual_seed(0)
        results.append(outputs(tuned := fine_tuned(own, **options)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    with tuned.disable_adapter():
        assert torch.equal(outputs(tuned), before)

    merged = tuned.merge_and_unload(safe_merge=is_safe)
    torch.testing.assert_close(outputs(merged), results[1])
    merged.save_pretrained(tmp_path / "merged")
    config = json.loads((tmp_path / "merged/config.json").read_text())
    assert ("quantization_config" in config) == bool(swapped(merged)) == bool(options)
    check_loads(merged, tmp_path / "merged")
    quantize(merged, "int8").save_pretrained(tmp_path / "again")
    check_loads(merged, tmp_path / "again")


def test_an_adapter_is_saved_and_loaded_apart_from_its_model(tmp_path):
    model = quantize(tiny("llama").bfloat16(), "int8")
    model.save_pretrained(tmp_path / "model")
    tuned = fine_tuned(model, modules_to_save=["lm_head"])
    tuned.save_pretrained(tmp_path / "adapter")
    base = type(model).from_pretrained(tmp_path / "model")
    base.model.rotary_emb.bfloat16()
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert torch.equal(outputs(loaded), outputs(tuned))


def test_adapters_that_are_there_already_stay_trainable():
    tuned = fine_tuned(tiny("llama"), target_modules=["v_proj"], modules_to_save=["lm_head"])
    trained = [p for p in tuned.parameters() if p.requires_grad]
    assert any(name.endswith("v_proj.base_layer") for name in swapped(quantize(tuned, "int8")))
    assert [p for p in tuned.parameters() if p.requires_grad] == trained


@SLOW
def test_fine_tuning_in_a_context_gives_the_same():
    results = []
    for enabled in (False, True):
        torch.manual_seed(0)
        model = quantize(tiny("llama"), "int4")
        with ruda_fusion.fuse(enabled=enabled, backend="numpy"):
            results.append(outputs(fine_tuned(model).merge_and_unload()))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


@SLOW
def test_loading_fails_without_the_import_and_works_after_it(python, tmp_path):
    quantize(tiny("llama"), "int8").save_pretrained(tmp_path)
    code = f"""
        import pytest, transformers
        with pytest.raises(RuntimeError, match="mismatch"):
            transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})
        import ruda_fusion
        print(transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r}).lm_head)
    """
    assert "Quantized(int8" in python(code)


@SLOW
def test_quantizing_imports_neither_library(python):
    code = """
        import sys, torch, ruda_fusion
        ruda_fusion.quantize(torch.nn.Linear(8, 8), "int4")
        print({"transformers", "peft"} & sys.modules.keys())
    """
    assert python(code) == "set()"


@SLOW
@pytest.mark.pretrained
@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_smollm2_is_saved_loaded_in_a_new_process_tuned_and_merged(kind, python, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    quantize(model, kind).save_pretrained(tmp_path)
    python(f"""
        import ruda_fusion, torch, transformers
        model = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})
        torch.save(model(torch.tensor({IDS.tolist()})).logits, {str(tmp_path / "logits.pt")!r})
    """)
    before = outputs(model)
    assert torch.equal(torch.load(tmp_path / "logits.pt"), before)

    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert len(swapped(loaded)) == 210
    tuned = fine_tuned(loaded, rate=1e-3, target_modules=["q_proj", "v_proj"])
    after = outputs(tuned)
    assert (after - before).abs().max() > 0.5
    with tuned.disable_adapter():
        assert torch.equal(outputs(tuned), before)
    # In fp32 this model's logits move by 0.003 with the mere order of its sums.
    after = outputs(tuned.double())
    merged = outputs(tuned.merge_and_unload())
    torch.testing.assert_close(merged, after, rtol=1e-4, atol=1e-4)
