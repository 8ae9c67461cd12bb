"""The algebra against dense matrices."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lora_bridge.adapter.compact import compact_site
from lora_bridge.adapter.piece import Piece
from lora_bridge.algebra.layout import Layout
from lora_bridge.algebra.lora import Lora, Update, regroup, truncate
from lora_bridge.algebra.measures import relative_error
from lora_bridge.architectures.site import Role, Site
from lora_bridge.common import arrays
from lora_bridge.common.arrays import contiguous
from lora_bridge.weights.update import exact_product, on_grid, tree_sum

SIZES, EXPERTS, INPUTS = {"q": 12, "k": 6, "v": 18}, 3, 7
seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


@st.composite
def layouts(draw):
    parts = draw(st.lists(st.sampled_from(list(SIZES)), min_size=1, unique=True))
    repeats = draw(st.sampled_from([1, 2, 3, 6]))
    return Layout.of(repeats, **{part: SIZES[part] // repeats for part in parts})


@st.composite
def updates(draw):
    layout, rank = draw(layouts()), draw(st.integers(1, 4))
    random = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    a_experts, b_experts = (draw(st.sampled_from([1, EXPERTS])) for _ in "ab")
    a = torch.randn(a_experts, rank, INPUTS, generator=random, dtype=torch.float64)
    b = torch.randn(b_experts, layout.rows, rank, generator=random, dtype=torch.float64)
    return Update(layout, Lora(a, b, draw(st.sampled_from([0.5, 2.0, 7 / 3]))))


def labels(layout):
    """Each row's part, and its number within that part."""
    parts = [part for _ in range(layout.repeats) for part, length in layout.runs for _ in range(length)]
    return [(part, parts[:row].count(part)) for row, part in enumerate(parts)]


def dense(lora):
    return (lora.scale * lora.b @ lora.a).expand(EXPERTS, -1, -1)


def dense_sum(some, layout):
    rows = {label: torch.zeros(EXPERTS, INPUTS, dtype=torch.float64) for label in labels(layout)}
    for update in some:
        for label, row in zip(labels(update.layout), dense(update.lora).unbind(1), strict=True):
            if label in rows:
                rows[label] += row
    return torch.stack(list(rows.values()), 1)


@seeded
@given(st.lists(updates(), min_size=1, max_size=3), layouts(), st.integers(0, 14), st.sampled_from([None, 1.5]))
def test_regroup_is_the_sum_on_the_new_rows(some, layout, rank, scale):
    layout = layout if any(update.layout.overlaps(layout) for update in some) else some[0].layout
    result = regroup(some, layout, rank, scale)
    torch.testing.assert_close(dense(result), dense_sum(some, layout))
    assert result.rank == max(rank, sum(update.lora.rank for update in some if update.layout.overlaps(layout)))
    assert scale in (None, result.scale)


@seeded
@given(st.lists(updates(), min_size=1, max_size=3), st.integers(0, 14))
def test_compacting_undoes_fusing_and_padding(some, rank):
    layout = Layout.of(3, q=4, k=2, v=6)
    fused = regroup(some, layout, rank)
    site = Site(Role.EXPERTS_IN, "experts", INPUTS, layout, {}, experts=EXPERTS)
    pieces = compact_site(site, [Piece("", layout, fused.rank, fused.scale, "float64", fused.of)])
    after = [Update(piece.layout, piece.load(range(EXPERTS))) for piece in pieces]
    torch.testing.assert_close(dense_sum(after, layout), dense_sum(some, layout))
    for part in SIZES:
        before = sum(update.lora.rank for update in some if part in update.layout.parts)
        assert sum(piece.rank for piece in pieces if part in piece.layout.parts) == before


@seeded
@given(updates(), st.floats(0.1, 3))
def test_norms_and_errors_need_no_full_matrix(update, factor):
    one = update.lora.expand(EXPERTS)
    other = Lora(one.a.flip(2), one.b, one.scale * factor)
    norms = [dense(lora).norm(dim=(1, 2)) for lora in (one, other)]
    torch.testing.assert_close(one.norms(), norms[0])
    expected = (dense(one) - dense(other)).norm(dim=(1, 2)) / torch.maximum(*norms)
    torch.testing.assert_close(
        relative_error(*([Update(update.layout, x)] for x in (one, other)), update.layout), expected
    )


