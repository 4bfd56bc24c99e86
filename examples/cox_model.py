"""A Cox model on shares: how age affects survival after a heart transplant, at Stanford.

Nobody sees a patient's times, or their order. Only the estimates and their errors are revealed.
"""

import torch
from statsmodels.datasets import heart
from torch.autograd import grad

import hushtorch as sy


def fit_cox(x, time, died, steps=5):
    """The coefficients and their standard errors, by Newton's method. Ties are as in Breslow's."""
    time, order = time.sort(descending=True)
    scale = x.std(0)
    x, died = ((x - x.mean(0)) / scale)[order], died[order]
    # Those at risk at a death are all the rows up to the last one with the same time.
    last_at_risk = torch.searchsorted(-time, -time, right=True) - 1

    weights = x.new_zeros(x.shape[1], requires_grad=True)
    for _step in range(steps):
        risk = x @ weights
        loss = (died * (risk.logcumsumexp(0)[last_at_risk] - risk)).sum()
        (gradient,) = grad(loss, weights, create_graph=True)
        hessian = torch.stack([grad(each, weights, retain_graph=True)[0] for each in gradient])
        covariance = torch.linalg.inv(hessian)
        weights = (weights - covariance @ gradient).detach().requires_grad_()
    return weights.detach() / scale, covariance.diagonal().sqrt() / scale


if __name__ == "__main__":
    patients = heart.load_pandas().data
    patients["over 50"] = patients["age"] > 50
    names = ["age", "over 50"]
    columns = patients[names], patients["survival"], patients["censors"]

    with sy.local_cluster("alice", "bob", "dealer") as (alice, bob, dealer):
        x, time, died = (
            sy.share(torch.tensor(each.to_numpy(float)), alice, bob, crypto_provider=dealer)
            for each in columns
        )
        coefficients, errors = (each.decrypt() for each in fit_cox(x, time, died))

    for name, coefficient, error in zip(names, coefficients, errors, strict=True):
        print(f"{name}: {coefficient:.4f} +- {error:.4f}")
