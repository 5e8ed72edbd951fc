"""The temporaries of one large update on the CPU, beside the peers'. It needs Linux."""

import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
import data
from markdown_tables import print_head, print_row
from peak_memory import PeakMemory
from processes import in_a_new_process
from report import PEERS, print_list
from table import row_named
from timing import prepare_process

# Below this, a rise is the allocator's own doing.
NOISE_MIB = 1


def bfloat16_logits(*shape):
    return tuple(logits.bfloat16() for logits in data.vectors(*shape))


# Each metric is built as in a row of the speed tables, and gets this batch, or else that row's own.
CASES = [
    ("KLDivergence, 256 x 1,000", "256 x 128,000, bfloat16", partial(bfloat16_logits, 256, 128_000)),
    ("Entropy, 256 x 1,000", "256 x 32,000", partial(data.vectors, 256, 32_000)),
    ("Perplexity, 512 x 50,257", "", None),
    ("MeanSquaredError, 65,536", "4,000,000", partial(data.values, 4_000_000)),
    ("MeanAbsoluteError, 8 x 3 x 256 x 256", "8 x 3 x 512 x 512", partial(data.values, 8, 3, 512, 512)),
    ("R2Score, 65,536", "4,000,000", partial(data.values, 4_000_000)),
    ("CosineSimilarity, 256 x 768", "8,192 x 768", partial(data.vectors, 8192, 768)),
    ("PSNR, 8 x 3 x 256 x 256", "8 x 3 x 512 x 512", partial(data.images, 8, 3, 512, 512)),
    ("SSIM, 4 x 3 x 256 x 256", "", None),
    ("Average, 256 x 768", "8,192 x 768", lambda: data.vectors(8192, 768)[0]),
    ("TopKCategoricalAccuracy, top 5, 256 x 1,000", "8,192 x 1,000", partial(data.scores, 8192, 1000)),
    ("Recall, binary masks, 8 x 512 x 512", "", None),
    ("ConfusionMatrix, 8 x 21 x 512 x 512", "", None),
]


def rise_mib(use, batch):
    """`compute` is included, since some peers keep the batch and do all their work there."""
    arguments = use.arguments(batch)
    # The first time loads Numba and the kernels.
    use.update(*arguments)
    use.compute()
    use.reset()
    memory = PeakMemory()
    use.update(*arguments)
    use.compute()
    return memory.rise_mib()


def measure(case, position):
    title, _, draw = CASES[case]
    row = row_named(title)
    return rise_mib(row.uses[position], (draw or row.batch)())


def main():
    prepare_process()
    print("The rise of peak memory during one update and `compute`:")
    print_head("Work", *(f"{name}, MiB" for name in ("instep", *PEERS)))
    too_much = []
    for case, (title, work, _) in enumerate(CASES):
        row = row_named(title)
        rises = {use.library: in_a_new_process(measure, case, at) for at, use in enumerate(row.uses)}
        label = f"{row.metric}, {work or row.work}"
        print_row(label, *(f"{rises[name]:,.1f}" if name in rises else "" for name in ("instep", *PEERS)))
        if rises.pop("instep") > 2 * max(min(rises.values()), NOISE_MIB):
            too_much.append(label)
    print_list(f"Over twice the leanest peer's, which counts as at least {NOISE_MIB} MiB", too_much)


if __name__ == "__main__":
    main()
