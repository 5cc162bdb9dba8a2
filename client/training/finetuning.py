"""A whole run of `layerswarm finetune`, from its data to its folder."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path

from layerswarm.client.errors import ContextLengthError
from layerswarm.client.runtime import Runtime
from layerswarm.client.training.dataset import Example, read_conversations
from layerswarm.client.training.folder import LOSSES_FILE, RunFolder
from layerswarm.client.training.recipe import Recipe
from layerswarm.client.training.trainer import Adam, Trainer
from layerswarm.common.errors import explain_missing_extra
from layerswarm.common.extras import has_extra
from layerswarm.model.adapters.files import save_adapter
from layerswarm.model.adapters.new import new_adapter

log = logging.getLogger(__name__)


def _digest(examples: Sequence[Example]) -> str:
    return hashlib.sha256(b"".join(example.line_digest for example in examples)).hexdigest()


class Finetuning:
    """Making one reads the data and any checkpoint, so do that on another thread.

    Without a file for `validation`, some of the data's lines are held out.
    """

    def __init__(self, runtime: Runtime, data: Path, out: Path, recipe: Recipe, validation: Path | None) -> None:
        spec = runtime.spec
        lora, self._peft_config = new_adapter(
            runtime.checkpoint, recipe.rank, recipe.alpha, recipe.modules, recipe.seed
        )
        conversations = read_conversations(data, runtime.tokenizer, spec.context)
        if validation is None:
            conversations, held_out = recipe.hold_out(conversations)
        else:
            held_out = read_conversations(validation, runtime.tokenizer, spec.context)
        self.examples = list(chain.from_iterable(conversations))
        self.held_out = list(chain.from_iterable(held_out))
        self.recipe = recipe
        self.step_count = recipe.step_count(len(self.examples))
        settings = {
            "model": runtime.checkpoint.config_key,
            "data set": _digest(self.examples),
            "--rank": recipe.rank,
            "--modules": sorted(recipe.modules),
            "--batch-size": recipe.batch_size,
            "--seed": recipe.seed,
        }
        self.folder = RunFolder(out, settings)
        adam = Adam.for_tensors(lora.tensors)
        self.losses = self.folder.resume(lora.tensors, adam)
        self.trainer = Trainer(runtime.passes, lora, adam, spec.layer_count)
        self._saved_steps = self.steps_done
        self._can_plot = has_extra("plot")

    @property
    def steps_done(self) -> int:
        return len(self.losses.training)

    async def run(self, on_progress: Callable[[], None] = lambda: None) -> None:
        """Train until `step_count`. However it ends, the steps that were done are saved."""
        if not self._can_plot:
            log.info("The losses go only to %s. %s", LOSSES_FILE, explain_missing_extra("Their plot", "plot"))
        try:
            if self.steps_done < self.step_count:
                await self._check_longest()
            if not self.steps_done:
                await self._validate()
            while self.steps_done < self.step_count:
                await self._step()
                on_progress()
            await self._validate()
            self._save()
        finally:
            self.trainer.release()
            if self.steps_done > self._saved_steps:
                self._save()

    async def _check_longest(self) -> None:
        """Otherwise it would end the run at the step that reaches it, and no run could go on from there."""
        longest = max(chain(self.examples, self.held_out), key=lambda example: len(example.ids))
        try:
            await self.trainer.passes.route(len(longest.ids))
        except ContextLengthError as error:
            raise ContextLengthError(f"{longest.place}: {error}") from None

    async def _step(self) -> None:
        batch = self.recipe.batch_at(self.steps_done, self.examples)
        rate = self.recipe.rate_at(self.steps_done, len(self.examples))
        self.losses.training.append(await self.trainer.step(batch, rate))
        if self.steps_done % self.recipe.save_every == 0 and self.steps_done < self.step_count:
            await self._validate()
            self._save()

    async def _validate(self) -> None:
        if self.held_out and self.steps_done not in self.losses.validation:
            self.losses.validation[self.steps_done] = await self.trainer.evaluate(self.held_out)
            log.info(
                "After %d steps, the validation loss is %.4g.", self.steps_done, self.losses.validation[self.steps_done]
            )

    def _save(self) -> None:
        """The checkpoint goes first: all the rest can be written again from it."""
        self._saved_steps = self.steps_done
        tensors = self.trainer.lora.tensors
        self.folder.save_checkpoint(tensors, self.trainer.adam, self.losses)
        save_adapter(self.folder.path, self._peft_config, tensors)
        self.folder.save_losses(self.losses)
        if self._can_plot:
            self.folder.save_plot(self.losses)
