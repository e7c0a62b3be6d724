"""Training objectives. Each maps targets and scores to one loss per row."""

from dataclasses import dataclass

import numpy as np

from skcsen._base.types import Tensor
from skcsen._networks.backend import ops


@dataclass(frozen=True)
class SupportLoss:
    """The squared error or cross-entropy of probabilities ``p`` against a mask.

    The loss is ``(sum(errors) + group_penalty * sum_g norm(p[g])) / n_atoms``.
    """

    kind: str
    #: If true, the probabilities are ``relu(scores)``, as in the CSEN paper; otherwise
    #: ``sigmoid(scores)``.
    rectified: bool = False
    group_penalty: float = 0.0
    #: The group index of each atom.
    groups: tuple[int, ...] = ()

    def __call__(self, masks: Tensor, scores: Tensor) -> Tensor:
        """Return each row's loss."""
        p = ops.relu(scores) if self.rectified else ops.sigmoid(scores)
        if self.kind == "squared_error":
            errors = ops.square(p - masks)
        else:
            errors = ops.softplus(scores) - masks * scores
        losses = ops.sum(errors, axis=1)
        if self.group_penalty:
            labels = np.array(self.groups, dtype="int32")
            energies = ops.segment_sum(ops.transpose(p * p), labels, max(self.groups) + 1)
            # Adding 1e-12 keeps the gradient finite where a group's energy is zero.
            losses += self.group_penalty * ops.sum(ops.sqrt(energies + 1e-12), axis=0)
        return losses / scores.shape[1]


@dataclass(frozen=True)
class BlockLoss:
    """The cross-entropy of the softmax of each class's summed scores.

    A row of the targets holds the class index and the softmax's inverse temperature. The
    latter is passed as data, so that changing it causes no recompilation.
    """

    #: The class index of each grid cell; ``n_classes`` for a cell without an atom.
    cell_classes: tuple[int, ...]
    n_classes: int
    rectified: bool

    def __call__(self, targets: Tensor, scores: Tensor) -> Tensor:
        """Return each row's loss."""
        scores = ops.transpose(ops.relu(scores) if self.rectified else scores)
        cell_classes = np.array(self.cell_classes, "int32")
        class_sums = ops.segment_sum(scores, cell_classes, self.n_classes + 1)
        logits = ops.transpose(class_sums[:-1]) * targets[:, 1:]
        log_probabilities = ops.log_softmax(logits, axis=1)
        one_hot_labels = ops.one_hot(ops.cast(targets[:, 0], "int32"), self.n_classes)
        return -ops.sum(log_probabilities * one_hot_labels, 1)


def compute_squared_error(targets: Tensor, outputs: Tensor) -> Tensor:
    """Return each row's mean squared error."""
    return ops.mean(ops.square(outputs - targets), axis=1)
