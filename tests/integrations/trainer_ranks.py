"""What each of two ranks runs under sharding stage 1."""

import pickle
import warnings
from pathlib import Path

import paddle

from tests.integrations.trainers import IS_FORMERS, IS_NLP_2, SECTIONS, arguments, halves, llama, trained

SHARDING = {"sharding": "stage1"} | (
    {"sharding_parallel_size": 2, "split_param": False} if IS_FORMERS else {"sharding_parallel_degree": 2}
)
CLIPS = {
    "none": None,
    "global_norm": {"name": "ClipGradByGlobalNorm", "value": 0.01},
    "value": {"name": "ClipGradByValue", "value": 0.001},
}
RESUMED = [("mixed", "plain"), ("SGD", "unified_checkpoint")]
RESUMED += [] if IS_NLP_2 else [("AdamW", "unified_checkpoint"), ("mixed", "unified_checkpoint")]
REFUSED = ["flex_checkpoint", "sharding_io"]
# PaddleFormers logs the gradients' norm only under these. At the level O1, the weights stay in float32.
MASTER_GRADIENTS = {"bf16": True, "amp_master_grad": True}


def clipped(clip):
    """SGD, unlike AdamW, shows the size of the gradient."""
    return SECTIONS["SGD"] | {"grad_clip": CLIPS[clip]}


def main():
    found = {clip: trained(llama, arguments("out", save_strategy="no", **SHARDING), clipped(clip)) for clip in CLIPS}
    for name, checkpoint_format in RESUMED:
        folder = f"{name}_{checkpoint_format}"
        whole = trained(llama, arguments(folder, checkpoint_format, **SHARDING), SECTIONS[name])
        paddle.distributed.barrier()
        args = arguments("out", checkpoint_format, save_strategy="no", **SHARDING)
        found[name, checkpoint_format] = whole, trained(llama, args, SECTIONS[name], f"{folder}/checkpoint-3")
    if IS_NLP_2:
        with warnings.catch_warnings(record=True) as caught:
            trained(llama, arguments("out", "unified_checkpoint", **SHARDING), SECTIONS["AdamW"])
        found["warnings"] = [str(warning.message) for warning in caught]
    if IS_FORMERS:
        for clip in CLIPS:
            args = arguments("out", save_strategy="no", **SHARDING, **MASTER_GRADIENTS)
            found[clip, "master gradients"] = trained(lambda: halves("float32"), args, clipped(clip))
        for checkpoint_format in REFUSED:
            try:
                trained(llama, arguments("out", checkpoint_format, save_steps=100, **SHARDING), SECTIONS["LARS"])
            except ValueError as error:
                found[checkpoint_format] = str(error)
    Path(f"{paddle.distributed.get_rank()}.pickle").write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main()
