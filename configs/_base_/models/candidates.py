# How the open models find the candidates of a subject.
candidates = dict(
    type="CandidateFinder",
    people=["person", "man", "woman", "boy", "girl", "child"],
    anything=["object", "animal", "food", "vehicle", "furniture"],
    colours=["black", "white", "gray", "grey", "red", "orange", "yellow", "green", "blue", "purple", "pink", "brown"],
)
