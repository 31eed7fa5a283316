"""Ways to say each place and relation. A bar parts the choices, and one that is repeated is likelier."""


def _choices(text: str, *words: str) -> list[str]:
    """With `words`, each "#" stands for every one of them."""
    return [choice.replace("#", word) for word in words or ("",) for choice in text.split("|")]


_SIDE_BEFORE = "#|#|#|#|#|#|far #|#most|# most|# side|very #|# hand|furthest #|farthest #|most #"
_SIDE_AFTER = (
    "#|#|#|on #|on #|on #|on #|on the #|on the #|on the #|on the #|to the #|to #|at #|at the #|far #|on far #|# side"
    "|on the far #|on # side|on the # side|on the # side of the picture|# of the image|on the # of the photo|# edge"
    "|all the way #|all the way to the #|furthest to the #|farthest #|on the very #|way #|on our #|on your #|in the #"
    "|at the # edge|on the # hand side|that is on the #|# of pic|# of center|nearest the # edge|on the # end|# most"
)
_LEVEL_AFTER = "#|#|#|on #|at #|at the #|on the #|in the #|near the #|at the # of the picture|# of the image|very #"

BEFORE = {
    "left": _choices(_SIDE_BEFORE, "left"),
    "right": _choices(_SIDE_BEFORE, "right"),
    "top": _choices("top|top|top|top|upper|topmost|highest|higher|uppermost|very top"),
    "bottom": _choices("bottom|bottom|bottom|bottom|lower|lowest|bottommost|very bottom"),
    "front": _choices("front|front|front|front|closest|closest|closest|nearest|closer|near|foreground|close|frontmost"),
    "back": _choices("back|back|back|rear|far|farthest|furthest|background|farther|further|distant|last"),
    "middle": _choices("middle|middle|middle|center|center|centre|central|mid"),
    "large": _choices("big|big|biggest|bigger|large|larger|largest|huge"),
    "small": _choices("small|small|smallest|smallest|smaller|smaller|little|tiny"),
    "tall": _choices("tall|taller|tallest"),
    "short": _choices("short|shorter|shortest"),
    "main": _choices("main|main|prominent|most visible"),
    "cut": _choices("partial|cut off|partly visible|cropped"),
    "whole": _choices("whole|full|fully visible|complete"),
}
PLACE_WORDS = {choice for choices in BEFORE.values() for choice in choices}
AFTER = {
    "left": _choices(_SIDE_AFTER, "left"),
    "right": _choices(_SIDE_AFTER, "right"),
    "top": [*_choices(_LEVEL_AFTER, "top"), *_choices("up top|highest up|above|up high|on top")],
    "bottom": [*_choices(_LEVEL_AFTER, "bottom"), *_choices("below|lowest|down low|underneath")],
    "front": [
        *_choices("in front|in front|in front|in front|front|front|in the front|at the front|up front|out front"),
        *_choices("in foreground|in the foreground|in the forefront|closest|closest|nearest|up close"),
        *_choices("# to us|# to the camera|# to camera|# to you|# to the viewer", "closest", "nearest", "closer"),
        *_choices("near us|near the camera|close to us|nearest the camera"),
    ],
    "back": [
        *_choices("in back|in back|in the back|in the back|back|at the back|behind|in the rear|in the distance"),
        *_choices("in background|in the background|in the background|far away|way back|behind the others"),
        *_choices("#|# away|# from us|# from the camera|# back|# away from the camera", "farthest", "furthest"),
    ],
    "middle": [
        *_choices("#|in #|in #|in the #|in the #|in the # of the picture|at the #", "middle", "middle", "center"),
        *_choices("in the centre|in between|between the others|between the other two"),
    ],
    "large": _choices("that is biggest|that is larger than the others|the bigger one|largest"),
    "small": _choices("that is smallest|that is smaller than the others|the smaller one|smallest"),
    "tall": _choices("that is taller|that is tallest"),
    "short": _choices("that is shorter|that is shortest"),
    "main": _choices("in focus|in the main view"),
    "cut": _choices("cut off|at the edge|partly out of the frame|half visible|partially shown|out of the picture"),
    "whole": _choices("in full view|fully shown|that is fully visible|not cut off"),
}
CORNER = {  # the words of a place that is said with another, as in "top left"
    "left": ["left"],
    "right": ["right"],
    "middle": _choices("middle|center"),
    "top": _choices("top|top|upper"),
    "bottom": _choices("bottom|bottom|lower"),
    "front": _choices("front|front|front|closest|near"),
    "back": _choices("back|back|back|rear"),
}
AT_CORNER = _choices("#|#|#|on #|in #|at #|on the #|in the #|at the #|# corner|in the # corner|on the # side", "{}")
ORDINALS = [_choices(words) for words in ("first|1st", "second|2nd", "third|3rd", "fourth|4th", "fifth|5th")]
FROM = _choices("from #|from #|from the #|from the #|from the #|from the # side|counting from the #|on the #", "{}")

