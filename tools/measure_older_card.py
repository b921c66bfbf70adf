"""An older card's rows for the benchmarks page, by proxy. On a GPU:

    NINJALESS_AS_ARCH=80 python -m tools.measure_older_card

It prints attention's rows, and then an int4 layer's.
"""

import functools

from torch.nn.attention import SDPBackend

import ninjaless
from ninjaless.attention import dense_attention
from ninjaless.attention.patterns.sliding_tile import SlidingTiles
from ninjaless.bench import attention, dense, quant, timing
from ninjaless.runtime.device import gpu_of

TOKENS, HEADS, HEAD_DIMS = 16384, 8, (64, 128)
TILES = SlidingTiles(canvas=(18, 48, 40), tile=(6, 8, 8), windows=((3, 3, 3),), text_length=0)
LAYER, ROWS = (8192, 8192), (1, 16, 32, 33, 64, 96, 128, 192, 256, 257)


def attention_shares(dim, training, device):
    """Our dense kernel's rate as a share of FlashAttention-2's, and sliding tiles' as a share of our dense kernel's."""

    def rate(function, shape, pairs):
        call = attention.Workload(training).call(function, attention.random_inputs(shape, device))
        return pairs / timing.milliseconds(call, device)

    ours, peer = (
        rate(function, (1, TOKENS, HEADS, dim), TOKENS**2)
        for function in (dense_attention, dense.sdpa(SDPBackend.FLASH_ATTENTION))
    )
    pairs = TILES.video_length * TILES.volume
    return ours / peer, rate(attention.sliding_tiles(TILES), (1, HEADS, TILES.video_length, dim), pairs) / ours


def layer_microseconds(rows, device):
    trial = quant.layer_trial("int4", None, LAYER, rows, device)
    return 1e3 * trial.clock(trial.ours, device)


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main(device):
    card = f"sm_{gpu_of(device).arch}"
    for dim in HEAD_DIMS:
        forward, training = (attention_shares(dim, training, device) for training in (False, True))
        print_row(card, dim, *(f"{share:.2f}" for pair in zip(forward, training, strict=True) for share in pair))
    timed = functools.partial(layer_microseconds, device=device)
    print_row(f"As {card}", *(round(timed(rows)) for rows in ROWS))
    with ninjaless.force_path("triton"):
        print_row(f"As {card}, forced to `triton`", *(round(timed(rows)) for rows in ROWS))


if __name__ == "__main__":
    main(timing.default_device())