@seeded
@given(updates(), st.integers(1, 3))
def test_truncation_is_the_best_approximation(update, rank):
    u, values, vh = torch.linalg.svd(dense(update.lora), full_matrices=False)
    lowered = truncate(update.lora, rank)
    assert lowered.rank == rank
    torch.testing.assert_close(dense(lowered), u[..., :rank] * values[:, None, :rank] @ vh[:, :rank])


@pytest.mark.parametrize("rank", [1, 16, 512])
def test_the_product_ignores_the_order_of_its_terms(rank):
    random = torch.Generator().manual_seed(rank)
    a, b = (torch.randn(shape, generator=random) ** 5 for shape in ((1, rank, 70), (1, 90, rank)))
    order = torch.randperm(rank, generator=random)
    grid, shuffled = on_grid(Lora(a, b, 1.0)), on_grid(Lora(a[:, order], b[..., order], 1.0))
    assert torch.equal(grid.b @ grid.a, shuffled.b @ shuffled.a)
    if rank > 1:
        assert not torch.equal(b.double() @ a.double(), b[..., order].double() @ a[:, order].double())
    true = 3 * b[0].double() @ a[0].double()
    assert (exact_product(grid.b[0], grid.a[0], 3.0) - true).norm() < 3e-6 * true.norm()


def test_the_tree_sum_differs_from_a_chain_in_bf16():
    terms = [torch.tensor(value, dtype=torch.bfloat16) for value in (256, 1, 1, 1, 4)]
    assert tree_sum(terms) == ((terms[0] + terms[1]) + (terms[2] + terms[3])) + terms[4] == 262
    assert sum(terms[1:], terms[0]) == 260


@pytest.mark.parametrize("order", [(2, 0, 1), (1, 2, 0), (0, 2, 1), (2, 1, 0), (1, 0, 2)])
@pytest.mark.parametrize("shape", [(700, 5, 37), (37, 700, 5), (1, 9, 4), (9, 1, 4), (9, 4, 1)])
def test_tiled_copies_equal_plain_ones(shape, order):
    view = torch.arange(torch.Size(shape).numel()).view(shape).permute(order)
    for tensor in (view, view[:, : view.shape[1] // 2 + 1], view[:1], view[..., :1]):
        assert contiguous(tensor).is_contiguous()
        assert torch.equal(contiguous(tensor), tensor)


DTYPES = st.sampled_from([torch.bfloat16, torch.float16, torch.float32, torch.float64])


def in_numpy(tensor):
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


@seeded
@given(st.lists(updates(), min_size=1, max_size=3), st.integers(0, 14), DTYPES, st.booleans())
def test_numpy_and_torch_give_the_same_bits(some, rank, dtype, at_one_scale):
    layout = Layout.of(3, q=4, k=2, v=6)
    site = Site(Role.EXPERTS_IN, "experts", INPUTS, layout, {}, experts=EXPERTS)

    def fused_and_compacted(kind):
        loras = (
            Lora(kind(u.lora.a.to(dtype)), kind(u.lora.b.to(dtype)), 2 if at_one_scale else u.lora.scale) for u in some
        )
        fused = regroup([Update(u.layout, lora) for u, lora in zip(some, loras, strict=True)], layout, rank)
        pieces = compact_site(site, [Piece("", layout, fused.rank, fused.scale, "", fused.of)])
        results = [lora.expand(EXPERTS) for lora in (fused, *(piece.read(range(EXPERTS)) for piece in pieces))]
        assert not at_one_scale or all(arrays.is_numpy(lora.b) == (kind is in_numpy) for lora in results)
        factors = [factor for lora in results for factor in (lora.a, lora.b, lora.b.swapaxes(0, 1).swapaxes(1, 2))]
        return [(tuple(own.shape), arrays.dtype_of(own), bytes(arrays.bytes_of(own))) for own in factors]

    assert fused_and_compacted(in_numpy) == fused_and_compacted(torch.clone)


@seeded
@given(st.lists(st.floats() | st.sampled_from([0.0, -0.0, 3e38, -65504.0, 1e-40]), min_size=1, max_size=4), DTYPES)
def test_numpy_tells_what_is_finite_and_what_is_zero_from_the_bits(values, dtype):
    tensor = torch.tensor(values, dtype=torch.float64).to(dtype)[None]
    assert arrays.all_finite(in_numpy(tensor)) == arrays.all_finite(tensor) == bool(tensor.isfinite().all())
    assert arrays.any_nonzero(in_numpy(tensor), (0,)) == arrays.any_nonzero(tensor, (0,)) == (tensor[0] != 0).tolist()
