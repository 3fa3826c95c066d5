"""A copy of the user's loss for each model, since a module may have a state and two modes."""

from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gradrace.base.errors import InputError
from gradrace.torch.workload.copies import copied

Loss = Callable[[Any, Any], Tensor]

# The names of a loss's buffers begin with this, among a model's weights.
_PREFIX = ".loss."


class Losses:
    """Gives each model a loss of its own, and leaves the user's as it was.

    Attributes:
        given: the user's loss.
        spare: a copy in eval mode, for outputs that come from no run's model.
    """

    def __init__(self, given: Loss | None) -> None:
        self.given = self.spare = given
        self._copies: WeakKeyDictionary[nn.Module, nn.Module] = WeakKeyDictionary()
        # What is copied. Functions and torch's own losses need no copies.
        self._module: nn.Module | None = None
        if not isinstance(given, nn.Module) or type(given).__module__ == nn.MSELoss.__module__:
            return
        try:
            self.spare = copied(given, same=given.parameters()).eval()
        except Exception as error:
            if list(given.buffers()):
                raise InputError(
                    "loss_fn has buffers, so each run needs a copy, and copying failed: {error}",
                    error=error,
                ) from error
        else:
            self._module = given

    def of(self, model: Any) -> Loss | None:
        """Returns this model's loss, in the model's mode."""
        if self._module is None or not isinstance(model, nn.Module):
            return self.spare
        loss = self._copy_for(model)
        # A part that the user has put in eval mode, such as a perceptual network, stays so.
        for part, original in zip(loss.modules(), self._module.modules(), strict=False):
            part.training = model.training and original.training
        return loss

    def state(self, model: nn.Module) -> dict[str, Tensor]:
        """Returns the buffers of this model's loss, by names that no weight has."""
        if self._module is None:
            return {}
        return {_PREFIX + name: one for name, one in self._copy_for(model).named_buffers()}

    def restore(self, model: nn.Module, tensors: Mapping[str, Any]) -> None:
        """Gives this model's loss the buffers that `state` returned, from among these tensors."""
        if self._module is None:
            return
        for key in (key for key in tensors if key.startswith(_PREFIX)):
            path, _, name = key.removeprefix(_PREFIX).rpartition(".")
            part = self._copy_for(model).get_submodule(path)
            like = getattr(part, name, None)
            device = next(model.parameters()).device if like is None else like.device
            setattr(part, name, tensors[key].to(device, copy=True))

    def is_changed_by(self, model: nn.Module, work: Callable[[], Any]) -> bool:
        """Does the work, and returns whether that changed this model's loss."""
        before = self._contents(model)
        work()
        after = self._contents(model)
        return len(before) != len(after) or any(
            old is not new or old_version != new_version
            for (old, old_version), (new, new_version) in zip(before, after, strict=True)
        )

    def _contents(self, model: nn.Module) -> list[tuple[Any, int]]:
        """Returns each value that this model's loss holds, and how often it was written to."""
        loss = self.of(model) if self._module is not None else None
        parts = loss.modules() if isinstance(loss, nn.Module) else ()
        values = tree_leaves([vars(part) for part in parts])
        return [(one, one._version if isinstance(one, Tensor) else 0) for one in values]

    def _copy_for(self, model: nn.Module) -> nn.Module:
        assert self._module is not None
        if model not in self._copies:
            # No run trains a loss's parameters, so all copies have the very same.
            self._copies[model] = copied(self._module, same=self._module.parameters())
        return self._copies[model]
