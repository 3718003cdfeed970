"""`Trainer(callbacks=[TensorblameCallback()])`, for Lightning."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from tensorblame.capture.tracer import trace


class TensorblameCallback(Callback):
    """Traces a `fit`. It takes the arguments of `tensorblame.trace`.

    A step's number is the trainer's `global_step` as that step begins, also after a resume.
    """

    def __init__(self, run: str | None = None, **options: Any) -> None:
        self.tracer = trace(run, **{"framework": "torch", **options})

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.tracer.start()._adopt(pl_module)

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.tracer.step(trainer.global_step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.tracer.stop()

    def on_exception(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.tracer.stop()
