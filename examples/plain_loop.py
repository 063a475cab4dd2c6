"""Any loop, measured as tqdm would wrap it. Afterwards: recorders report runs/plain-loop"""

import numpy as np

from trainer_hooks.loop import measure

random = np.random.default_rng(0)
truth, weights = random.normal(size=256), np.zeros(256)
inputs = (random.normal(size=(512, 256)) for _ in range(200))

batches = measure(inputs, run="plain-loop")
for x in batches:
    error = x @ weights - x @ truth
    weights -= 0.1 * x.T @ error / len(x)
    batches.log(loss=np.mean(error**2))
