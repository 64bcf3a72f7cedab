"""Triton kernels for the MoE baselines. A pair is one slot of one token: token * slots + slot."""

# Triton ships no type information.
# mypy: disable-error-code="import-untyped, untyped-decorator"

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["tokens"])
def group_pairs(
    expert_ids: tl.tensor,
    counts: tl.tensor,  # [experts], zero on entry
    members: tl.tensor,  # [experts, tokens]: each expert's pairs
    ranks: tl.tensor,  # [pairs]: each pair's place among those
    tokens: tl.tensor,
    slots: tl.constexpr,
    experts: tl.constexpr,
    block: tl.constexpr,
) -> None:
    pair = tl.program_id(0) * block + tl.arange(0, block)
    exists = pair < tokens * slots
    expert = tl.load(expert_ids + pair, mask=exists, other=0)
    # Every token takes the shared expert, so its pairs need no counting.
    routed = exists & (expert != experts - 1)
    rank = tl.atomic_add(counts + expert, 1, mask=routed, sem="relaxed")
    rank = tl.where(routed, rank, pair // slots)
    tl.store(members + expert * tokens + rank, pair, mask=exists)
    tl.store(ranks + pair, rank, mask=exists)
    if tl.program_id(0) == 0:
        tl.store(counts + experts - 1, tokens)


@triton.jit
def sort_rows(
    rows: tl.tensor,
    expert_ids: tl.tensor,
    counts: tl.tensor,
    ranks: tl.tensor,
    sorted_rows: tl.tensor,
    places: tl.tensor,  # [pairs]: each pair's row of `sorted_rows`
    group_ends: tl.tensor,
    slots: tl.constexpr,
    hidden: tl.constexpr,
    padded_experts: tl.constexpr,
) -> None:
    pair = tl.program_id(0)
    every_expert = tl.arange(0, padded_experts)
    sizes = tl.load(counts + every_expert)
    earlier = every_expert < tl.load(expert_ids + pair)
    place = tl.sum(tl.where(earlier, sizes, 0), 0) + tl.load(ranks + pair)
    column = tl.arange(0, hidden)
    tl.store(sorted_rows + place * hidden + column, tl.load(rows + pair // slots * hidden + column))
    tl.store(places + pair, place)
    if pair == 0:
        tl.store(group_ends + every_expert, tl.cumsum(sizes, 0))


@triton.jit
def quantize_rows(
    rows: tl.tensor, codes: tl.tensor, scales: tl.tensor, width: tl.constexpr
) -> None:
    offsets = tl.program_id(0) * width + tl.arange(0, width)
    values = tl.load(rows + offsets).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 0), 1e-30) / 127
    tl.store(codes + offsets, tl.floor(values * (1 / scale) + 0.5).to(tl.int8))
    tl.store(scales + tl.program_id(0), scale)


@triton.jit
def swiglu_rows(projected: tl.tensor, activated: tl.tensor, width: tl.constexpr) -> None:
    row = tl.program_id(0)
    values = tl.load(projected + row * 2 * width + tl.arange(0, 2 * width)).to(tl.float32)
    gate, up = tl.split(tl.reshape(values, (width, 2)))
    tl.store(activated + row * width + tl.arange(0, width), gate * tl.sigmoid(gate) * up)


@triton.jit(do_not_specialize=["tokens"])
def expert_matmul(
    rows: tl.tensor,
    row_scales: tl.tensor,
    matrices: tl.tensor,
    matrix_scales: tl.tensor,
    results: tl.tensor,  # a row per pair
    counts: tl.tensor,
    members: tl.tensor,
    tokens: tl.tensor,
    pairs_per_row: tl.constexpr,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    padded_experts: tl.constexpr,
    int8: tl.constexpr,
    swiglu: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_inputs: tl.constexpr,
) -> None:
    # Programs that share an expert's matrix are neighbours, so that it is read from memory once.
    row_tile = tl.program_id(1)
    every_expert = tl.arange(0, padded_experts)
    tiles = (tl.load(counts + every_expert) + tile_rows - 1) // tile_rows
    earlier = tl.cumsum(tiles, 0) <= row_tile
    expert = tl.sum(earlier.to(tl.int32), 0)
    if expert == padded_experts:
        return
    rank = (row_tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * tile_rows + tl.arange(0, tile_rows)
    exists = rank < tl.load(counts + expert)
    pair = tl.load(members + expert * tokens + rank, mask=exists, other=0)
    row = pair // pairs_per_row
    output = tl.program_id(0) * tile_outputs + tl.arange(0, tile_outputs)

    depth = tl.arange(0, tile_inputs)
    row_tiles = rows + row[:, None] * inputs + depth[None, :]
    matrix = matrices + expert.to(tl.int64) * (outputs * inputs)
    matrix_tiles = matrix + output[None, :] * inputs + depth[:, None]
    sums = tl.zeros((tile_rows, tile_outputs), tl.int32 if int8 else tl.float32)
    for _ in range(inputs // tile_inputs):
        left = tl.load(row_tiles, mask=exists[:, None], other=0)
        sums = tl.dot(left, tl.load(matrix_tiles), sums, out_dtype=sums.dtype)
        row_tiles += tile_inputs
        matrix_tiles += tile_inputs

    values = sums.to(tl.float32)
    if int8:
        values *= tl.load(row_scales + row)[:, None]
        values *= tl.load(matrix_scales + expert * outputs + output)[None, :]
    if swiglu:
        gate, up = tl.split(tl.reshape(values, (tile_rows, tile_outputs // 2, 2)))
        column = tl.program_id(0) * (tile_outputs // 2) + tl.arange(0, tile_outputs // 2)
        targets = results + pair[:, None] * (outputs // 2) + column[None, :]
        tl.store(targets, gate * tl.sigmoid(gate) * up, mask=exists[:, None])
    else:
        tl.store(results + pair[:, None] * outputs + output[None, :], values, mask=exists[:, None])


@triton.jit
def combine(
    results: tl.tensor,
    places: tl.tensor,  # None if `results` has a row per pair, in order
    expert_weights: tl.tensor,
    residual: tl.tensor,
    counts: tl.tensor,  # cleared for the next call
    slots: tl.constexpr,
    hidden: tl.constexpr,
    padded_experts: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    column = tl.program_id(1) * block + tl.arange(0, block)
    total = tl.load(residual + token * hidden + column)
    for slot in tl.static_range(slots):
        pair = token * slots + slot
        place = pair if places is None else tl.load(places + pair)
        result = tl.load(results + place * hidden + column).to(tl.float32)
        total += tl.load(expert_weights + pair) * result
    tl.store(residual + token * hidden + column, total)
    if (token == 0) & (tl.program_id(1) == 0):
        tl.store(counts + tl.arange(0, padded_experts), 0)
