"""A PyTorch loop that saves and resumes. Afterwards: recorders report runs/pytorch-loop"""

import os

import torch
from torch.utils.data import DataLoader, TensorDataset

from recorders import measurement
from trainer_hooks.pytorch import measure

x = torch.randn(2048, 64)
loader = DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size=64, shuffle=True)
model = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.ReLU(), torch.nn.Linear(512, 1))
optimizer = torch.optim.AdamW(model.parameters())

loader = measure(loader, optimizer, model, run="pytorch-loop")

if os.path.exists("checkpoint.pt"):
    with measurement.phase("checkpoint_restore"):
        weights, state = torch.load("checkpoint.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)

for _epoch in range(3):
    for inputs, targets in loader:
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loader.log(loss=loss)
    with measurement.phase("checkpoint_save"):
        torch.save((model.state_dict(), optimizer.state_dict()), "checkpoint.pt")
