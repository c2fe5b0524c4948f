"""The losses against loops written from their formulas, and against closed forms."""

import math

import pytest
import torch
import torch.nn.functional as F

import losses


def cos(a, b):
    return float(a @ b / (a.norm() * b.norm()))


def pick(positive, others):
    return -math.log(math.exp(positive) / (math.exp(positive) + sum(map(math.exp, others))))


def mean(values):
    return sum(values) / len(values)


@pytest.mark.parametrize("n", [1, 2, 5])
def test_nt_xent_follows_its_formula_at_any_batch_size(n):
    z = torch.randn(2 * n, 6) * 3
    terms = []
    for i in range(2 * n):
        twin = (i + n) % (2 * n)
        terms.append(
            pick(cos(z[i], z[twin]) / 0.3, [cos(z[i], z[k]) / 0.3 for k in range(2 * n) if k not in (i, twin)])
        )
    assert losses.nt_xent(z[:n], z[n:], 0.3).item() == pytest.approx(mean(terms), abs=1e-5)


def test_nt_xent_has_its_known_values_and_does_not_overflow():
    same = torch.ones(4, 3)
    assert losses.nt_xent(same, same, 0.01).item() == pytest.approx(math.log(7), abs=1e-4)
    assert losses.nt_xent(torch.eye(4), torch.eye(4), 0.5).item() == pytest.approx(0.594438, abs=1e-6)


def test_info_nce_follows_its_formula():
    query, key, negatives = torch.randn(4, 6), torch.randn(4, 6) * 2, torch.randn(7, 6) * 5
    terms = [pick(cos(q, k) / 0.2, [cos(q, x) / 0.2 for x in negatives]) for q, k in zip(query, key, strict=True)]
    assert losses.info_nce(query, key, negatives, 0.2).item() == pytest.approx(mean(terms), abs=1e-5)


def test_byol_is_the_squared_distance_of_unit_vectors():
    p, z = torch.randn(5, 6), torch.randn(5, 6) * 4
    terms = [float((a / a.norm() - b / b.norm()).square().sum()) for a, b in zip(p, z, strict=True)]
    assert losses.byol(p, z).item() == pytest.approx(mean(terms), abs=1e-5)


def test_deep_infomax_follows_both_formulas():
    summary, patches = torch.randn(3, 4), torch.randn(3, 5, 4)
    own = [[float(summary[i] @ patch) / 2 for patch in patches[i]] for i in range(3)]
    others = [[float(summary[i] @ patch) / 2 for j in range(3) if j != i for patch in patches[j]] for i in range(3)]
    jsd = mean([math.log1p(math.exp(-s)) for row in own for s in row])
    jsd += mean([math.log1p(math.exp(s)) for row in others for s in row])
    infonce = mean([pick(s, others[i]) for i in range(3) for s in own[i]])
    assert losses.deep_infomax(summary, patches, "jsd").item() == pytest.approx(jsd, abs=1e-5)
    assert losses.deep_infomax(summary, patches, "infonce").item() == pytest.approx(infonce, abs=1e-5)


@pytest.mark.parametrize("logit", [20.0, 200.0])
def test_deep_infomax_stays_finite_where_a_sigmoid_saturates(logit):
    summary = torch.full((2, 1), logit, requires_grad=True)
    loss = losses.deep_infomax(summary, torch.ones(2, 3, 1))
    loss.backward()
    assert loss.item() == pytest.approx(logit) and summary.grad.isfinite().all()


def test_cpc_follows_its_formula_and_skips_padding():
    lengths = [5, 3, 1]
    predictions, frames = torch.randn(3, 5, 2, 4), torch.randn(3, 5, 4)
    real = [(i, t) for i in range(3) for t in range(lengths[i])]
    terms = []
    for i, t in real:
        for k in (1, 2):
            if (i, t + k) in real:
                scores = {place: float(predictions[i, t, k - 1] @ frames[place]) for place in real}
                terms.append(pick(scores.pop((i, t + k)), scores.values()))
    valid = torch.arange(5) < torch.tensor(lengths)[:, None]
    assert losses.cpc(predictions, frames, valid).item() == pytest.approx(mean(terms), abs=1e-5)


