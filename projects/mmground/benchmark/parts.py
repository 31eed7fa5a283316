"""The measurements, each as plain data."""

from contextlib import ExitStack
from typing import Any

from mmground.benchmark.scoring import PREDICTIONS, ScoringRace
from mmground.benchmark.turns import ratios, spread, take_turns
from mmground.benchmark.worker import worker
from mmground.benchmark.workload import Job


def inference(job: Job, rounds: int, with_peer: bool = True) -> dict[str, Any]:
    """Each path's milliseconds a sample, and how many times faster that is than the plain call of its round."""
    with ExitStack() as stack:
        workers = {"plain": stack.enter_context(worker("Plain", job))}
        workers["default"] = stack.enter_context(worker("Inferencer", job, False))
        workers["fast"] = stack.enter_context(worker("Inferencer", job, True))
        facts = workers["plain"].facts()
        if with_peer and "proposer" in facts:
            workers["proposer"] = stack.enter_context(worker("Proposer", job, *facts["proposer"]))
        elif with_peer:
            workers["grounding_dino"] = stack.enter_context(worker("Peer", job, facts["input_size"]))
        times = take_turns({name: handle.round for name, handle in workers.items()}, rounds)
        results = {name: handle.facts() for name, handle in workers.items()}
    for name, measures in times.items():
        for key, values in measures.items():
            results[name][key] = {
                "ms": spread(values, 1000),
                "samples_per_second": spread([1 / value for value in values]),
                "speedup": ratios(times["plain"]["latency"], values),
            }
    if "proposer" in times:
        theirs = times["proposer"]["one_text"]
        results["proposer"]["against"] = {name: ratios(theirs, times[name]["one_text"]) for name in ("default", "fast")}
    return results


def data(job: Job) -> dict[str, Any]:
    """The milliseconds a sample and the scores of one pass over the job's records, by default and with `--fast`."""
    results = {}
    for name, fast in (("default", False), ("fast", True)):
        with worker("Predicting", job, fast) as handle:
            scores = handle.round()
            results[name] = {"ms": scores.pop("ms"), "scores": scores, **handle.facts()}
    return results


def training(job: Job, rounds: int) -> dict[str, Any]:
    with worker("Training", job, rounds + 1) as handle:
        times = take_turns({"training": handle.round}, rounds)["training"]
        facts = handle.facts()
    return {
        **facts,
        "step_ms": spread(times["step"], 1000),
        "samples_per_second": spread([facts["batch_size"] / value for value in times["step"]]),
        "waiting_share": ratios(times["wait"], times["step"]),
    }


def cmap(samples: int, rounds: int) -> dict[str, Any]:
    race = ScoringRace(samples)
    times = take_turns({"cmap": race.cmap, "pycocotools": race.pycocotools}, rounds)
    ours, theirs = times["cmap"]["time"], times["pycocotools"]["time"]
    return {
        "boxes": samples * PREDICTIONS,
        "cmap_ms": spread(ours, 1000),
        "pycocotools_ms": spread(theirs, 1000),
        "speedup": ratios(theirs, ours),
    }
