"""What NumPy says that collectives should give. Every rank can work out every rank's data."""

from functools import lru_cache

import numpy as np

from ranklink.collectives.algorithms import Algorithm
from ranklink.collectives.schedule import Operation

PRIME = 100_003


def data(rank, count, dtype=np.int64):
    words = np.random.PCG64([rank, count]).random_raw(count // 8 + 1)
    return (words.view(np.uint8)[:count] & 127).astype(dtype)


def algorithms(operation):
    return [None, *(each.value for each in Algorithm if each.serves(Operation(operation)))]


@lru_cache(4)
def _inputs(size, count, dtype):
    """Every rank's, and their sum."""
    inputs = np.stack([data(each, count, dtype) for each in range(size)])
    return inputs, inputs.sum(0, dtype)


def check(group, operation, count, root=0, dtype=np.int64, **options):
    """Runs one collective on `count` elements for each rank, and checks all of its buffers."""
    rank, size = group.rank, group.size
    is_whole = operation in ("reduce_scatter", "scatter", "all_to_all")
    inputs, total = _inputs(size, count * size**is_whole, dtype)
    mine, block = inputs[rank].copy(), slice(rank * count, (rank + 1) * count)
    out = np.full(count * (1 if operation.endswith("scatter") else size), -1, dtype)
    call = getattr(group, operation)
    match operation:
        case "barrier":
            return call(**options)
        case "all_reduce":
            call(mine, **options)
            out, expected = mine, total
        case "reduce":
            call(mine, root, **options)
            out, expected = mine, total if rank == root else inputs[rank]
        case "broadcast":
            call(mine, root, **options)
            out, expected = mine, inputs[root]
        case "all_gather":
            call(out, mine, **options)
            expected = inputs.ravel()
        case "gather":
            expected = inputs.ravel() if rank == root else out.copy()
            call(out if rank == root else None, mine, root, **options)
        case "reduce_scatter":
            call(out, mine, **options)
            expected = total[block]
        case "scatter":
            call(out, mine if rank == root else None, root, **options)
            expected = inputs[root, block]
        case "all_to_all":
            call(out, mine, **options)
            expected = inputs[:, block].ravel()
    assert np.array_equal(out, expected), (operation, count, root, options)
    assert out is mine or np.array_equal(mine, inputs[rank]), "an input has changed"
    return None
