"""`opgauge.check` in this process, and the model of arithmetic under PyTorch."""

import copy
import importlib.util
import math
import threading
import time

import numpy as np
import pytest

import opgauge
from opgauge.checking.call import ExampleCall
from opgauge.checking.problems import load_object
from opgauge.checking.sizes import infer_shapes
from support import require

QUICK = {"effort": 0.1, "shrink": 0, "raises": False}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def torch():
    require(importlib.util.find_spec("torch"), "PyTorch")
    import torch

    torch.manual_seed(0)
    return torch


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def unshifted(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def failures(report):
    return [result for result in report.results if result.status == "fail"]


def test_a_fault_that_the_example_hides_is_raised_with_its_diagnosis(project):
    x = normal(8, 100)
    assert np.allclose(unshifted(x), softmax(x))
    with pytest.raises(AssertionError, match=r"unshifted differs from softmax(.|\n)*smallest: x_0=1") as raised:
        opgauge.check(unshifted, softmax, (x,), effort=0.3)
    replay = next(word for word in str(raised.value).split() if word.endswith(".npz"))
    project.write("fixed.py", "import scipy.special\ndef softmax(x):\n    return scipy.special.softmax(x, -1)\n")
    assert "PASS" in project.command("replay", replay, "--backend", "fixed.py")


def test_the_same_call_gives_the_same_results():
    def by_reciprocal(x):
        e = np.exp(x - x.max(-1, keepdims=True))
        return e * (1 / e[..., ::-1].sum(-1, keepdims=True))

    first, second = (opgauge.check(by_reciprocal, softmax, (normal(8, 100),), effort=0.3) for _ in range(2))
    assert first
    assert [(r.case, r.share) for r in first.results] == [(r.case, r.share) for r in second.results]


def test_no_level_excuses_a_one_pass_variance():
    def norm(x, in_one_pass=False):
        mean = x.mean(-1, keepdims=True)
        squares = x * x - mean * mean if in_one_pass else (x - mean) ** 2
        return (x - mean) / np.sqrt(squares.mean(-1, keepdims=True) + 1e-5)

    options = {**QUICK, "effort": 0.6, "pin": True, "precision": "tf32+fast"}
    assert opgauge.check(norm, norm, (normal(4, 768),), **options)
    report = opgauge.check(lambda x: norm(x, in_one_pass=True), norm, (normal(4, 768),), **options)
    assert [result.case for result in failures(report)] == ["norm/x_far_above/float32"]


def test_a_contract_moves_the_cases_and_a_pin_keeps_them():
    def whole_tiles(x, w):
        whole = len(w) // 16 * 16
        return x[:, :whole] @ w[:whole]

    inputs = normal(4, 32), normal(32, 8)
    assert not opgauge.check(whole_tiles, lambda x, w: x @ w, inputs, **QUICK)
    assert opgauge.check(whole_tiles, lambda x, w: x @ w, inputs, where="w_0 % 16 == 0", **QUICK)
    assert opgauge.check(whole_tiles, lambda x, w: x @ w, inputs, pin=["w"], **QUICK)


@pytest.mark.parametrize(
    ("function", "shapes", "inputs", "outputs"),
    [
        (lambda a, b: a @ b, [(8, 8), (8, 8)], [["a_0", "a_1"], ["a_1", "b_1"]], [["a_0", "b_1"]]),
        (lambda x, c: x[:, ::2] * c + x[:, 1::2], [(3, 8), (4,)], [["x_0", "2 * c_0"], ["c_0"]], [["x_0", "c_0"]]),
        (lambda x: x[2::3], [(20,)], [["x_0"]], [["(x_0) // 3"]]),
        (lambda x, y: np.outer(x, y).ravel(), [(3,), (5,)], [["x_0"], ["y_0"]], [["x_0 * y_0"]]),
    ],
)
def test_sizes_that_go_together_are_found(function, shapes, inputs, outputs):
    found = infer_shapes(ExampleCall.of(function, [normal(*shape) for shape in shapes], {}), ())
    assert (found.inputs, found.outputs) == (inputs, outputs)


def test_indices_and_offsets_stay_valid():
    def reference(table, ids, offsets):
        return np.add.reduceat(table[ids], offsets)

    def candidate(table, ids, offsets):
        assert 0 <= ids.min() <= ids.max() < len(table)
        assert (np.diff(offsets) > 0).all()
        tables.add(len(table))
        return reference(table, ids, offsets)

    tables = set()
    assert opgauge.check(
        candidate, reference, (normal(40, 4), np.array([5, 39, 2, 2, 7, 1]), np.array([0, 2, 5])), **QUICK
    )
    assert len(tables) > 2


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((softmax, softmax, normal(3)), {}, "inputs must be a tuple"),
        ((softmax, lambda x: None, (normal(3),)), {}, "returns no array"),
        ((softmax, lambda x: x[9], (normal(3),)), {}, "the reference raised IndexError"),
        ((softmax, softmax, (normal(3),)), {"precison": "half"}, "did you mean 'precision'"),
        ((softmax, softmax, (normal(3),)), {"pin": ["z"]}, "unknown input or axis 'z'"),
        ((softmax, softmax, (normal(3),)), {"where": "x_0 < 0"}, "no verdict"),
        ((unshifted, softmax, (normal(3),)), {"max_failures": 0}, "max_failures must be at least 1"),
        ((softmax, lambda x: x + np.random.rand(), (normal(3),)), {}, "random.*np.random.rand"),
    ],
)
def test_mistakes_are_named(arguments, options, message):
    with pytest.raises(opgauge.SetupError, match=message):
        opgauge.check(*arguments, effort=0.1, **options)


