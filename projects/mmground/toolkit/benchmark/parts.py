"""The measurements, each as plain data."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmground.toolkit.benchmark.interleaved_timing import ratios, spread, take_turns
from mmground.toolkit.benchmark.scoring import PREDICTIONS, ScoringRace
from mmground.toolkit.benchmark.worker import worker
from mmground.toolkit.benchmark.workload import Job

_AGAINST = {"proposer": {"one_text": "one_text", "classes": "classes"}, "onnx": {"classes": "latency"}}  # ours: theirs


def inference(job: Job, rounds: int, with_peer: bool = True, onnx_peer: Path | None = None) -> dict[str, Any]:
    """Each path's milliseconds a sample, and how many times faster that is than the plain call of its round."""
    with ExitStack() as stack:
        others = {"onnx": stack.enter_context(worker("peers:OnnxPeer", onnx_peer))} if onnx_peer else {}
        workers = {"plain": stack.enter_context(worker("subjects:Plain", job))}
        workers["default"] = stack.enter_context(worker("subjects:Inferencer", job, False))
        workers["fast"] = stack.enter_context(worker("subjects:Inferencer", job, True))
        facts = workers["plain"].facts()
        if with_peer and "proposer" in facts:
            workers["proposer"] = stack.enter_context(worker("peers:Proposer", job, *facts["proposer"]))
        elif with_peer:
            workers["grounding_dino"] = stack.enter_context(worker("peers:GroundingDino", job, facts["input_size"]))
        workers |= others
        times = take_turns({name: handle.round for name, handle in workers.items()}, rounds)
        results = {name: handle.facts() for name, handle in workers.items()}
    for name, measures in times.items():
        for key, values in measures.items():
            results[name][key] = {
                "ms": spread(values, 1000),
                "samples_per_second": spread([1 / value for value in values]),
                "speedup": ratios(times["plain"]["latency"], values),
            }
    for peer in times.keys() & _AGAINST.keys():
        results[peer]["against"] = {
            ours: {name: ratios(times[peer][theirs], times[name][ours]) for name in ("default", "fast")}
            for ours, theirs in _AGAINST[peer].items()
        }
    return results


def start(job: Job, rounds: int, with_peer: bool = True) -> dict[str, Any]:
    """The seconds from the start of a new process to its first answer."""
    with worker("starting:FirstAnswer", job, with_peer) as handle:
        times = take_turns({"start": handle.round}, rounds)["start"]
        results = {"hardware": handle.facts()["hardware"], "seconds": spread(times["infer"])}
    if with_peer:
        results |= {"script_seconds": spread(times["script"]), "share": ratios(times["infer"], times["script"])}
    return results


def steps(job: Job, rounds: int) -> dict[str, Any]:
    """The milliseconds a frame with masks, with tiles and with tracks, by default and with `--fast`."""
    with worker("subjects:Stepping", job, False) as default, worker("subjects:Stepping", job, True) as fast:
        times = take_turns({"default": default.round, "fast": fast.round}, rounds)
        facts = {"default": default.facts(), "fast": fast.facts()}
    return {
        path: {**facts[path], "ms": {step: spread(values, 1000) for step, values in own.items()}}
        for path, own in times.items()
    }


def data(job: Job) -> dict[str, Any]:
    """The milliseconds a sample and the scores of one pass over the job's records, by default and with `--fast`."""
    results = {}
    for name, fast in (("default", False), ("fast", True)):
        with worker("subjects:Predicting", job, fast) as handle:
            scores = handle.round()
            results[name] = {"ms": scores.pop("ms"), "scores": scores, **handle.facts()}
    return results


def training(job: Job, rounds: int) -> dict[str, Any]:
    with worker("subjects:Training", job, rounds + 1) as handle:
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
