"""`Trainer(..., callbacks=[TensorblameCallback()])`, for Hugging Face Transformers."""

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from tensorblame.capture.tracer import trace


class TensorblameCallback(TrainerCallback):
    """Traces a `train`. It takes the arguments of `tensorblame.trace`.

    A step's number is the trainer's `global_step` as that step begins, also after a resume.
    """

    def __init__(self, run: str | None = None, **options: Any) -> None:
        self.tracer = trace(run, **{"framework": "torch", **options})

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self.tracer.start().step(state.global_step)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self.tracer.step(state.global_step)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self.tracer.stop()