RELATIONS = {
    "near": _choices("next to|next to|next to|near|near|by|by|beside|beside|close to|right next to|touching|at"),
    "nearest": _choices("closest to|closest to|nearest to|nearest|closer to"),
    "far": _choices("farthest from|furthest from|far from|not near|not next to|not by|away from|further from"),
    "left": _choices("left of|left of|to the left of|to the left of|to left of|on the left of|just left of"),
    "right": _choices("right of|right of|to the right of|to the right of|to right of|on the right of|just right of"),
    "above": _choices("above|above|over|right above"),
    "below": _choices("below|under|under|beneath|underneath|right below"),
    "behind": _choices("behind|behind|behind|in back of|right behind"),
    "before": _choices("in front of|in front of|right in front of"),
    "on": _choices("on|on|on|in|on top of|sitting on|lying on|inside|riding"),
}
WEARING = _choices("in|in|in|in|in|with|with|wearing|wearing||who is wearing|dressed in|that has")
HOLDING = _choices("with|with|with|with|holding|holding|carrying|who has|using")
CONTAINING = _choices("with|with|with|that has|containing")
WITHOUT = _choices("without|without|without|with no|not wearing|not holding|no|who has no|that does not have|not in")
CLAUSES = _choices(
    "that is|which is|standing|sitting|lying|located|placed|that you can see|that was left|that someone left lying"
    "|that is just|waiting|parked|that has been put|which seems to be"
)
OPENINGS = _choices(
    "find|find|where is|show me|please hand me|give me|pick up|can you point to|i want|grab|look at|this is|locate"
    "|click on|could you bring me|i am looking for|select|there is|please find|it is|take|draw a box around|get me"
)
ENDINGS = _choices(".|.|.| please|?|, please| for me|, thanks| in this photo")
ASIDES = _choices(
    "sorry|ok|yes|blurry|again|that one|the one|lol|only|also|facing us|looking away|smiling|looking at the camera"
    "|standing|sitting|turned around|visible|showing|with its back to us|you can see|bending over|laying down|open"
)
PEOPLE = {
    "person": _choices("person|person|person|person|guy|player|human|figure|adult|spectator|someone"),
    "man": _choices("man|man|man|man|guy|guy|guy|dude|male|gentleman|fellow|dad"),
    "woman": _choices("woman|woman|woman|lady|lady|girl|female|mom"),
    "boy": _choices("boy|boy|kid|kid|child|guy"),
    "girl": _choices("girl|girl|girl|kid|child|woman"),
}
PORTIONS = _choices("# of {}", "slice", "piece", "bowl", "plate", "glass", "cup", "bottle", "bunch", "half", "part")
PORTIONS += _choices("{} slice|{} piece|{} half")
ANYBODY = _choices(
    "person|person|person|person|person|player|worker|adult|human|pedestrian|guest|student|visitor|passenger"
)
QUANTIFIERS = [  # each with whether the noun is then plural
    *((words, True) for words in _choices("all|all|all the|all of the|the|the||any|those|each of the")),
    *((words, False) for words in _choices("every|every|every|each|any")),
]
EXCEPT = _choices(
    "except|except|except|except for|but|but|but not|other than|excluding|besides|, not|save for|minus|aside from"
    "|not counting|omitting|, skipping|barring|not including|, but leave|and not|, disregarding|with the exclusion of"
)
TAILS = _choices(" in view| in the scene| that you see| shown| present| in this image|, one by one|, thank you")