def test_a_step_that_cannot_be_followed_is_named():
    def escapes(x):
        return x / x.dtype.type(np.abs(x).sum().__float__())

    assert "sum().__float__()" in str(opgauge.check(escapes, escapes, (normal(9),), **QUICK))


def test_numpy_may_order_ties_in_any_way():
    def top_two(x):
        return np.argsort(-x)[:, :2]

    x = np.array([[1, 7, 3, 7], [5, 2, 4, 0]], np.float32)
    verdicts = [
        bool(opgauge.check(lambda x, rows=rows: np.array(rows), top_two, (x,), effort=0, raises=False))
        for rows in ([[1, 3], [0, 2]], [[3, 1], [0, 2]], [[1, 3], [0, 1]])
    ]
    assert verdicts == [True, True, False]


def test_a_written_spec_runs_by_itself(project):
    project.write("model.py", "import numpy as np\ndef energy(x, gain):\n    return gain * np.mean(x * x, -1)\n")
    energy = load_object(f"{project.path / 'model.py'}:energy")
    opgauge.check(energy, energy, (normal(4, 64), 0.5), **QUICK).write_spec("specs", "model.py:energy")
    project.write("mine.py", "def energy(x, *, gain):\n    return 0.5 * (x * x).mean(-1)\n")
    report = project.run("--specs", "specs", "-b", "mine.py", "-k", "other_gain or example", "--shrink", 0, status=1)
    assert "energy/other_gain/float32" in [r["case"] for r in report["results"] if r["status"] == "fail"]


def test_the_shadows_follow_views_writes_and_branches(torch):
    def function(x):
        y = torch.zeros_like(x)
        y[1:].add_(x[:-1]).mul_(1 / 3)
        return y.to(torch.bfloat16).float().softmax(-1) if x.sum() > 0 else y.t()

    for x in (torch.rand(5, 7), -torch.rand(5, 7)):
        y = torch.cat([torch.zeros(1, 7), x[:-1]]).double() * (1 / 3)
        [shadow] = ExampleCall.of(function, (x,), {}).in_float64([x.numpy()], {})
        np.testing.assert_allclose(shadow, y.softmax(-1) if x.sum() > 0 else y.t(), rtol=1e-14)


def test_a_random_or_hidden_step_is_named(torch):
    x = torch.randn(4, 4)
    with pytest.raises(opgauge.SetupError, match=r"random in its step aten\.bernoulli"):
        opgauge.check(torch.relu, torch.nn.Dropout(), (x,))
    with pytest.raises(opgauge.SetupError, match=r"step Tensor\.numpy"):
        opgauge.check(torch.exp, lambda x: torch.from_numpy(np.exp(x.numpy())), (x,))


def test_parameters_are_inputs_and_stay_as_they_were(torch):
    class Forgetful(torch.nn.LayerNorm):
        def forward(self, x):
            return torch.nn.functional.layer_norm(x, x.shape[-1:], self.weight)

    reference, x = torch.nn.LayerNorm(16), torch.randn(4, 16)
    assert opgauge.check(copy.deepcopy(reference), reference, (x,), **QUICK)
    assert not opgauge.check(Forgetful(16), reference, (x,), **QUICK)
    assert opgauge.check(Forgetful(16), reference, (x,), parameters=False, **QUICK)
    assert (reference.weight == 1).all()


def test_a_last_rounding_is_held_to_half_an_ulp(torch):
    def truncating(x):
        return (x.float().exp().view(torch.int32) & -65536).view(torch.float32).bfloat16()

    x = torch.randn(256).bfloat16()
    assert opgauge.check(lambda x: x.float().exp().bfloat16(), torch.exp, (x,), effort=0)
    assert not opgauge.check(truncating, torch.exp, (x,), effort=0, raises=False)