CALLS = {
    "nt_xent": lambda a, b: losses.nt_xent(a, b, 0.1),
    "info_nce": lambda a, b: losses.info_nce(a, b, negatives=b, temperature=0.1),
    "byol": losses.byol,
    "deep_infomax": lambda a, b: losses.deep_infomax(a[:4], b.view(4, 2, 16)),
    "cpc": lambda a, b: losses.cpc(a.view(2, 4, 1, 16), b.view(2, 4, 16), torch.ones(2, 4, dtype=torch.bool)),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_losses_are_float32_under_autocast_even_for_a_zero_embedding(name, dtype):
    a, b = torch.randn(2, 8, 16).to(dtype)
    a[0] = 0
    with torch.amp.autocast("cpu", dtype=dtype):
        loss = CALLS[name](a, b)
    assert loss.dtype == torch.float32 and loss.isfinite()
    assert loss == CALLS[name](a.float(), b.float())


def test_nt_xent_never_builds_more_than_its_matrix_of_logits():
    z = torch.randn(64, 512)
    with torch.profiler.profile(profile_memory=True) as profile:
        losses.nt_xent(z, z, 0.5)
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest <= 4 * 128 * 512  # broadcasting would take 128 times this


@pytest.mark.parametrize(("correlation", "dimensions"), [(0.0, 2), (0.5, 2), (0.7, 2), (0.999, 8)])
def test_infonce_estimates_small_mutual_information_and_never_passes_log_n(correlation, dimensions):
    n, noise = 256, 1 - correlation**2
    information = -dimensions / 2 * math.log(noise)
    estimates = []
    for _ in range(20):
        x = torch.randn(n, dimensions).double()
        y = correlation * x + noise**0.5 * torch.randn_like(x)
        # The best critic, log p(y | x) / p(y), is a dot product once each side has one more coordinate.
        summary = F.pad(x * correlation / noise, (0, 1), value=1.0) * (dimensions + 1) ** 0.5
        patch = torch.cat([y, -(correlation**2) / (2 * noise) * y.square().sum(dim=1, keepdim=True)], dim=1)
        estimates.append(math.log(n) - losses.deep_infomax(summary, patch[:, None], "infonce").item())
    assert max(estimates) <= math.log(n)
    assert mean(estimates) == pytest.approx(min(information, math.log(n)), abs=0.05)


def test_simsiam_follows_its_formula():
    p, z = torch.randn(2, 5, 4)
    assert losses.simsiam(p, z).item() == pytest.approx(mean([-cos(a, b) for a, b in zip(p, z, strict=True)]))


def test_barlow_twins_follows_its_formula():
    z1, z2 = 100 * torch.randn(2, 9, 4, dtype=torch.double) + 7
    correlation = torch.corrcoef(torch.cat([z1, z2], dim=1).T)[:4, 4:].tolist()
    terms = [(1 - c) ** 2 if i == j else 0.0051 * c**2 for i, row in enumerate(correlation) for j, c in enumerate(row)]
    assert losses.barlow_twins(z1, z2).item() == pytest.approx(sum(terms))


def test_vicreg_follows_its_formula_and_logs_its_terms():
    (z1, z2), logged = torch.randn(2, 9, 4, dtype=torch.double), {}
    expected = {"invariance": (z1 - z2).square().sum().item() / 36, "variance": 0, "covariance": 0}
    for C in torch.cov(z1.T).tolist(), torch.cov(z2.T).tolist():
        expected["variance"] += mean([max(0, 1 - math.sqrt(C[i][i] + 1e-4)) for i in range(4)]) / 2
        expected["covariance"] += sum(C[i][j] ** 2 for i in range(4) for j in range(4) if i != j) / 4
    loss = losses.vicreg(z1, z2, log=logged.update)
    assert {name: term.item() for name, term in logged.items()} == pytest.approx(expected)
    assert loss.item() == pytest.approx(
        25 * expected["invariance"] + 25 * expected["variance"] + expected["covariance"]
    )


def test_the_positive_wins_where_it_is_nearest_and_never_in_a_collapse():
    def wins(loss, *arguments):
        loss(*arguments, log=(logged := {}).update)
        return logged["positive_wins"].float().mean().item()

    eye, same = torch.eye(4), torch.ones(4, 4)
    half_right = eye[[0, 1, 3, 2]]
    assert wins(losses.nt_xent, eye, half_right, 0.5) == 0.5
    assert wins(losses.info_nce, eye, half_right, torch.ones(1, 4), 0.5) == 0.5
    assert wins(losses.deep_infomax, eye, half_right[:, None]) == 0.5
    assert wins(
        losses.cpc, eye[None, [1, 2, 0, 0], None], eye[None], torch.ones(1, 4, dtype=torch.bool)
    ) == pytest.approx(2 / 3)
    assert wins(losses.info_nce, same, same, same, 0.5) == 0 and wins(losses.nt_xent, same, same, 0.5) <= 2 / 8
