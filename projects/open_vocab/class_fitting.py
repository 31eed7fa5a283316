"""Fitting class heads: a ridge regression refines the boxes, and a logistic regression scores the refined boxes.

Both are regularised towards the base model's predictions: the better it finds the examples, the more strongly.
"""

from typing import NamedTuple

import torch
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, bbox_overlaps
from torch import Tensor
from torch.nn import functional as F

from open_vocab.cell_table import CellTable
from open_vocab.class_heads import moved_boxes, steps_between
from open_vocab.solvers import logistic, ridge

# Each pair is for a class that the model does not find at all, and for one that it finds well.
_SCORE_PENALTY, _BOX_PENALTY, _NAME_PENALTY = (0.03, 1.8), (0.3, 90.0), (3.0, 180.0)
_SURE_PENALTY, _BIAS_PENALTY = (1.0, 10.0), (0.1, 0.1)
SURE_NAME, _SURE_WEIGHT = -2.5, 2.0  # the logit from which a name counts extra, and by how much at first
_IMAGE_POWER = 0.4  # n objects of one image count as n ** (1 - this): they are more alike than those of n images
_SURE_SCORE = 0.3  # from which a box counts as found
_TOUCHES, _MOVABLE, _SAME = 0.1, 0.3, 0.5  # IoUs
_TARGET_RAMP = (0.5, 0.9)  # of IoUs, over which the wanted score rises from 0 to 1
_MARKED = 0.7  # the share of the objects that examples are taken to mark
_COLUMNS = 48  # fitted together


class Fitted(NamedTuple):
    """What is added to a class's head. The calibrated logit and the four steps are its five outputs."""

    weights: Tensor  # (D, 5) of the descriptor
    bias: Tensor  # (5,)
    name_weight: Tensor  # () of the name's calibrated logit, in the first output
    sure_weight: Tensor  # () of how far that passes `SURE_NAME`


class _Problem(NamedTuple):
    """One class on one subset of the images."""

    label: int
    steps: Tensor  # (D + 1, 4)
    positive: Tensor  # (R,)
    negative: Tensor  # (R,)
    marked: Tensor  # (R,)


