"""Model-written ways to ask for all, some or none of the objects of a kind.

Each request has wordings to train on, and others that are held out to test on. A bar parts the choices. The fields
are `one` and `many` for the noun, `count`, `nth`, `side`, `size`, and `thing` or `a_thing` for another object.
"""

from typing import NamedTuple

HELD_OUT_CLASSES = ("bottle", "bowl", "bus", "cow", "horse", "kite", "laptop", "pizza", "suitcase", "umbrella")
COUNTS = dict(enumerate(("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"), 1))
ORDINALS = dict(enumerate(("first", "second", "third", "fourth", "fifth", "sixth", "seventh"), 1))


class Wordings(NamedTuple):
    training: list[str]
    held_out: list[str]


def _wordings(training: str, held_out: str) -> Wordings:
    return Wordings(training.split("|"), held_out.split("|"))


WORDINGS = {
    "every": _wordings(
        "every {one}|all {many}|all the {many}|all of the {many}|the {many}|{many}|each {one}|any {many}"
        "|find every {one}|show me the {many}|where are the {many}?|all {many} in the picture|every {one} you can see"
        "|detect each {one}|every visible {one}|the whole group of {many}|all {many}, please|locate all of the {many}"
        "|each of the {many}|box every {one} in this photo|any {one} that is there|i want all the {many}"
        "|everyone|everybody|everyone in the picture|find everybody",
        "every single {one}|each and every {one}|whatever {many} there are|mark all the {many} here"
        "|the {many}, all of them|point out every last {one}|as many {many} as you can find",
    ),
    "counted": _wordings(
        "{count} {many}|the {count} {many}|all {count} {many}|all {count} of the {many}|find the {count} {many}"
        "|there are {count} {many}|these {count} {many}|where are the {count} {many}?|a group of {count} {many}"
        "|the {count} {many} in the picture|show me {count} {many}|i see {count} {many}|each of the {count} {many}",
        "those {count} {many}|the {many}, all {count} of them|mark the {count} {many} here|a set of {count} {many}",
    ),
    "at a side": _wordings(
        "the {count} {many} on the {side}|{count} {many} on {side}|the {count} {side}most {many}|{side} {count} {many}"
        "|the {side} {count} {many}|the first {count} {many} from the {side}|the {count} {many} furthest to the {side}"
        "|the {count} {many} at the {side}|{count} {many}, {side} side|the {count} {many} on the far {side}"
        "|only the {count} {many} to the {side}|find the {count} {many} that are on the {side}"
        "|the {count} {many} nearest the {side} edge|the {count} {many} on the {side} of the picture",
        "the {count} {many} over towards the {side}|starting from the {side}, the first {count} {many}"
        "|just the {count} {side}-hand {many}|of the {many}, the {count} on the {side}",
    ),
    "but a side": _wordings(
        "all {many} except the one on the {side}|every {one} but the {side}most|all but the {side}most {one}"
        "|all the {many} but the {side} one|every {one} except the {side} one|the {many}, not the one on the {side}"
        "|all {many} other than the {side}most one|each {one} except for the one furthest {side}"
        "|all {many} excluding the one at the far {side}|the {many} without the {side}most one"
        "|all but the last {one} on the {side}|all {many} besides the first from the {side}"
        "|skip the {side}most {one} and find the others|every {one} that is not the {side}most",
        "all the {many} apart from the one on the far {side}|every {one}, leaving out the {side}most"
        "|the {many}, with the exception of the last one on the {side}|ignoring the {side}most {one}, all the rest",
    ),
    "but a size": _wordings(
        "all {many} except the {size}|all but the {size} {one}|every {one} but the {size} one"
        "|the {many} other than the {size} one|all the {many}, not the {size}|each {one} except for the {size}"
        "|all {many} excluding the {size} one|every {one} that is not the {size}|the {many} besides the {size}",
        "all the {many} apart from the {size}|every {one}, leaving out the {size} one"
        "|the {many}, with the exception of the {size}",
    ),
    "at the ends": _wordings(
        "the leftmost and rightmost {many}|the {many} at both ends|the first and the last {one}|the two outer {many}"
        "|the {one} on the far left and the one on the far right|the {many} on either end|the outermost {many}"
        "|the {many} at the two ends of the row|first and last {many}",
        "the {one} at each end|the two {many} on the outside|both the leftmost {one} and the rightmost",
    ),
    "but the nearest": _wordings(
        "all {many} except the one closest to the {thing}|every {one} but the one nearest the {thing}"
        "|all but the {one} closest to the {thing}|the {many} other than the one nearest to the {thing}"
        "|each {one} except for the closest to the {thing}|all the {many}, not the one nearest the {thing}",
        "all the {many} apart from the one closest to the {thing}|every {one}, leaving out the nearest to the {thing}",
    ),
    "having": _wordings(
        "{many} with {a_thing}|every {one} with {a_thing}|all {many} who have {a_thing}|each {one} that has {a_thing}"
        "|everyone with {a_thing}|anyone with {a_thing}|the {many} that have {a_thing}|only the {many} with {a_thing}"
        "|find all the {many} with {a_thing}|everybody who has {a_thing}",
        "whoever has {a_thing}|those {many} who have got {a_thing}|any {one} equipped with {a_thing}",
    ),
    "lacking": _wordings(
        "{many} without {a_thing}|every {one} without {a_thing}|all {many} with no {thing}|everyone without {a_thing}"
        "|the {many} who do not have {a_thing}|each {one} that has no {thing}|anyone who doesn't have {a_thing}"
        "|all {many} except those with {a_thing}|every {one} except any with {a_thing}|{many}, no {thing}"
        "|everybody but the ones with {a_thing}|the {many} that don't have {a_thing}",
        "whoever has no {thing}|the {many} lacking {a_thing}|all the {many} apart from those with {a_thing}"
        "|any {one} who hasn't got {a_thing}",
    ),
    "nth": _wordings(
        "the {nth} {one} from the {side}|{nth} {one} from {side}|the {nth} {one}|{one} {nth} from the {side}"
        "|the {one} that is {nth} from the {side}|the {nth} {one} counting from the {side}|find the {nth} {one}"
        "|from the {side}, the {nth} {one}",
        "the {nth} {one}, starting at the {side}|the {one} in {nth} place from the {side}|the {nth} of the {many}",
    ),
    "beside": _wordings(
        "the {many} next to the {thing}|every {one} near the {thing}|the {one} beside the {thing}"
        "|all {many} by the {thing}|the {one} under the {thing}|the {many} in front of the {thing}"
        "|the {one} behind the {thing}|any {one} close to {a_thing}|the {one} on the {thing}",
        "the {many} alongside the {thing}|whichever {one} is adjacent to the {thing}|the {many} around the {thing}",
    ),
}
