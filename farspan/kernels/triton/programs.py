"""The three device programs: the output, dq, and dk with dv. Each result has one writer, so none needs atomics.

A program serves one key head. The GROUP query heads that read it are interleaved as rows: row r is head r % GROUP of
query r // GROUP. A tile of rows then spans few tokens, which wastes little at the edges of a small window.

Query t sees the keys first[t] <= j <= t + earlier, and key j is seen by the queries j - earlier <= t < ends[j].
Those two arrays stand for the window, the documents and the halo at once. In a block, all the keys are `earlier`.

DIM is the head width and WIDTH the power of two that holds it. Q, K and V are the strides from token to token.
"""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)  # the hardware's exponential is base 2

# Triton would otherwise compile again whenever a length becomes 1 or a multiple of 16.
program = triton.jit(do_not_specialize=["queries", "key_count", "earlier"])


@triton.jit
def _tile(base, head, start, stop, STRIDE, GROUP, SIZE: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """Pointers to SIZE rows from `start`, and which of them are in bounds. Keys are rows with a GROUP of 1."""
    rows, columns = tl.arange(0, SIZE), tl.arange(0, WIDTH)[None, :]
    inside = (rows < stop - start)[:, None]
    if DIM < WIDTH:
        inside &= columns < DIM
    if SIZE % GROUP:  # else every tile starts on a token, and the offsets stay out of the loop
        rows += start % GROUP
    corner = base + tl.cast(start // GROUP, tl.int64) * STRIDE + head * (GROUP * DIM)
    return corner + ((rows // GROUP * STRIDE + rows % GROUP * DIM)[:, None] + columns), inside


@triton.jit
def _load(base, head, start, stop, STRIDE, GROUP, SIZE: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr):
    pointers, inside = _tile(base, head, start, stop, STRIDE, GROUP, SIZE, DIM, WIDTH)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def _store(base, x, head, start, stop, KV_HEADS, GROUP, DIM: tl.constexpr, ADD: tl.constexpr):
    pointers, inside = _tile(base, head, start, stop, KV_HEADS * GROUP * DIM, GROUP, x.shape[0], DIM, x.shape[1])
    if ADD:
        x += tl.load(pointers, inside, 0.0)
    tl.store(pointers, x, inside)


@triton.jit
def _dot(a, b, total=None):
    # "ieee" acts on fp32 alone, which would otherwise be rounded to 10 bits.
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def _alibi(slopes, head, rows, keys, earlier, GROUP, DIM):
    """The penalty, in the units of an unscaled q·k."""
    return tl.load(slopes + head * GROUP + rows % GROUP) * DIM**0.5 * (rows // GROUP + earlier - keys)


@triton.jit
def _query_tile(queries, KV_HEADS, GROUP, ROWS: tl.constexpr):
    """This program's key head, first row, rows, and their places in a [T, H] tensor. Rows past the end repeat."""
    index = tl.num_programs(0) - 1 - tl.program_id(0)  # late queries see the most keys, so they start first
    head, start = index % KV_HEADS, index // KV_HEADS * ROWS
    rows = tl.minimum(start + tl.arange(0, ROWS), queries * GROUP - 1)
    return head, start, rows, ((rows // GROUP).to(tl.int64) * KV_HEADS + head) * GROUP + rows % GROUP


@triton.jit
def _key_range(first, start, queries, key_count, earlier, GROUP, ROWS):
    """The keys that some row of a tile sees, and those that all of its rows see, each as a start and a stop."""
    top = start // GROUP
    bottom = tl.minimum((start + ROWS - 1) // GROUP, queries - 1)
    high = tl.minimum(bottom + earlier + 1, key_count)
    all_high = tl.minimum(top + earlier + 1, key_count)
    return tl.load(first + top), high, tl.load(first + bottom), all_high


@triton.jit
def _scores(q, k, slopes, head, rows, firsts, at, high, edge, earlier, GROUP, DIM):
    """Unscaled, of a tile of rows against the keys from `at`."""
    scores = _dot(q, k.T)
    keys = at + tl.arange(0, k.shape[0])[None, :]
    if slopes is not None:
        scores -= _alibi(slopes, head, rows[:, None], keys, earlier, GROUP, DIM)
    # A branch, because separate loops over the edges would each refill the pipeline for a tile or two.
    if edge:
        lasts = tl.minimum(rows // GROUP + earlier, high - 1)
        visible = (firsts[:, None] <= keys) & (keys <= lasts[:, None])
        scores = tl.where(visible, scores, float("-inf"))
    return scores


# fmt: off
@program
def forward(
    q, k, v, first, slopes, out, lse, queries, key_count, earlier,
    Q: tl.constexpr, K: tl.constexpr, V: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):
    scale: tl.constexpr = LOG2E * DIM**-0.5
    head, start, rows, places = _query_tile(queries, KV_HEADS, GROUP, ROWS)
    low, high, all_low, all_high = _key_range(first, start, queries, key_count, earlier, GROUP, ROWS)
    firsts = tl.load(first + rows // GROUP)
    q_tile = _load(q, head, start, queries * GROUP, Q, GROUP, ROWS, DIM, WIDTH)

    peak = tl.full([ROWS], -1e30, tl.float32)  # finite, since a row may see nothing in its first tiles
    mass = tl.zeros([ROWS], tl.float32)
    total = tl.zeros([ROWS, WIDTH], tl.float32)
    for at in range(low, high, KEYS):
        k_tile = _load(k, head, at, high, K, 1, KEYS, DIM, WIDTH)
        edge = (at < all_low) | (at + KEYS > all_high)
        scores = _scores(q_tile, k_tile, slopes, head, rows, firsts, at, high, edge, earlier, GROUP, DIM)
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        shrink = tl.exp2(peak - new_peak)
        peak, mass = new_peak, mass * shrink + tl.sum(weights, 1)
        total = _dot(weights, _load(v, head, at, high, V, 1, KEYS, DIM, WIDTH), total * shrink[:, None])

    _store(out, total * (1 / mass)[:, None], head, start, queries * GROUP, KV_HEADS, GROUP, DIM, False)
    tl.store(lse + places, (peak + tl.log2(mass)) / LOG2E, start + tl.arange(0, ROWS) == rows)


@program
def backward_q(
    q, k, v, first, slopes, out, lse, dout, dq, row_lse, row_delta, queries, key_count, earlier,
    Q: tl.constexpr, K: tl.constexpr, V: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):
    """Also leaves the base-2 lse and the sum of dout * out of every row, each [G, rows], for backward_kv."""
    scale: tl.constexpr = LOG2E * DIM**-0.5
    head, start, rows, places = _query_tile(queries, KV_HEADS, GROUP, ROWS)
    low, high, all_low, all_high = _key_range(first, start, queries, key_count, earlier, GROUP, ROWS)
    firsts = tl.load(first + rows // GROUP)
    stop = queries * GROUP
    q_tile = _load(q, head, start, stop, Q, GROUP, ROWS, DIM, WIDTH)
    dout_tile = _load(dout, head, start, stop, KV_HEADS * GROUP * DIM, GROUP, ROWS, DIM, WIDTH)
    out_tile = _load(out, head, start, stop, KV_HEADS * GROUP * DIM, GROUP, ROWS, DIM, WIDTH)
    delta = tl.sum(dout_tile.to(tl.float32) * out_tile.to(tl.float32), 1)
    level = tl.load(lse + places) * LOG2E
    own = start + tl.arange(0, ROWS) == rows
    tl.store(row_lse + head.to(tl.int64) * stop + rows, level, own)
    tl.store(row_delta + head.to(tl.int64) * stop + rows, delta, own)

    total = tl.zeros([ROWS, WIDTH], tl.float32)
    for at in range(low, high, KEYS):
        k_tile = _load(k, head, at, high, K, 1, KEYS, DIM, WIDTH)
        v_tile = _load(v, head, at, high, V, 1, KEYS, DIM, WIDTH)
        edge = (at < all_low) | (at + KEYS > all_high)
        scores = _scores(q_tile, k_tile, slopes, head, rows, firsts, at, high, edge, earlier, GROUP, DIM)
        weights = tl.exp2(scores * scale - level[:, None])
        total = _dot(weights * (_dot(dout_tile, v_tile.T) - delta[:, None]), k_tile, total)

    _store(dq, total * DIM**-0.5, head, start, stop, KV_HEADS, GROUP, DIM, False)


@program
def backward_kv(
    q, k, v, ends, slopes, dout, row_lse, row_delta, dk, dv, queries, key_count, earlier,
    Q: tl.constexpr, K: tl.constexpr, V: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, ADD: tl.constexpr,
):
    """Scores are [keys, rows] here, so the sum over a group's heads happens inside the products.

    The grid's second axis counts copies of dk and dv, each of which takes the sum over its own share of the rows.
    """
    scale: tl.constexpr = LOG2E * DIM**-0.5
    head = tl.program_id(0) % KV_HEADS
    start = tl.program_id(0) // KV_HEADS * KEYS
    stop = key_count
    last = tl.minimum(start + KEYS, stop) - 1
    keys = tl.minimum(start + tl.arange(0, KEYS), last)[:, None]
    copy = tl.program_id(1)
    share = tl.cdiv(queries * GROUP, tl.num_programs(1) * ROWS) * ROWS
    # The rows that see some key of the tile, and those that see all of them.
    low = tl.maximum(tl.maximum(start - earlier, 0) * GROUP // ROWS * ROWS, copy * share)
    high = tl.minimum(tl.load(ends + last) * GROUP, (copy + 1) * share)
    all_low = (last - earlier) * GROUP
    all_high = tl.load(ends + start) * GROUP
    row_ends = tl.load(ends + keys) * GROUP
    k_tile = _load(k, head, start, stop, K, 1, KEYS, DIM, WIDTH)
    v_tile = _load(v, head, start, stop, V, 1, KEYS, DIM, WIDTH)
    row_lse += head.to(tl.int64) * queries * GROUP
    row_delta += head.to(tl.int64) * queries * GROUP

    dk_total = tl.zeros([KEYS, WIDTH], tl.float32)
    dv_total = tl.zeros([KEYS, WIDTH], tl.float32)
    for at in range(low, high, ROWS):
        rows = at + tl.arange(0, ROWS)
        q_tile = _load(q, head, at, high, Q, GROUP, ROWS, DIM, WIDTH)
        dout_tile = _load(dout, head, at, high, KV_HEADS * GROUP * DIM, GROUP, ROWS, DIM, WIDTH)
        scores = _dot(k_tile, q_tile.T)
        if slopes is not None:
            scores -= _alibi(slopes, head, rows[None, :], keys, earlier, GROUP, DIM)
        if (at < all_low) | (at + ROWS > all_high):
            visible = ((keys - earlier) * GROUP <= rows[None, :]) & (rows[None, :] < row_ends)
            scores = tl.where(visible, scores, float("-inf"))
        weights = tl.exp2(scores * scale - tl.load(row_lse + rows, rows < high, 0.0)[None, :])
        dv_total = _dot(weights, dout_tile, dv_total)
        delta = tl.load(row_delta + rows, rows < high, 0.0)
        dk_total = _dot(weights * (_dot(v_tile, dout_tile.T) - delta[None, :]), q_tile, dk_total)

    dk += copy.to(tl.int64) * key_count * KV_HEADS * DIM
    dv += copy.to(tl.int64) * key_count * KV_HEADS * DIM
    _store(dk, dk_total * DIM**-0.5, head, start, stop, KV_HEADS, 1, DIM, ADD)
    _store(dv, dv_total, head, start, stop, KV_HEADS, 1, DIM, ADD)
# fmt: on