def fit_heads(table: CellTable, wanted: Tensor, subsets: Tensor, has_head: Tensor) -> dict[tuple[int, int], Fitted]:
    """A fit for each (subset, class) that the (F, K) `wanted` marks and that has a box. This uses up the `table`.

    `subsets` is (F, images). `has_head` (K,) marks the classes that have a head or an adapter already.
    """
    mean = table.weights @ table.descriptors / table.weights.sum()
    table.descriptors -= mean
    skill, fits = _skill(table), dict[tuple[int, int], Fitted]()
    skill = torch.where(has_head, skill / 2, skill)  # it may have been fitted on these very images
    labels = wanted.any(0).nonzero()[:, 0].tolist()
    step = max(1, _COLUMNS // len(subsets))
    for first in range(0, len(labels), step):
        problems: dict[tuple[int, int], _Problem] = {}
        for label in labels[first : first + step]:
            chosen = wanted[:, label].nonzero()[:, 0]
            posed = _problems(table, label, subsets[chosen][:, table.images].T, float(skill[label]))
            problems |= {(n, label): one for n, one in zip(chosen.tolist(), posed, strict=True) if one.positive.any()}
        if problems:
            fits |= dict(zip(problems, _solve(table, list(problems.values()), skill, has_head, mean), strict=True))
    return fits


def _between(ends: tuple[float, float] | Tensor, skill: Tensor | float) -> Tensor:
    return ends[0] * (ends[1] / ends[0]) ** torch.as_tensor(skill)


def _skill(table: CellTable) -> Tensor:
    """(K,) from 0 to 1: how surely and precisely the model finds each class's boxes already.

    A few boxes say little, so a class is drawn towards the others' mean.
    """
    skills, images = torch.zeros_like(table.logits[0]), torch.zeros_like(table.logits[0])
    is_known = (table.overlaps.amax(1) > _SAME) | (table.appearances.shape[1] == 0)
    for label in range(len(skills)):
        logits, overlaps, owners = table.logits[:, label], table.overlaps[:, label], table.owners[:, label]
        if len(touched := owners[overlaps > 0].unique()):
            best = _most(torch.where(overlaps > _SAME, logits, -30.0), owners, len(table.truth), -30.0)[touched]
            best = best.sort(descending=True).values
            wrong = logits[(overlaps < _TOUCHES) & is_known & table.counts[:, label]].neg().sort().values
            found = torch.ones_like(best).cumsum(0)
            precision = found / (found + torch.searchsorted(wrong, -best) / 2)  # many cells are duplicates
            skills[label] = ((best.sigmoid() / _SURE_SCORE).clamp(max=1) * precision).mean()
            images[label] = len(table.images[overlaps > 0].unique())
    return (images * skills + 2 * skills[images > 0].mean().nan_to_num()) / (images + 2)


def _most(values: Tensor, owners: Tensor, count: int, least: float = 0.0) -> Tensor:
    """The greatest of the values of each true box's cells."""
    return values.new_full((count + 1,), least).scatter_reduce(0, owners, values, "amax")


def _problems(table: CellTable, label: int, subsets: Tensor, skill: float) -> list[_Problem]:
    """Fit a class's boxes on each of the (R, F) `subsets`, and weigh each row for the fit of its scores."""
    overlaps, weights = table.overlaps[:, label], table.weights * table.counts[:, label]
    near = (overlaps > _TOUCHES).nonzero()[:, 0]
    owners, boxes, steps = table.owners[near, label], table.boxes[near, label], table.steps[near, label]
    inputs, truth, count = F.pad(table.descriptors[near], (0, 1), value=0.5), table.truth[owners], subsets.shape[1]
    moves = overlaps[near] > _MOVABLE
    trust = (overlaps.square() * weights)[near][moves, None] * subsets[near][moves]
    targets = (steps_between(boxes, truth) - steps)[moves].repeat(1, count)
    solution = ridge(inputs[moves], targets, trust.repeat_interleave(4, 1), float(_between(_BOX_PENALTY, skill)))
    marked, is_unlike = torch.ones_like(weights), torch.ones_like(weights)
    if table.appearances.shape[1]:
        is_sure = (overlaps > _TOUCHES) | (table.overlaps.amax(1) > _SAME)
        marked, is_unlike = torch.where(is_sure, 1, _MARKED), 1 - _likeness(table, label, is_sure)
    problems, (low, high) = [], _TARGET_RAMP
    for regressor, is_in in zip(solution.split(4, 1), subsets.T, strict=True):
        moved = moved_boxes(boxes, steps + inputs @ regressor)
        fit = bbox_overlaps(bbox_cxcywh_to_xyxy(moved), bbox_cxcywh_to_xyxy(truth), is_aligned=True, eps=1e-12)
        lift = (high - _most(fit, owners, len(table.truth))[owners]).clamp(0, 0.25)  # for a box that none fits well
        wanted, shares = torch.zeros_like(weights), weights * is_in
        wanted[near] = ((fit + lift - low) / (high - low)).clamp(0, 1)
        totals = fit.new_zeros(len(table.truth)).index_add(0, owners, wanted[near])[owners]
        shares[near] /= torch.where(wanted[near] > 0, totals.clamp(min=1), 1)  # a large object has many cells
        objects = fit.new_zeros(int(table.images.max()) + 1).index_add(0, table.images, shares * wanted)
        shares[near] /= objects[table.images[near]].clamp(min=1) ** _IMAGE_POWER
        problems.append(_Problem(label, regressor, shares * wanted, shares * (1 - wanted) * is_unlike, marked))
    return problems


def _likeness(table: CellTable, label: int, is_sure: Tensor) -> Tensor:
    """(R,) from 0 to 1: how much each cell looks like an unmarked object of the class.

    It must resemble a marked one in appearance, size, difference from the mean cell, and objectness.
    """
    overlaps, owners, boxes = table.overlaps[:, label], table.owners[:, label], table.boxes[:, label]
    marks = ((overlaps > 0) & (overlaps == _most(overlaps, owners, len(table.truth))[owners])).nonzero()[:, 0]
    likeness = torch.zeros_like(overlaps)
    if not len(marks):
        return likeness
    marks, looks = marks[:: len(marks) // 64 + 1], table.appearances
    mean = table.weights @ looks / table.weights.sum()
    for image in table.images.unique().tolist():
        rows = ((table.images == image) & ~is_sure).nonzero()[:, 0]
        resized = (boxes[rows, None, 2:] / boxes[marks, 2:]).log().abs().mean(2)
        margins = (
            (looks[rows] @ looks[marks].T - 0.1 * (resized - 0.2).clamp(min=0) - 0.8) / 0.1,
            (F.normalize(looks[rows] - mean, dim=1) @ F.normalize(looks[marks] - mean, dim=1).T - 0.2) / 0.2,
            table.objectness[rows, None] - table.objectness[marks] + 1,
        )
        alike, corners = (torch.stack(margins).amin(0).amax(1) + 0.5).clamp(0, 1), bbox_cxcywh_to_xyxy(boxes[rows])
        if len(rows):
            likeness[rows] = (alike * (bbox_overlaps(corners, corners, eps=1e-12) > _SAME)).amax(1)
    return likeness


def _solve(table: CellTable, problems: list[_Problem], skill: Tensor, has_head: Tensor, mean: Tensor) -> list[Fitted]:
    labels = [each.label for each in problems]
    columns = zip(*((each.positive, each.negative, each.marked) for each in problems), strict=True)
    positive, negative, marked = (torch.stack(column, 1) for column in columns)
    names, logits, skill = table.names[:, labels], table.logits[:, labels], skill[labels]
    usual_name, usual = ((positive * each).sum(0) / positive.sum(0) for each in (names, logits))
    # The prior lifts the examples to a visible score, and lowers the weight of a name that misses them.
    # Boxes that the name scores high stay on top, since the examples may all be of one unusual kind.
    is_new, lift = ~has_head[labels], (-2 - usual).clamp(min=0)
    name_prior, sure_prior = (skill - 1) / 2 * is_new, _SURE_WEIGHT * (1 - skill) * is_new
    extras = torch.stack([names - usual_name, (names - SURE_NAME).relu() * is_new, torch.ones_like(names)])
    ends = (*[_SCORE_PENALTY] * len(mean), _NAME_PENALTY, _SURE_PENALTY, _BIAS_PENALTY)
    priors, scales = torch.stack([name_prior, sure_prior, lift]), extras.new_tensor([0.25, 1, 1])[:, None]
    penalties = _between(extras.new_tensor(ends).T[..., None], skill)
    penalties[-3:] *= scales.square()
    offsets = logits + (extras * priors[:, None]).sum(0)
    solution = logistic(table.descriptors, extras * scales[..., None], offsets, positive, negative, marked, penalties)
    name_weights, sure_weights, biases = priors + scales * solution[-3:]
    fits = []
    for column, problem in enumerate(problems):
        weights = torch.cat([solution[:-3, column, None], problem.steps[:-1]], 1)
        bias = torch.cat([(biases - name_weights * usual_name)[column, None], 0.5 * problem.steps[-1]]) - mean @ weights
        fits.append(Fitted(weights, bias, name_weights[column], sure_weights[column].clamp(min=0)))
    return fits
