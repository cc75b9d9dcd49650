"""Tunes a soft prompt and the BERT under it with PaddleNLP's `PromptTrainer`, from a section with groups."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import paddle
from bert import load_masked_lm, load_tokenizer
from paddlenlp.datasets import MapDataset
from paddlenlp.prompt import (
    ManualVerbalizer,
    PromptModelForSequenceClassification,
    PromptTrainer,
    PromptTuningArguments,
    SoftTemplate,
)
from reviews import Review, few_shot_split, read_reviews
from train import HERE, LABEL_WORDS, MAX_TOKENS, positive

import paddle_lr

PROMPT = "{'text': 'text'}{'soft': 'It was'}{'mask'}{'hard': '.'}"


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, default=HERE / "reviews.tsv", help="TSV or CSV with a text and a label of 0 or 1")
    add("--config", type=Path, default=HERE / "soft_prompt.yaml", help="YAML with an OPTIMIZER section")
    add("--model", default="google-bert/bert-base-uncased", help="a BERT on Hugging Face, or a folder")
    add("--shots", type=positive, default=16, help="training rows of each class")
    add("--epochs", type=positive, default=5)
    add("--output-dir", default="output/soft_prompt", help="where the trainer keeps its last checkpoint")
    add("--overwrite-output", action="store_true", help="allow an output folder that is not empty")
    add("--resume", help="a checkpoint folder to continue from")
    return parser.parse_args()


def prompt_model(name: str) -> PromptModelForSequenceClassification:
    tokenizer = load_tokenizer(name)
    network = load_masked_lm(name)
    template = SoftTemplate(PROMPT, tokenizer, MAX_TOKENS, network.get_input_embeddings())
    return PromptModelForSequenceClassification(network, template, ManualVerbalizer(LABEL_WORDS, tokenizer))


def dataset_of(reviews: list[Review]) -> MapDataset:
    return MapDataset([{"text": review.text, "labels": review.label} for review in reviews])


def accuracy(predictions: Any) -> dict[str, float]:
    return {"accuracy": float((predictions.predictions.argmax(axis=-1) == predictions.label_ids).mean())}


def main() -> None:
    args = parse_args()
    if not args.resume:
        paddle_lr.check_args(args)
    train_rows, test_rows = few_shot_split(read_reviews(args.data), args.shots, 200, seed=0)
    paddle_lr.set_seed(0)
    model = prompt_model(args.model)
    settings = PromptTuningArguments(
        args.output_dir,
        device=paddle.get_device().split(":")[0],
        num_train_epochs=args.epochs,
        max_seq_length=MAX_TOKENS,
        save_strategy="epoch",
        save_total_limit=1,
        report_to=["none"],
    )
    trainer = PromptTrainer(
        model,
        model.template.tokenizer,
        paddle.nn.CrossEntropyLoss(),
        settings,
        train_dataset=dataset_of(train_rows),
        eval_dataset=dataset_of(test_rows),
        compute_metrics=accuracy,
    )
    paddle_lr.configure_trainer(trainer, args.config)

    before = trainer.evaluate()["eval_accuracy"]
    trainer.train(args.resume)
    after = trainer.evaluate()["eval_accuracy"]
    print(f"accuracy before {before:.3f}, accuracy after {after:.3f}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
