"""Granite 3.1's mixture of experts in Paddle, built from a folder whose experts are packed."""

import json
from pathlib import Path
from types import SimpleNamespace

import paddle
from paddle import nn
from paddle.nn import functional

import paddle_qgemm as pq


class Block(nn.Layer):
    """Llama's block, with a multiplier on the attention scores and on each residual branch."""

    def __init__(self, checkpoint: pq.Checkpoint, name: str, config: SimpleNamespace) -> None:
        super().__init__()
        self.config = config
        self.plain = {
            key.removeprefix(f"{name}.").removesuffix(".weight"): tensor.astype("float32")
            for key, tensor in checkpoint.tensors.items()
            if key.startswith(f"{name}.")
        }
        # The layer has the checkpoint's name, so the converter finds what it records.
        self.block_sparse_moe = pq.QuantMoE(
            checkpoint[f"{name}.block_sparse_moe.input_linear.weight"],
            checkpoint[f"{name}.block_sparse_moe.output_linear.weight"],
        )

    def forward(self, x: paddle.Tensor, cos: paddle.Tensor, sin: paddle.Tensor) -> paddle.Tensor:
        config = self.config
        normed = rms_norm(x, self.plain["input_layernorm"], config)
        x = x + config.residual_multiplier * self.attend(normed, cos, sin)
        normed = rms_norm(x, self.plain["post_attention_layernorm"], config)
        router = self.project(normed, "block_sparse_moe.router.layer")
        logits, ids = router.topk(config.num_experts_per_tok)
        mixed = self.block_sparse_moe(normed, ids, functional.softmax(logits))
        return x + config.residual_multiplier * mixed

    def project(self, x: paddle.Tensor, name: str) -> paddle.Tensor:
        return paddle.matmul(x, self.plain[name], transpose_y=True)

    def attend(self, x: paddle.Tensor, cos: paddle.Tensor, sin: paddle.Tensor) -> paddle.Tensor:
        tokens, groups = len(x), self.config.num_key_value_heads
        q, k, v = (
            self.project(x, f"self_attn.{name}_proj")
            .reshape([tokens, groups, -1, cos.shape[1]])
            .transpose([1, 2, 0, 3])
            for name in "qkv"
        )
        scores = paddle.matmul(rotate(q, cos, sin), rotate(k, cos, sin), transpose_y=True)
        future = paddle.full([tokens, tokens], float("-inf")).triu(1)
        heads = functional.softmax(scores * self.config.attention_multiplier + future) @ v
        return self.project(heads.transpose([2, 0, 1, 3]).reshape([tokens, -1]), "self_attn.o_proj")


class Granite(nn.Layer):
    """Maps one sequence of token ids to its last hidden states. It keeps no KV cache."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        checkpoint = pq.load(folder)
        self.config = config = SimpleNamespace(**json.loads((folder / "config.json").read_text()))
        self.embedding = checkpoint.tensors["model.embed_tokens.weight"].astype("float32")
        self.norm = checkpoint.tensors["model.norm.weight"].astype("float32")
        names = (f"model.layers.{index}" for index in range(config.num_hidden_layers))
        self.model = nn.LayerDict(
            {"layers": nn.LayerList(Block(checkpoint, name, config) for name in names)}
        )

    def forward(self, ids: list[int]) -> paddle.Tensor:
        config = self.config
        size = config.hidden_size // config.num_attention_heads
        rates = config.rope_theta ** -(paddle.arange(0, size, 2, "float32") / size)
        angles = paddle.arange(len(ids), dtype="float32").outer(rates).tile([1, 2])
        x = self.embedding[paddle.to_tensor(ids)] * config.embedding_multiplier
        for block in self.model.layers:
            x = block(x, angles.cos(), angles.sin())
        return rms_norm(x, self.norm, config)

    def logits(self, hidden: paddle.Tensor) -> paddle.Tensor:
        return paddle.matmul(hidden, self.embedding, transpose_y=True) / self.config.logits_scaling


def rms_norm(x: paddle.Tensor, weight: paddle.Tensor, config: SimpleNamespace) -> paddle.Tensor:
    return x * (x.square().mean(-1, keepdim=True) + config.rms_norm_eps).rsqrt() * weight


def rotate(x: paddle.Tensor, cos: paddle.Tensor, sin: paddle.Tensor) -> paddle.Tensor:
    first, second = x.chunk(2, axis=-1)
    return x * cos + paddle.concat([-second, first], axis=-1) * sin
