"""Few-shot prompt tuning of BERT for sentiment. Runs as it is, or under `python -m paddle.distributed.launch`."""

from __future__ import annotations

import argparse
import difflib
import statistics
import sys
from functools import partial
from pathlib import Path
from typing import Any

import paddle
import paddle.distributed as dist
from bert import load_masked_lm, load_tokenizer
from paddlenlp.prompt import (
    ManualTemplate,
    ManualVerbalizer,
    PromptDataCollatorWithPadding,
    PromptModelForSequenceClassification,
)
from reviews import Review, few_shot_split, read_reviews
from tqdm import tqdm

import paddle_lr

HERE = Path(__file__).parent
PROMPT = "{'text': 'text'}{'hard': 'It was'}{'mask'}{'hard': '.'}"
LABEL_WORDS = {0: "terrible", 1: "great"}
MAX_TOKENS = 128
EVAL_BATCH_SIZE = 16


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, default=HERE / "reviews.tsv", help="TSV or CSV with a text and a label of 0 or 1")
    add("--config", type=Path, default=HERE / "config.yaml", help="YAML with epochs, batch_size and OPTIMIZER")
    add("--model", default="google-bert/bert-base-uncased", help="a BERT on Hugging Face, or a folder")
    add("--shots", type=positive, default=16, help="training rows of each class")
    add("--test-size", type=positive, default=200, help="at most this many other rows are scored")
    add("--seeds", type=int, nargs="+", default=[0], help="one run for each")
    add("--output-dir", type=Path, help="where to save each run's weights")
    add("--overwrite-output", action="store_true", help="allow an output folder that is not empty")
    add("--save-every", type=positive, metavar="UPDATES", help="keep checkpoints in the output folder")
    add("--resume", action="store_true", help="continue from the output folder's checkpoints, where there are any")
    args = parser.parse_args()
    if (args.save_every or args.resume) and not args.output_dir:
        parser.error("--save-every and --resume need --output-dir")
    args.overwrite_output |= args.resume
    return args


def setting(config: dict[str, Any], key: str, default: int) -> int:
    if key not in config:
        typos = difflib.get_close_matches(key, [str(name) for name in config], cutoff=0.7)
        if typos:
            raise paddle_lr.ConfigError(f"unknown key (did you mean {key!r}?)", ascii(typos[0]))
    value = config.get(key, default)
    if type(value) is not int or value < 1:
        raise paddle_lr.ConfigError(f"must be a whole number of at least 1, got {value!r}", key)
    return value


def say(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def make_loader(reviews: list[Review], mode: str, batch_size: int, template: ManualTemplate) -> paddle.io.DataLoader:
    return paddle_lr.create_dataloader(
        [{"text": review.text, "labels": review.label} for review in reviews],
        mode,
        batch_size,
        batchify_fn=PromptDataCollatorWithPadding(template.tokenizer, return_tensors="np", return_attention_mask=True),
        trans_fn=partial(paddle_lr.convert_example, template=template),
        shard=True,
    )


@paddle.no_grad()
def accuracy(model: paddle.nn.Layer, loader: paddle.io.DataLoader) -> float:
    model.eval()
    hits = []
    for batch in tqdm(loader, "scoring", leave=False, disable=dist.get_rank() != 0):
        labels = batch.pop("labels")
        hits += (model(**batch, return_dict=True).logits.argmax(axis=-1) == labels).tolist()
    return statistics.mean(paddle_lr.gather_predictions(hits, loader))


def tune(args: argparse.Namespace, config: dict[str, Any], reviews: list[Review], seed: int) -> tuple[float, float]:
    """Return the accuracy before and after tuning."""
    batch_size = setting(config, "batch_size", 8)
    if batch_size % dist.get_world_size():
        raise paddle_lr.ConfigError(f"{batch_size} cannot be split over {dist.get_world_size()} ranks", "batch_size")
    train_rows, test_rows = few_shot_split(reviews, args.shots, args.test_size, seed)
    paddle_lr.set_seed(seed + dist.get_rank())  # Each rank has its own dropout; the loader keeps them on one order.

    tokenizer = load_tokenizer(args.model)
    template = ManualTemplate(PROMPT, tokenizer, MAX_TOKENS)
    verbalizer = ManualVerbalizer(LABEL_WORDS, tokenizer)
    model = PromptModelForSequenceClassification(load_masked_lm(args.model), template, verbalizer)
    train_loader = make_loader(train_rows, "train", batch_size // dist.get_world_size(), template)
    test_loader = make_loader(test_rows, "eval", EVAL_BATCH_SIZE, template)
    before = accuracy(model, test_loader)
    say(f"seed {seed}: accuracy before {before:.3f}, on {len(test_rows)} rows")

    model.train()
    parallel = paddle.DataParallel(model) if dist.get_world_size() > 1 else model
    checkpoints = args.output_dir / f"checkpoints-{seed}" if args.save_every or args.resume else None
    run = paddle_lr.Run(config, parallel, train_loader, output_dir=checkpoints, save_every=args.save_every)
    for batch in run:
        run.backward(parallel(**batch, return_dict=True).loss)
    after = accuracy(model, test_loader)
    say(f"seed {seed}: accuracy after {after:.3f}, from {len(train_rows)} other rows")
    if args.output_dir and dist.get_rank() == 0:
        paddle.save(model.state_dict(), str(args.output_dir / f"seed-{seed}.pdparams"))
    return before, after


def main() -> None:
    args = parse_args()
    if dist.get_world_size() > 1:
        dist.init_parallel_env()
    config = paddle_lr.load_config(args.config)
    reviews = read_reviews(args.data)
    if "max_steps" not in config:
        config["epochs"] = setting(config, "epochs", 5)
    if args.output_dir:
        paddle_lr.check_args(args)
    before, after = zip(*(tune(args, config, reviews, seed) for seed in args.seeds))
    if len(args.seeds) > 1:
        say(f"mean accuracy: before {statistics.mean(before):.3f}, after {statistics.mean(after):.3f}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