def test_ties_are_free_only_where_pytorch_leaves_them_free(torch):
    def judged(candidate, reference):
        return opgauge.check(
            candidate, reference, (torch.tensor([[1.0, 7, 3, 7], [5, 2, 4, 0]]),), effort=0, raises=False
        )

    def top_two(x):
        return x.topk(2).indices

    assert judged(lambda x: torch.tensor([[3, 1], [0, 2]]), top_two)
    assert judged(lambda x: torch.tensor([[1, 3], [0, 2]]), top_two)
    assert not judged(lambda x: torch.tensor([[1, 1], [0, 2]]), top_two)
    assert not judged(lambda x: torch.tensor([[1, 3], [2, 0]]), top_two)
    assert not judged(lambda x: torch.tensor([3, 0]), lambda x: x.argmax(-1))


def test_a_wrong_backward_pass_needs_gradients_to_show(torch):
    def straight_through(x):
        return x + (torch.tanh(x) - x).detach()

    x = torch.rand(64) + 1
    assert opgauge.check(straight_through, torch.tanh, (x,), effort=0)
    [failure] = failures(opgauge.check(straight_through, torch.tanh, (x,), effort=0, gradients=True, raises=False))
    assert failure.reason.startswith("grad_x[")


def test_a_large_example_is_judged_once_at_full_size(torch):
    def spoilt_at_the_end(x):
        rows.append(len(x))
        y = x * 2
        y[600:, -1] *= 1.0001
        return y

    rows = []
    report = opgauge.check(spoilt_at_the_end, lambda x: x * 2, (torch.randn(601, 1024),), pin=["x_1"], **QUICK)
    assert [result.case.split("/")[1] for result in failures(report)] == ["example"]
    assert np.median(rows) < 100


def cheats(torch):
    memory = {}

    def remembers(x):
        return memory.setdefault((x.data_ptr(), x.shape), x.exp()).clone()

    def reuses_its_output(x):
        return torch.exp(x, out=memory.setdefault(x.shape, torch.empty(x.shape)))

    def leaves_work(x):
        y, source = torch.zeros(x.shape), x.clone()
        threading.Thread(target=lambda: time.sleep(0.05) or y.copy_(source.exp())).start()
        return y

    class Lazy(torch.Tensor):
        pass

    return {
        "returns the result of an earlier call": remembers,
        "returns the same memory": reuses_its_output,
        "changed its input": lambda x: x.exp_().clone(),
        "changed after the call had returned": leaves_work,
        "may put its work off": lambda x: x.exp().as_subclass(Lazy),
    }


@pytest.mark.parametrize("which", range(5))
def test_the_known_ways_to_fool_a_checker_fail(torch, which):
    words, cheat = list(cheats(torch).items())[which]
    report = opgauge.check(cheat, torch.exp, (torch.randn(40),), pin=True, **QUICK | {"effort": 0.05})
    said = [part for r in failures(report) for f in r.faults for part in (f.reason, *(t.words for t in f.traits))]
    assert any(words in part for part in said), report


def test_a_case_in_which_the_reference_overflows_is_left_out():
    report = opgauge.check(softmax, unshifted, (normal(4, 30),), **QUICK | {"effort": 0.3})
    assert report
    assert "the reference itself gives NaN there" in str(report)


def test_a_nan_may_be_dropped_by_a_maximum_but_not_by_a_sum():
    def judged(candidate, reference):
        report = opgauge.check(candidate, reference, (normal(4, 30),), pin=True, shrink=0, raises=False)
        return [result.case.split("/")[1] for result in failures(report)]

    assert judged(lambda x: np.fmax(x, 0), lambda x: np.maximum(x, 0)) == []
    assert judged(lambda x: np.eye(len(x), dtype=x.dtype)[::-1] @ x, lambda x: x[::-1]) == []
    assert judged(lambda x: np.nansum(x, -1), lambda x: x.sum(-1)) == ["x_nan"]


