"""A block computes its model's formula with no word from the user, or is refused by name."""

import copy
import json
import pickle
from dataclasses import replace

import numpy as np
import paddle
import pytest
from checkpoints import EXPERTS, contents, convert, write_source
from paddle import nn

import paddle_qgemm as pq
from paddle_qgemm.storage.destination import open_destination
from paddle_qgemm.storage.formula import Formula, formula_of
from paddle_qgemm.storage.manifest import read_manifest
from paddle_qgemm.storage.parts import read_parts, write_part
from support.layer_cases import relative_error, routing

E, H, INNER = 2, 128, 192
GATE_UP, DOWN = f"{EXPERTS}.gate_up_proj.weight", f"{EXPERTS}.down_proj.weight"
# Rounding the weights, the tokens and the activation to FP8 costs about 2.7% each.
TOLERANCE = 0.08
GATED = {
    "swiglu": lambda g, u: g / (1 + np.exp(-g)) * u,
    "swiglu_oai": lambda g, u: g / (1 + np.exp(-1.702 * g)) * (u + 1),
    "geglu_tanh": lambda g, u: g / 2 * (1 + np.tanh(0.7978846 * (g + 0.044715 * g**3))) * u,
}


class Case:
    """One layer of listed experts, converted beside this config."""

    def __init__(self, rng, tmp_path, config, *options, biases=(), format="fp8"):
        shapes = {"gate": (INNER, H), "up": (INNER, H), "down": (H, INNER)}
        self.weights = {r: rng.standard_normal((E, *s), np.float32) / 16 for r, s in shapes.items()}
        self.biases = {r: rng.standard_normal((E, shapes[r][0]), np.float32) for r in biases}
        tensors = {
            f"{EXPERTS}.{e}.{role}_proj.{kind}": stack[e]
            for kind, stacks in {"weight": self.weights, "bias": self.biases}.items()
            for role, stack in stacks.items()
            for e in range(E)
        }
        source = write_source(tmp_path / "source", tensors, {"hidden_size": H} | config)
        self.folder = tmp_path / "out"
        convert(source, self.folder, "--format", format, *options)
        self.inputs = rng.standard_normal((16, H), np.float32), *routing(rng, 16, E, 2)

    def expected(self, activation="swiglu", limit=None):
        (x, ids, weights), limit = self.inputs, limit or np.inf

        def project(role, rows):
            bias = self.biases[role][ids] if role in self.biases else 0
            return np.einsum("tjnk,tjk->tjn", self.weights[role][ids], rows) + bias

        gate, up = (project(role, x[:, None]) for role in ("gate", "up"))
        hidden = GATED[activation](np.minimum(gate, limit), np.clip(up, -limit, limit))
        return np.einsum("tjh,tj->th", project("down", hidden), weights)

    def run(self, block):
        return block(*map(paddle.to_tensor, self.inputs)).numpy()

    def error(self, block, *formula):
        return relative_error(self.run(block), self.expected(*formula))

    def block(self, loaded=None, **options):
        loaded = loaded or pq.load(self.folder)
        return pq.QuantMoE(loaded[GATE_UP], loaded[DOWN], **options)

    def filled(self, **options):
        block = layer = pq.QuantMoE.empty((E, H, INNER), "fp8", **options)
        for name in reversed(EXPERTS.split(".")):
            layer = nn.LayerDict({name: layer})
        pq.load_model(layer, self.folder)
        return block


def as_an_earlier_release(folder):
    """Write the folder's files again, with no formula in their entries."""
    manifest = read_manifest(folder)
    parts = read_parts(folder, manifest)
    with open_destination(folder, None, True, "force") as destination:
        for file, part in zip(manifest.files, parts, strict=True):
            weights = {}
            for name, entry in part.entries.items():
                arrays = {key: array.read() for key, array in part.arrays[name].items()}
                weights[name] = replace(entry, formula=None), arrays
            with destination.create(file) as path:
                write_part(path, weights, {name: t.read() for name, t in part.tensors.items()})
        destination.commit(manifest)


def every_age(test):
    return pytest.mark.parametrize("is_earlier", [False, True], ids=["today", "earlier"])(test)


