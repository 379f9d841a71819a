"""Attention, fused as in FlashAttention, so that the scores never fill more than one tile.

A tile of queries meets one block of keys after another. Each query keeps its largest score so far, the total of its
weights, and the weighted mean of the values so far. A block with a larger score shrinks what came before it.
"""

import math
import operator
from dataclasses import dataclass

from opgauge_iree.ir.control import Variable, branches, loop
from opgauge_iree.ir.exponential import exp_minus
from opgauge_iree.ir.task import Buffer, Task
from opgauge_iree.ir.tile import Row, RowValues, Tile, TileSize, up_to
from opgauge_iree.ir.values import Value, ceil_div, constant, maximum, select
from opgauge_iree.kernels.attention_heads import Heads, Pages, Rule
from opgauge_iree.plan import Plan, Product, Slot
from opgauge_iree.records import Record, record

_MOST_KEYS = 2**30  # Their positions are compared in 32 bits.
_BLOCKS_IN_A_SPLIT = 2  # at least


def attention(
    plan: Plan,
    q: Slot,
    k: Slot,
    v: Slot,
    mask: Slot | None,
    y: Slot,
    *,
    scale: float,
    causal: str,
    window: int,
    softcap: float,
) -> None:
    m, n = q.shape[2], k.shape[2]
    ahead = {"none": m + n, "top_left": m, "bottom_right": n}[causal]
    window = min(window, m + n) if window and causal != "none" else m + n
    mask_b, mask_h = (int(size > 1) for size in mask.shape[:2]) if mask else (0, 0)
    rule = record(
        Rule, scale=float(scale), softcap=float(softcap), ahead=ahead, window=window,
        mask=mask, mask_b=mask_b, mask_h=mask_h,
    )  # fmt: skip
    _plan_heads(plan, (q, k, v, y), k.shape[1], m, n, rule, None)


def paged_attention(
    plan: Plan, q: Slot, k_cache: Slot, v_cache: Slot, pages: Slot, lengths: Slot, y: Slot, *, scale: float
) -> None:
    count, size, g, _ = k_cache.shape
    n = pages.shape[1] * size if count else 0
    rule = record(Rule, scale=float(scale), softcap=0.0, ahead=1 + n, window=1 + n, mask=None, mask_b=0, mask_h=0)
    table = record(Pages, numbers=pages, lengths=lengths, count=count, size=size)
    _plan_heads(plan, (q, k_cache, v_cache, y), g, 1, n, rule, table)