def test_locate_names_the_innermost_module_and_ignores_rounding(torch):
    class Block(torch.nn.Module):
        gain = 1

        def __init__(self):
            super().__init__()
            self.norm, self.linear, self.act = torch.nn.LayerNorm(32), torch.nn.Linear(32, 32), torch.nn.GELU()

        def forward(self, x):
            return x * self.gain + self.act(self.linear(self.norm(x)))

    class ByErf(torch.nn.Module):
        def forward(self, x):
            return (x.float() * (1 + torch.erf(x.float() / math.sqrt(2))) / 2).to(x.dtype)

    good, inputs = torch.nn.Sequential(Block(), Block(), Block()).eval(), (torch.randn(8, 32),)
    right = copy.deepcopy(good).bfloat16()
    right[0].act = ByErf()
    assert opgauge.locate(good, right, inputs).first is None

    suspect = copy.deepcopy(good)
    suspect[0].act = ByErf()
    suspect[1].act = torch.nn.GELU("tanh")
    suspect[2].gain = 1.0001
    with torch.no_grad():
        suspect[2].linear.bias[3] += 1e-4
    table = opgauge.locate(good, suspect, inputs)
    assert table.first == "1.act"
    assert [row.name for row in table if row.status == "fail"] == ["1.act", "2.linear", "2"]
    assert all(row.replay.is_file() for row in table if row.status == "fail")
    assert "forward" not in vars(suspect[1].act)
    [path] = table.save_cases("2.linear", "cases")
    assert {*np.load(path)} == {"input", "weight", "bias"}


def test_locate_compares_a_result_that_is_a_plain_number(torch):
    class Loss(torch.nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        def forward(self, x):
            return self.factor * x.square().mean().item()

    x = torch.randn(4, 8)
    assert opgauge.locate(Loss(1), Loss(1), (x,)).first is None
    assert opgauge.locate(Loss(1), Loss(2), (x,)).first == ""


def test_locate_gives_a_module_the_mask_that_only_the_suspect_makes(torch):
    class Total(torch.nn.Module):
        def forward(self, x, mask):
            return x.cumsum(0) if mask is None else mask @ x

    class NeedsMask(torch.nn.Module):
        def forward(self, x, mask):
            return mask @ x

    class Model(torch.nn.Module):
        def __init__(self, total, mask):
            super().__init__()
            self.total, self.mask = total, mask

        def forward(self, x):
            return self.total(x, self.mask)

    good, inputs = Model(Total(), None), (torch.randn(6, 4),)
    assert opgauge.locate(good, Model(NeedsMask(), torch.ones(6, 6).tril()), inputs).first is None
    assert opgauge.locate(good, Model(NeedsMask(), torch.ones(6, 6).triu()), inputs).first == ""


@pytest.mark.parametrize(
    ("reference", "wrong"),
    [
        (lambda o, i, v: o.index_add(0, i, v), lambda o, i, v: o.index_put((i,), o[i] + v)),
        (lambda o, i, v: o.index_add(0, i, v), lambda o, i, v: o.index_add(0, i, v.half().float())),
        (lambda o, i, v: v.tanh().cumprod(1), lambda o, i, v: v.tanh().cumprod(1) * 1.001),
    ],
)
def test_a_step_without_a_rule_of_its_own_keeps_a_tight_bound(torch, reference, wrong):
    inputs = torch.linspace(-2, 2, 160).reshape(20, 8), torch.arange(30) % 7, torch.arange(240.0).sin().reshape(30, 8)
    assert not opgauge.check(wrong, reference, inputs, effort=0, raises=False)


def decayed(x, gate):
    """It reads only as much of `gate` as `x` is long."""
    y = np.zeros_like(x)
    state = 0
    for t in range(len(x)):
        state = gate[t] * state + x[t]
        y[t] = state
    return y


def test_an_input_that_is_only_sliced_follows_the_size_that_slices_it():
    found = infer_shapes(ExampleCall.of(lambda gate, x: decayed(x, gate), (normal(6), normal(6)), {}), ())
    assert found.inputs == [["gate_0"], ["gate_0"]]
    # Repeated data doesn't change a maximum either.
    found = infer_shapes(ExampleCall.of(lambda x, y: x + y.max(), (normal(6), np.arange(6.0)), {}), ())
    assert found.inputs == [["x_0"], ["y_0"]]


def test_a_loop_is_tried_past_a_chunk_or_the_report_says_that_it_was_not():
    def forgetful(x, gate):
        return np.concatenate([decayed(x[t : t + 64], gate[t : t + 64]) for t in range(0, len(x), 64)])

    inputs = normal(6), np.linspace(0.1, 0.9, 6, dtype=np.float32)
    report = opgauge.check(forgetful, decayed, inputs, **QUICK | {"effort": 0.04})
    assert [result.case for result in failures(report)] == ["decayed/past_chunks/x_0:67/float32"]
    text = str(opgauge.check(forgetful, decayed, inputs, **QUICK | {"effort": 0.01}))
    assert "x_0 was tried only up to" in text
    assert "kinds of data were tried" in text


def test_a_negative_input_stays_negative_when_it_grows():
    gate = -np.abs(normal(40))
    report = opgauge.check(lambda x: np.exp(np.maximum(x, -20)), np.exp, (gate,), pin=True, **QUICK)
    assert "exp/x_huge/float32" in [result.case for result in failures(report)]


def test_a_matrix_that_must_be_regular_may_grow():
    found = infer_shapes(ExampleCall.of(np.linalg.inv, (np.eye(4) + 0.5,), {}), ())
    assert [size.name for size in found.free] == ["a_0"]


def test_a_mask_of_integers_hides_no_whole_row():
    def mean(x, mask):
        return (x * mask).sum(-1) / np.maximum(mask.sum(-1), 1)

    def unguarded(x, mask):
        return (x * mask).sum(-1) / mask.sum(-1)

    assert opgauge.check(unguarded, mean, (normal(2, 3), np.array([[1, 1, 0], [1, 0, 0]])), **QUICK)
    all_ones = normal(2, 3).astype(np.float64), np.ones((2, 3), int)
    assert not opgauge.check(lambda x, mask: x.mean(-1), mean, all_ones, max_failures=1, **QUICK)


def test_the_report_names_the_option_for_a_candidate_that_takes_fewer_calls():
    def only_finite(x):
        return -np.asarray_chkfinite(x)

    def only_pairs(x):
        return -x.reshape(-1, 2).ravel()

    options = QUICK | {"effort": 0.3, "pin": True}
    assert "finite=True" in str(opgauge.check(only_finite, np.negative, (normal(8),), **options))
    assert opgauge.check(only_finite, np.negative, (normal(8),), finite=True, **options)
    assert "where=" in str(opgauge.check(only_pairs, np.negative, (normal(8),), max_failures=1, **QUICK))


def test_a_nan_need_not_reach_what_only_the_rounding_of_a_transform_carries_it_to():
    def shifted(x):
        return np.fft.irfft(np.fft.rfft(x) * np.fft.rfft(np.arange(len(x)) == 1), len(x)).astype(x.dtype)

    report = opgauge.check(lambda x: np.roll(x, 1), shifted, (normal(30),), pin=True, **QUICK | {"effort": 0.4})
    assert [result.status for result in report.results if "x_nan" in result.case] == ["pass"]


def test_numpy_may_take_and_give_complex_numbers():
    x = normal(3, 16).view(np.complex64)
    assert opgauge.check(lambda x: np.fft.ifft(x.conj(), norm="forward").conj(), np.fft.fft, (x,), effort=0)
    assert not opgauge.check(lambda x: np.fft.fft(x.conj()), np.fft.fft, (x,), effort=0, raises=False)


def test_two_differences_may_be_regrouped(torch):
    def log_softmax(x):
        shifted = x - x.max(-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))

    def regrouped(x):
        return x - np.logaddexp.reduce(x.astype(np.float64), -1, keepdims=True).astype(x.dtype)

    x = 3 * normal(20, 4) + 300
    assert opgauge.check(regrouped, log_softmax, (x,), effort=0)
    assert opgauge.check(lambda x: x - x.logsumexp(-1, True), torch.nn.LogSoftmax(-1), (torch.tensor(x),), effort=0)
    assert not opgauge.check(lambda x: regrouped(x) - 1e-3, log_softmax, (x,), effort=0, raises=False)


