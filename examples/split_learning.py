"""Split learning. alice has the inputs and the first layer, and bob the labels and the last."""

import torch
from torch import nn

import hushtorch as sy

hook = sy.TorchHook(torch)
torch.manual_seed(0)
points = torch.randn(600, 2)
is_far = (points.norm(dim=1) > 1.2).long()

front, back = nn.Sequential(nn.Linear(2, 32), nn.ReLU()), nn.Linear(32, 2)
model = nn.Sequential(front, back)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

with sy.local_cluster("alice", "bob") as (alice, bob):
    x, y = points[:400].send(alice), is_far[:400].send(bob)
    front.send(alice)
    back.send(bob)
    for _step in range(100):
        optimizer.zero_grad()
        features = front(x).move(bob, requires_grad=True)
        nn.functional.cross_entropy(back(features), y).backward()
        optimizer.step()
    model.get()

print(f"Accuracy: {(model(points[400:]).argmax(1) == is_far[400:]).float().mean():.1%}")
