"""flash-linear-attention's layers with their default options: a training step, and a step of decoding."""

from functools import partial

import torch
from fla import layers, modules

from callers import BF16, leaf, tensor, train

WIDTH, TOKENS = 2048, 1024
LAYERS = """ABCAttention BasedLinearAttention Comba DeltaNet ForgettingAttention GatedDeltaNet
    GatedDeltaProduct GatedLinearAttention GatedSlotAttention HGRNAttention KimiDeltaAttention MesaNet
    MultiScaleRetention PaTHAttention RWKV6Attention RWKV7Attention"""


NEEDED = {"RWKV7Attention": {"num_hidden_layers": 2}, "DeltaNet": {"num_heads": 16}}


def step(name):
    more = NEEDED.get(name, {})
    layer = getattr(layers, name)(hidden_size=WIDTH, layer_idx=0, **more).to(BF16)
    train(layer, leaf(1, TOKENS, WIDTH))
    with torch.no_grad():
        layer.eval()(tensor(16, 1, WIDTH))


def calls():
    for name in LAYERS.split():
        yield name, partial(step, name)
    yield "MLP", partial(train, modules.GatedMLP(WIDTH).to(BF16), leaf(1, TOKENS, WIDTH))
    yield (
        "loss",
        partial(train, modules.FusedCrossEntropyLoss(), leaf(256, 32000), tensor(256, dtype=torch.long)),
    )