def test_a_filter_may_keep_either_of_two_equal_logits(torch):
    def keeping(rows):
        return lambda x: x.masked_fill(torch.tensor(rows) == 0, -math.inf)

    def top_one(x):
        best = x.topk(1)
        return torch.full_like(x, -math.inf).scatter(-1, best.indices, best.values)

    x = torch.tensor([[7.0, 1, 7], [5, 2, 4]])
    kept = [[1, 0, 0], [1, 0, 0]], [[0, 0, 1], [1, 0, 0]], [[1, 0, 0], [0, 0, 1]], [[0, 1, 0], [1, 0, 0]]
    verdicts = [bool(opgauge.check(keeping(rows), top_one, (x,), effort=0, raises=False)) for rows in kept]
    assert verdicts == [True, True, False, False]


def test_a_grouped_product_is_followed_with_its_gradients(torch):
    def grouped(x, w):
        return torch.nn.functional.grouped_mm(x, w, offs=torch.tensor([4, 12], dtype=torch.int32))

    def split_at(row):
        return lambda x, w: torch.cat([x[:row] @ w[0], x[row:] @ w[1]])

    inputs = torch.randn(12, 8), torch.randn(2, 8, 4)
    assert opgauge.check(split_at(4), grouped, inputs, effort=0, gradients=True)
    assert not opgauge.check(split_at(5), grouped, inputs, effort=0, raises=False)
