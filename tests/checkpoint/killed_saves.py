"""Kills a process at random moments while it saves, and loads what is left. Takes a folder and a number of kills."""

import os
import random
import signal
import sys
import time
from itertools import count
from pathlib import Path

import paddle

import paddle_lr


def main(folder, kills):
    model, moments = paddle.nn.Linear(400, 400), random.Random(0)
    parts = {"model": model, "optimizer": paddle.optimizer.SGD(0.1, model.parameters())}
    ones, interrupted = model.weight.numpy() * 0 + 1, 0

    def save(number):
        model.weight.set_value(ones * number)
        paddle_lr.save_checkpoint(folder, **parts, extra=number)

    save(0)
    start = time.perf_counter()
    save(0)
    seconds = time.perf_counter() - start
    for _ in range(kills):
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            try:
                os.write(writer, b".")
                for number in count(1):
                    save(number)
            finally:
                os._exit(1)
        os.read(reader, 1)
        time.sleep(moments.uniform(0, 4 * seconds))
        os.kill(child, signal.SIGKILL)
        assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
        interrupted += len(os.listdir(folder)) > 2
        number = paddle_lr.load_checkpoint(folder, **parts)
        assert (model.weight.numpy() == number).all()
    save(0)
    print(kills, interrupted, sum(path.is_file() for path in Path(folder).rglob("*")))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
