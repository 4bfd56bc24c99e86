"""What a worker keeps about a value's rows and steps stays small."""

import tracemalloc

import numpy as np
import torch

from hushtorch import protocols
from hushtorch.policy.provenance import id_maps, on_shares, record
from hushtorch.policy.provenance.dependence import SourceTable
from hushtorch.policy.provenance.findings import findings_of

ROWS, WIDTH = 1_000_000, 30


def run(primitive, shape, *operands, public=(), step=b""):
    inputs = [(each, each.stored) for each in operands]
    return on_shares.of_run(primitive, inputs, public, step + primitive.tag().encode())(shape)


def test_many_batches_of_a_million_rows_take_a_few_megabytes_and_save_in_kilobytes():
    names = [f"c{each}" for each in range(WIDTH)]
    columns = tuple((name, 1) for name in names)
    table = SourceTable("north", "rows", "train", False, ROWS, ROWS, id_maps.first_id(1), columns)
    batches = torch.from_numpy(np.random.default_rng(0).permutation(ROWS)[:3200]).view(100, 32, 1)
    tracemalloc.start()
    x = record.Provenance.of_table(table, "rows.inputs", (ROWS, WIDTH), names)
    total = record.Provenance.of_input("0", (1, WIDTH))
    for number, rows in enumerate(batches):
        step, positions = b"%d" % number, rows * WIDTH + torch.arange(WIDTH)
        batch = run(protocols.Take(), (32, WIDTH), x, public=[positions], step=step)
        summed = run(protocols.Sum((0,)), (1, WIDTH), batch, step=step)
        total = run(protocols.Combine((1, WIDTH), (1, 1)), (1, WIDTH), total, summed, step=step)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 8 * ROWS + 12e6 and len(total.history.steps) <= 80
    assert len(record.pack(x)) < 50_000 and len(record.pack(total)) < 50_000
    loaded = record.unpack(record.pack(total))
    assert findings_of([loaded.seen(loaded.stored)], "north").rows == {"rows": (3200, ROWS)}
