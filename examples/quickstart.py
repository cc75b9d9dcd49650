import paddle

import paddle_lr

model, x = paddle.nn.Linear(4, 1), paddle.randn([64, 4])
optimizer, scheduler = paddle_lr.from_config(__file__.removesuffix(".py") + ".yaml", model, num_iters=10)
for step in range(10):
    (loss := (model(x) - x.sum(axis=1, keepdim=True)).square().mean()).backward()
    print(f"step {step}: rate {scheduler():.4f}, loss {float(loss):.3f}")
    optimizer.step()
    optimizer.clear_grad()
    scheduler.step()