@every_age
@pytest.mark.parametrize(
    ("config", "formula"),
    [
        ({"swiglu_limit": 0.5}, ("swiglu", 0.5)),
        ({"hidden_act": "gelu"}, ("geglu_tanh",)),
        ({"activation_function": "gelu_new"}, ("geglu_tanh",)),
        ({"text_config": {"hidden_activation": "gelu_pytorch_tanh"}}, ("geglu_tanh",)),
        ({"swiglu_alpha": float(np.float32(1.702)), "hidden_act": "silu"}, ("swiglu_oai",)),
    ],
    ids=str,
)
def test_a_block_has_the_formula_of_its_config(rng, tmp_path, config, formula, is_earlier):
    case = Case(rng, tmp_path, config)
    if is_earlier:
        as_an_earlier_release(case.folder)
    else:
        (case.folder / "config.json").unlink()
    for block in case.block(), case.filled():
        assert case.error(block, *formula) < TOLERANCE < case.error(block) / 1.5


@pytest.mark.host
@pytest.mark.parametrize(
    ("config", "name", "formula"),
    [
        ({}, GATE_UP, Formula()),
        ({"hidden_act": "SiLU", "swiglu_limit": 0}, GATE_UP, Formula("swiglu")),
        ({"ffn_config": {"ffn_act_fn": {"name": "gelu"}}}, GATE_UP, Formula("geglu_tanh")),
        (
            {"thinker_config": {"text_config": {"hidden_act": "gelu"}}, "talker_config": {}},
            "thinker.model.layers.0.experts.w2",
            Formula("geglu_tanh"),
        ),
        ({"moe_router_logit_softcapping": 9, "clip_qkv": 8, "swiglu_beta": 1}, GATE_UP, Formula()),
        ({"model_type": "grok-1"}, GATE_UP, Formula("geglu_tanh")),
        ({"swiglu_limits": [0, 7], "swiglu_limits_shared": [9, 9]}, "layers.0.moe.w2", Formula()),
        ({"swiglu_limits": [0, 7]}, "layers.1.moe.w2", Formula(limit=7)),
        ({"zero_expert_num": 2, "zero_expert_type": "zero"}, GATE_UP, Formula()),
        (
            {"hidden_act": "silu", "vision_config": {"hidden_act": "gelu"}},
            "visual.blocks.0.experts.w2",
            Formula("geglu_tanh"),
        ),
    ],
)
def test_what_a_config_says(config, name, formula):
    assert formula_of(config, name) == formula


@every_age
@pytest.mark.parametrize("format", ["fp8", "block_fp8"])  # the second pads I, and so the bias
def test_a_block_has_its_experts_biases(rng, tmp_path, format, is_earlier):
    case = Case(rng, tmp_path, {}, biases=("gate", "up", "down"), format=format)
    if is_earlier:
        as_an_earlier_release(case.folder)
    assert case.error(case.block(pq.load(case.folder, include=[GATE_UP, DOWN]))) < TOLERANCE
    assert case.error(case.filled()) < TOLERANCE


def test_the_ranks_add_each_bias_once(rng, tmp_path):
    ranks = "--tensor-parallel", 3, "--expert-parallel", 2  # a third of them get only zeros
    case = Case(rng, tmp_path, {"swiglu_limit": 1}, *ranks, biases=("gate", "up", "down"))
    total = 0
    for own in (pq.load(case.folder, rank=rank) for rank in range(6)):
        total += case.run(case.block(own, first_expert=own[DOWN].shard.experts.start))
    assert relative_error(total, case.expected("swiglu", 1)) < TOLERANCE


@pytest.mark.parametrize("cut", ["--tensor-parallel", "--expert-parallel"])
def test_the_weights_of_two_ranks_make_no_block(rng, tmp_path, cut):
    tensors = {
        f"{EXPERTS}.{e}.{role}_proj.weight": rng.standard_normal((256, 256), np.float32)
        for role in ("gate", "up", "down")
        for e in range(E)
    }
    source = write_source(tmp_path / "source", tensors, {"hidden_size": 256})
    convert(source, tmp_path / "out", "--format", "fp8", cut, 2)
    first, second = (pq.load(tmp_path / "out", rank=rank) for rank in range(2))
    with pytest.raises(ValueError, match="shards of two ranks"):
        pq.QuantMoE(first[GATE_UP], second[DOWN])