def _plan_heads(
    plan: Plan, arrays: tuple[Slot, Slot, Slot, Slot], g: int, m: int, n: int, rule: Record, pages: Record | None
) -> None:
    q, k, v, y = arrays
    if not y.size:
        return
    if m + n > _MOST_KEYS:
        raise NotImplementedError(f"attention takes at most {_MOST_KEYS:,} queries and keys")
    b, h, d, e = *q.shape[:2], q.shape[-1], y.shape[-1]
    product = Product(b * g, h // g * m, n, d, is_transposed=True)
    scores, means = plan.chained_tilings(product, e)
    tiles = product.count * means.count(product.m, e)
    count = max(min(plan.enough_tiles // tiles, n // (_BLOCKS_IN_A_SPLIT * scores.columns)), 1)
    queries = b * h * m
    splits = record(
        Splits,
        count=count,
        queries=queries,
        means=plan.scratch("float32", count * y.size * (count > 1)),
        weights=plan.scratch("float32", count * 2 * queries * (count > 1)),
    )
    heads = record(Heads, q=q, k=k, v=v, pages=pages, b=b, g=g, group=h // g, m=m, n=n, d=d, e=e)
    grid = plan.tile_grid(means, tiles * count, 2 * product.work)
    plan.launch(_attend, grid, heads, rule, scores.size, means.size, splits, y)
    if count > 1:
        plan.launch(_join_splits, plan.grid(queries, e, count * y.size), splits, y, e)


@dataclass(frozen=True)
class Splits:
    """With few tiles, the keys are split between tasks. Each split leaves its own result, and how much that weighs."""

    count: Value
    queries: Value
    means: Buffer
    weights: Buffer

    def mean(self, split: Value, query: Value, e: Value) -> Buffer:
        return self.means + (split * self.queries + query) * e

    def largest(self, split: Value, query: Value) -> Buffer:
        return self.weights + 2 * (split * self.queries + query)

    def total(self, split: Value, query: Value) -> Buffer:
        return self.largest(split, query) + 1


def _attend(
    task: Task, heads: Heads, rule: Rule, score_size: TileSize, mean_size: TileSize, splits: Splits, y: Buffer
) -> None:
    for group, rows, columns, split in heads.share(task, mean_size, splits.count):
        means = mean_size.tile(task, rows, columns)
        softmax = _RunningSoftmax(task, means)
        visible = rule.visible_to_any(group, rows)
        for keys in visible.piece(split, ceil_div(visible.size, splits.count)).pieces(score_size.columns):
            scores = score_size.tile(task, rows, keys)
            for row in scores.dot(group.queries(), group.keys(), up_to(heads.d)):
                softmax.weigh(scores, row, rule.score(task, group, scores, row))
            means.add_dot(scores.as_matrix(), group.values(), keys)

        for row in means.each_row():
            query = group.query(row.number)
            for is_whole in branches(splits.count.equals(1)):
                for strip in means.strips():
                    out = y + query * heads.e if is_whole else splits.mean(split, query, heads.e)
                    strip.store(out, means[row, strip])
                if not is_whole:
                    means.write(splits.largest(split, query), softmax.largest[row])
                    means.write(splits.total(split, query), softmax.total[row])


class _RunningSoftmax:
    """The weights are divided by their total at each block, so that no sum is ever larger than the values."""

    def __init__(self, task: Task, means: Tile) -> None:
        self.task = task
        self.means = means
        self.largest: RowValues = means.row_values()
        self.total: RowValues = means.row_values()
        for row in means.each_row():
            self.largest[row] = constant(-math.inf, "f32")
            self.total[row] = constant(0, "f32")
            for strip in means.strips():
                means[row, strip] = task.varying(0)

    def weigh(self, scores: Tile, row: Row, block_largest: Value) -> None:
        """Turn a row's scores into weights, and shrink its mean to make room for them."""
        largest = maximum(block_largest, self.largest[row])
        origin = _origin(largest)
        added = Variable(self.task.varying(0))
        for strip in scores.strips():
            scores[row, strip] = weight = exp_minus(self.task, origin - scores[row, strip])
            added += weight
        kept = self.total[row] * exp_minus(self.task, origin - self.largest[row])
        total = kept + scores.reduce(added, operator.add)
        share = _reciprocal(total)
        for strip in scores.strips():
            scores[row, strip] = scores[row, strip] * share
        for strip in self.means.strips():
            self.means[row, strip] = self.means[row, strip] * (kept * share)
        self.largest[row] = largest
        self.total[row] = total


def _origin(largest: Value) -> Value:
    """What scores are measured from. While all are hidden, −∞ would make NaN of them."""
    return select(largest.equals(-math.inf), 0, largest)


def _reciprocal(total: Value) -> Value:
    """A query that sees no key gives 0."""
    return 1 / select(total.equals(0), 1, total)


def _join_splits(task: Task, splits: Splits, y: Buffer, e: Value) -> None:
    def weight(split: Value, query: Value, largest: Value) -> Value:
        shrunk = exp_minus(task, _origin(largest) - task.read(splits.largest(split, query)))
        return task.read(splits.total(split, query)) * shrunk

    for query in task.items(splits.queries):
        largest = Variable(constant(-math.inf, "f32"))
        for split in loop(0, splits.count):
            largest.set(maximum(task.read(splits.largest(split, query)), largest))
        total = Variable(constant(0, "f32"))
        for split in loop(0, splits.count):
            total += weight(split, query, largest)
        for strip in task.strips(e):
            mean = Variable(task.varying(0))
            for split in loop(0, splits.count):
                share = weight(split, query, largest) * _reciprocal(total)
                mean += share * strip.load(splits.mean(split, query, e))
            strip.store(y + query * e, mean)
