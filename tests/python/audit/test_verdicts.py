"""The classic Mac failures and the other rules. Expected verdicts come from torch's sources and macOS wheels."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tinsmith import replace_sdpa
from tinsmith.audit import attention, mps_audit

NEWER_KERNELS = torch.__version__ >= "2.16"
FUSED_PREFILL = torch.__version__ >= "2.13"
STORES_FLOAT8 = torch.__version__ >= "2.15"


def kinds(function):
    with mps_audit() as report:
        function()
    return [finding.kind for finding in report.findings]


def test_float_input_with_bf16_convolution_bias():
    layer = nn.Conv2d(3, 4, 3).bfloat16()
    with pytest.raises(RuntimeError, match="should be the same"), mps_audit() as report:
        layer(torch.ones(1, 3, 8, 8))
    (finding,) = report.findings
    assert (finding.kind, finding.op) == ("mixed-dtypes", "conv2d")
    assert "float32 and bfloat16" in finding.message


def test_autocast_mends_the_convolution():
    layer = nn.Conv2d(3, 4, 3).bfloat16()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert kinds(lambda: layer(torch.ones(1, 3, 8, 8)).sum().backward()) == []


def test_isin_promotes_integer_dtypes():
    assert kinds(lambda: torch.isin(torch.arange(5, dtype=torch.int32), torch.tensor([2, 3]))) == []


@pytest.mark.parametrize(("phase_dtype", "expected"), [(torch.float32, set()), (torch.float64, {"float64"})])
def test_complex_rope_fails_only_with_float64_phases(phase_dtype, expected):
    def rotate():
        phases = torch.outer(torch.arange(6), 0.1 ** torch.arange(4, dtype=phase_dtype))
        pairs = torch.view_as_complex(torch.ones(2, 6, 4, 2, requires_grad=True))
        torch.view_as_real(pairs * torch.polar(torch.ones_like(phases), phases)).sum().backward()

    assert set(kinds(rotate)) == expected


def test_complex_phases_may_be_padded():
    assert kinds(lambda: nn.utils.rnn.pad_sequence([torch.ones(n, dtype=torch.complex64) for n in (2, 3)])) == []


def test_weight_norm_has_kernels_both_ways():
    layer = nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 3))
    assert kinds(lambda: layer(torch.ones(1, 3, 8)).sum().backward()) == []


# `empty` touches no page, so these cost no memory.
@pytest.mark.parametrize(
    ("length", "dtype", "expected"),
    [(4096, torch.float32, ["too-large"]), (4095, torch.float32, []), (4096, torch.bfloat16, [])],
)
def test_score_tensor_of_4_gib(length, dtype, expected):
    assert kinds(lambda: torch.empty(2, 32, length, length, dtype=dtype)) == expected


@pytest.mark.parametrize("dropout", [0.1, 0.0])
def test_attention_whose_scores_would_take_4_gib(dropout):
    heads = torch.empty(2, 32, 4096, 64, dtype=torch.bfloat16, device="meta", requires_grad=True)
    found = [problem.kind for problem in attention.problems(heads, heads, heads, dropout_p=dropout)]
    assert found == ["stored-scores", "too-large"]


def attend(*, training, queries=16, width=64, **options):
    query = torch.ones(1, 2, queries, width, requires_grad=training)
    key = torch.ones(1, 2, 16, width)
    output = functional.scaled_dot_product_attention(query, key, key, **options)
    if training:
        output.sum().backward()


@pytest.mark.parametrize(
    ("options", "stored"),
    [
        ({"training": True}, True),
        ({"training": True, "dropout_p": 0.1}, True),
        ({"training": False, "is_causal": True}, not FUSED_PREFILL),
        ({"training": False, "width": 24}, not NEWER_KERNELS),
        ({"training": False, "queries": 1}, False),
    ],
)
def test_stored_scores(options, stored):
    assert kinds(lambda: attend(**options)) == (["stored-scores"] if stored else [])


def test_attention_dropout_without_gradients():
    assert kinds(lambda: attend(training=False, dropout_p=0.1)) == ["stored-scores" if NEWER_KERNELS else "arguments"]


def test_attention_forced_onto_the_math_path_stores_scores():
    with sdpa_kernel(SDPBackend.MATH):
        assert kinds(lambda: attend(training=not NEWER_KERNELS)) == ["stored-scores"]


def test_the_remedy_for_training_works():
    with replace_sdpa():
        assert kinds(lambda: attend(training=True)) == []


def test_attention_inside_torchs_own_layer_is_judged():
    layer = nn.MultiheadAttention(16, 2, dropout=0.1)
    tokens = torch.ones(12, 1, 16)
    assert kinds(lambda: layer(tokens, tokens, tokens, need_weights=False)) == ["stored-scores"]


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda: torch.ones(3, dtype=torch.float64), "float64"),
        (lambda: torch.ones(3).double(), "float64"),
        (lambda: torch.tensor([1.0, 2.0], dtype=torch.float64), "float64"),
        (lambda: torch.ones(3, dtype=torch.complex128), "float64"),
        (lambda: torch.ones(3).sum(dtype=torch.float64), "float64"),
        (lambda: torch.float_power(torch.ones(3), 2), "float64"),
        (lambda: torch.ones(3).to(torch.float8_e5m2), "float8"),
        (lambda: torch.special.ndtri(torch.full((3,), 0.5)), "missing-op"),
        (lambda: torch.mode(torch.ones(3)), "missing-op"),
        (lambda: torch.eye(3).to_sparse_csr(), "missing-op"),
        (lambda: torch.renorm(torch.ones(3, 3, dtype=torch.complex64), 2, 0, 1), "complex"),
        (lambda: functional.linear(torch.ones(2, 3, dtype=torch.int32), torch.ones(2, 3, dtype=torch.int32)), "dtype"),
    ],
)
def test_each_kind(function, kind):
    assert set(kinds(function)) == {kind}


def test_float8_is_for_storage_at_best():
    assert kinds(lambda: torch.ones(3).to(torch.float8_e4m3fn).float()) == ([] if STORES_FLOAT8 else ["float8"])
    stored = torch.ones(3, 3).to(torch.float8_e4m3fn)
    assert kinds(lambda: stored * stored) == ["float8"]


def test_mixed_layer_norm_until_torch_mended_it():
    found = kinds(lambda: nn.LayerNorm(4)(torch.ones(2, 4, dtype=torch.bfloat16)))
    assert found == ([] if torch.__version__ >= "2.14" else ["mixed-dtypes"])


@pytest.mark.parametrize(("size", "refused"), [(3, torch.__version__ < "2.16"), (4, False)])
def test_uneven_adaptive_pooling(size, refused):
    found = kinds(lambda: functional.adaptive_avg_pool2d(torch.ones(1, 1, 8, 8), size))
    assert found == (["arguments"] if refused else [])


def test_custom_ops():
    with torch.library._scoped_library("tinsmith", "FRAGMENT") as ours:
        with torch.library._scoped_library("audit_test", "FRAGMENT") as theirs:
            for library in (ours, theirs):
                library.define("audit_probe(Tensor x) -> Tensor")
                library.impl("audit_probe", lambda x: x.double().float(), "CPU")
            theirs.define("portable(Tensor x) -> Tensor")
            theirs.impl("portable", lambda x: x.double().float(), "CompositeExplicitAutograd")
            assert kinds(lambda: torch.ops.audit_test.audit_probe(torch.ones(3))) == ["missing-op"]
            assert kinds(lambda: torch.ops.audit_test.portable(torch.ones(3))) == ["float64"]
        assert kinds(lambda: torch.ops.tinsmith.audit_probe(torch.ones(3))) == []
