import numpy as np
import paddle

import paddle_lr

paddle_lr.set_seed(0)
model = paddle.nn.Linear(4, 1)
samples = np.random.randn(64, 4).astype("float32")
loader = paddle_lr.create_dataloader(samples, "train", batch_size=16)
run = paddle_lr.Run(__file__.removesuffix(".py") + ".yaml", model, loader, progress=False)
for x in run:
    loss = (model(x) - x.sum(axis=1, keepdim=True)).square().mean()
    run.backward(loss)
    print(f"step {run.step}: loss {loss.item():.3f}")
