import paddle


def load_model(config, model, optimizer):
    if not (done := config["Global"]["checkpoints"]):
        return {}
    weights, state = paddle.load(f"epoch_{done}")
    model.set_state_dict(weights)
    optimizer.set_state_dict(state)
    return {"start_epoch": done + 1}