def test_a_shard_takes_no_ids_until_it_is_told_where_they_start(rng, tmp_path):
    case = Case(rng, tmp_path, {}, "--expert-parallel", 2)
    block, loaded = (
        case.block(pq.load(case.folder, rank=1)),
        pq.QuantMoE.empty((1, H, INNER), "fp8"),
    )
    pq.save_model(block, tmp_path / "saved")
    pq.load_model(loaded, tmp_path / "saved")
    for each in block, loaded:
        with pytest.raises(ValueError, match=r"first_expert=down\.shard\.experts\.start"):
            case.run(each)
    x = case.inputs[0]
    case.inputs = x, np.ones((len(x), 1), np.int32), np.ones((len(x), 1), np.float32)
    rows = block.masked(paddle.to_tensor(x[None]), paddle.to_tensor([len(x)], "int32"))
    assert relative_error(rows[0].astype("float32").numpy(), case.expected()) < TOLERANCE


def test_a_bias_that_only_some_parts_have_is_refused(rng, tmp_path):
    case = Case(rng, tmp_path, {}, biases=["up"])
    with pytest.raises(ValueError, match="has a bias on gate_up"):
        case.block()
    whole = np.hstack([np.zeros_like(case.biases["up"]), case.biases["up"]])
    assert case.error(case.block(gate_up_bias=paddle.to_tensor(whole))) < TOLERANCE


def test_an_argument_overrides_only_what_it_names(rng, tmp_path):
    case = Case(rng, tmp_path, {"hidden_act": "gelu", "swiglu_limit": 0.5}, biases=["down"])
    usual = Formula("geglu_tanh", 0.5, ("down",))
    for options in {"activation": "swiglu"}, {"limit": None}, {"limit": 2}:
        assert case.block(**options).formula == replace(usual, **options)
        assert case.filled(**options).formula == replace(usual, **options)
    assert case.block(down_bias=None).formula == replace(usual, biases=())


@every_age
@pytest.mark.parametrize(
    ("config", "words", "override"),
    [
        ({"hidden_act": "relu2"}, "hidden_act is 'relu2'", {"activation": "swiglu"}),
        ({"swiglu_alpha": 1.5}, "swiglu_alpha is 1.5", {"activation": "swiglu"}),
        ({"mlp_gate_softcap": 4.0}, "mlp_gate_softcap of 4.0", {"activation": "swiglu"}),
        ({"swiglu_beta": 0.5}, "swiglu_beta of 0.5", {"activation": "swiglu"}),
        ({"model_type": "muse_spark"}, "normalizes each expert's output", {"routing": "plain"}),
        ({"swiglu_limits": [2]}, "clamps the gate after SiLU", {"limit": None}),
        ({"zero_expert_num": 2}, "2 identity experts", {"routing": "plain"}),
        ({"model_type": "llama4_text"}, "multiply an expert's input", {"routing": "plain"}),
    ],
)
def test_a_formula_that_we_lack_is_refused_by_name(
    rng, tmp_path, config, words, override, is_earlier
):
    case = Case(rng, tmp_path, config)
    if is_earlier:
        as_an_earlier_release(case.folder)
    for build in case.block, case.filled:
        with pytest.raises(ValueError, match=f"{words}.*{next(iter(override))}="):
            build(**{"limit": 9, "routing": "plain"} if "activation" in override else {})
        assert case.error(build(**override)) < TOLERANCE


def test_an_earlier_folder_with_a_broken_config_opens_but_builds_no_block(rng, tmp_path):
    case = Case(rng, tmp_path, {})
    as_an_earlier_release(case.folder)
    (case.folder / "config.json").write_text("{")
    loaded = pq.load(case.folder)
    with pytest.raises(ValueError, match="not valid JSON"):
        case.block(loaded)


def test_an_earlier_folder_whose_gate_and_up_were_never_parted_is_refused(rng, tmp_path):
    case = Case(rng, tmp_path, {})
    bias = {f"{EXPERTS}.gate_up_proj_bias": np.ones((E, 2 * INNER), np.float32)}
    pq.save(pq.load(case.folder) | bias, case.folder, force=True)
    as_an_earlier_release(case.folder)
    (case.folder / "config.json").write_text(json.dumps({"model_type": "gpt_oss_puzzle"}))
    with pytest.raises(ValueError, match="convert its source again"):
        case.block(activation="swiglu_oai")


def replaced(loaded, *names):
    for name in names:
        loaded[name] = pq.pack_weight(loaded[name].dequantize(), "fp8")
    return loaded


@pytest.mark.parametrize(
    "change",
    [
        dict,
        copy.deepcopy,
        # Paddle cannot unpickle a tensor of the plug-in device.
        pytest.param(
            lambda loaded: pickle.loads(pickle.dumps(dict(loaded))), marks=pytest.mark.cpu
        ),
        lambda loaded: replaced(loaded, GATE_UP),
        lambda loaded: replaced(loaded, GATE_UP, DOWN),
        lambda loaded: replaced(dict(loaded), GATE_UP),
    ],
)
def test_the_formula_survives_copies_and_saving(rng, tmp_path, change):
    case = Case(rng, tmp_path, {"hidden_act": "gelu", "swiglu_limit": 0.5}, biases=["down"])
    pq.save(change(pq.load(case.folder)), tmp_path / "saved")
    convert(tmp_path / "saved", tmp_path / "again", "--format", "fp8")
    for folder in "saved", "again":
        assert case.error(case.block(pq.load(tmp_path / folder)), "geglu_tanh", 0.5) < TOLERANCE


def test_a_layers_weights_keep_its_formula_and_two_formulas_do_not_mix(rng, tmp_path):
    case = Case(rng, tmp_path, {"hidden_act": "gelu"}, biases=["down"])
    block = case.block(limit=0.5)
    assert (
        case.error(pq.QuantMoE(block.gate_up.weight, block.down.weight), "geglu_tanh", 0.5)
        < TOLERANCE
    )
    with pytest.raises(ValueError, match="differ in their limit"):
        pq.QuantMoE(block.gate_up.weight, pq.load(case.folder)[DOWN])


def test_new_weights_do_not_take_the_formula_of_a_config_that_lay_there(rng, tmp_path):
    case = Case(rng, tmp_path, {"hidden_act": "gelu"})
    pq.save(replaced(dict(pq.load(case.folder)), GATE_UP, DOWN), case.folder, force=True)
    assert case.block().formula == Formula("swiglu")


@pytest.mark.parametrize(
    "part",
    [
        lambda folder: pq.load(folder, include=GATE_UP),
        lambda folder: dict(pq.load(folder, exclude=DOWN)),
        lambda folder: pq.load(folder, include="*.bias").tensors,
        lambda folder: replaced(pq.load(folder, include=GATE_UP), GATE_UP),
        # Paddle cannot unpickle a tensor of the plug-in device.
        pytest.param(
            lambda folder: pickle.loads(pickle.dumps(pq.load(folder, include=GATE_UP))),
            marks=pytest.mark.cpu,
        ),
    ],
)
def test_a_part_never_replaces_its_folder(rng, tmp_path, part):
    folder = Case(rng, tmp_path, {}, biases=["down"]).folder
    weights, folder = part(folder), folder.rename(tmp_path / "moved")
    before = contents(folder)
    with pytest.raises(ValueError, match="would erase"):
        pq.save(weights, folder, force=True)
    assert contents(folder) == before
    pq.save(weights, tmp_path / "part")
    pq.save(weights, tmp_path / "part", force=True)


def test_a_model_that_holds_a_part_never_replaces_its_folder(rng, tmp_path):
    case = Case(rng, tmp_path, {}, "--expert-parallel", 2)
    with pytest.raises(ValueError, match="would erase the others"):
        pq.save_model(case.block(pq.load(case.folder, rank=1)), case.folder, force=True)
    weight, folder = pq.pack_weight(rng.standard_normal((8, 8)), "fp8"), tmp_path / "saved"
    pq.save_model(nn.Sequential(pq.QuantLinear(weight), nn.LayerNorm(8)), folder)
    pq.load_model(part := nn.Sequential(nn.Linear(8, 8, bias_attr=False)), folder, exclude="1")
    with pytest.raises(ValueError, match=r"would erase 1\.bias"):
        pq.save_model(part, folder, force=True)


def test_parts_that_make_up_the_whole_and_a_deletion_are_saved(rng, tmp_path):
    folder = Case(rng, tmp_path, {}).folder
    pq.save(pq.load(folder, include=GATE_UP) | pq.load(folder, include=DOWN), folder, force=True)
    loaded = pq.load(folder)
    del loaded[DOWN]
    pq.save(loaded, folder, force=True)
    assert list(pq.load(folder)) == [GATE_UP]
