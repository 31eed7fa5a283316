import random
import re

import numpy as np
import pytest
import torch
from mmdet.registry import RUNNERS
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.structures import InstanceData

from mmground.formats.predictions import Predictions
from mmground.toolkit.inference.requests import Photo, Request
from mmground.toolkit.inference.results import Result
from mmground.toolkit.inference.thresholds import Thresholds
from mmground.utils.images import read_rgb
from mmground.visualization.file_names import picture_name
from mmground.visualization.panels import PALETTE, Panel, colour_of, draw_panels, truth_panel
from mmground.visualization.rounds import draw_rounds, rounds_of
from mmground.visualization.text_rendering import set_lines
from mmground.visualization.visualizer import GroundingVisualizer

TEXT = "two dogs chase a ball"
DOGS, BALL = [(0, 8)], [(15, 21)]
BLACK = np.zeros((300, 600, 3), np.uint8)


def columns_of(colour, pixels):
    return np.flatnonzero((pixels == colour).all(-1).any(0))


def test_a_phrase_and_its_boxes_share_a_colour_in_every_panel():
    truth = truth_panel([(50, 100, 150, 200), (200, 100, 300, 200), (400, 100, 450, 200)], [0, 0, 1], [DOGS, BALL])
    found = Predictions(0, np.array([[10, 100, 90, 200]]), np.array([0.9]), [[(15, 16), (17, 20)]])
    picture = draw_panels(BLACK, TEXT, [truth, Panel(found)])
    dogs, ball = PALETTE[:2]
    assert [tuple(picture[150, x]) for x in (50, 200, 400, 612 + 10, 100)] == [dogs, dogs, ball, ball, (0, 0, 0)]
    caption = picture[300:, :600]
    assert columns_of(dogs, caption).max() < columns_of(ball, caption).min()
    assert len(columns_of(dogs, picture[300:, 612:])) == 0 < len(columns_of(ball, picture[300:, 612:]))
    assert len({colour_of(index) for index in range(100)}) == 100


@pytest.mark.parametrize("factor", [0.1, 5])
def test_boxes_follow_the_image_when_it_is_scaled(factor):
    image = np.zeros((int(300 * factor), int(600 * factor), 3), np.uint8)
    picture = draw_panels(image, TEXT, [truth_panel(np.array([150, 30, 450, 270]) * factor, [0], [DOGS])])
    width = picture.shape[1]
    columns = columns_of(PALETTE[0], picture[width // 4][None])
    assert (columns[0], columns[-1]) == pytest.approx((width / 4, 3 * width / 4), abs=1)


def test_any_text_is_set_whole_and_any_box_is_drawn():
    rng = random.Random(0)
    parts = [
        "$x^2$",
        "$",
        "<b>",
        "\\frac{",
        "%s",
        "e\u0301",
        "🐕",
        "犬",
        "שלום",
        "W" * 90,
        " ",
        "  ",
        "\n",
        "\x00",
        "dog",
    ]
    for _ in range(12):
        text = "".join(rng.choices(parts, k=12)) + "end"
        pieces = set_lines(text, 17, 300)
        assert "".join(text[slice(*piece.span)] for piece in pieces) == "".join(text.split())
        assert all(piece.left >= 0 and piece.right <= 300 for piece in pieces)
        phrases = [[(0, rng.randint(1, len(text)))] for _ in range(5)]
        panel = truth_panel([rng.uniform(-50, 90) for _ in range(20)], range(5), phrases)
        assert draw_panels(BLACK[: rng.choice([1, 40]), : rng.choice([1, 40])], text, [panel]).ndim == 3


def test_names_hold_only_words_and_never_collide():
    assert re.fullmatch(r"été_Un-café-b-5_[0-9a-f]{10}\.jpg", picture_name("../été", "Un café <b> $5;"))
    texts = ["a dog", "A dog", "a  dog", "a/dog", "🐕", "🐈", "犬" * 500, "犬" * 501, "-rf", "..", "\udce9"]
    names = [picture_name(label, text) for label in ("", "犬" * 300, 1, "1") for text in texts]
    assert len({name.casefold() for name in names}) == len(names)
    assert all(re.fullmatch(r"\w[\w-]*\.jpg", name) and len(name.encode()) < 200 for name in names)


@pytest.fixture
def sample():
    sample = DetDataSample(metainfo={"text": TEXT, "tokens_positive": [DOGS, BALL]})
    boxes = torch.tensor([[50.0, 100, 150, 200], [200, 100, 300, 200], [400, 100, 450, 200]])
    sample.gt_instances = InstanceData(bboxes=boxes[:1], labels=torch.tensor([0]))
    sample.pred_instances = InstanceData(
        bboxes=boxes,
        scores=torch.tensor([0.875, 0.75, 0.25]),
        labels=torch.tensor([0, 0, 1]),
        spans=[DOGS, [(4, 8)], [(9, 14)]],
        phrase_scores=torch.tensor([[0.375, 0.0], [0.5, 0.0], [0.0, 0.125]]),
    )
    return sample


def test_a_given_phrase_gets_its_best_box_and_the_others_of_its_words(sample):
    request, found = Request(Photo(BLACK), TEXT, [DOGS, BALL]), Predictions.from_instances(0, sample.pred_instances)
    dogs, ball = Result(request, found, {}, Thresholds(0.5, {"a ball": 0.1})).thresholded().of_phrases
    assert (dogs.boxes[:, 0].tolist(), dogs.scores.tolist()) == ([200, 50], [0.75, 0.875])
    assert (ball.boxes[:, 0].tolist(), ball.scores.tolist()) == ([400], [0.125])  # the model gave that box to "chase"


def test_outputs_without_spans_take_the_phrase_of_their_label(sample):
    del sample.pred_instances.spans
    assert Predictions.from_instances(0, sample.pred_instances).with_spans([DOGS, BALL]).spans == [DOGS, DOGS, BALL]


def test_the_visualiser_feeds_back_ends_and_files(sample, tmp_path):
    visualizer = GroundingVisualizer("test", vis_backends=[{"type": "LocalVisBackend"}], save_dir=str(tmp_path))
    visualizer.add_datasample("pair", BLACK, sample, pred_score_thr=0.8, step=7)
    picture = read_rgb(tmp_path / "vis_data" / "vis_image" / "pair_7.png")
    assert columns_of(PALETTE[0], picture[180][None])[[0, -1]].tolist() == [50, 612 + 150]
    visualizer.add_datasample("alone", BLACK, sample, draw_gt=False, out_file=str(tmp_path / "alone.png"))
    assert read_rgb(tmp_path / "alone.png").shape[1] == 600
    visualizer.add_datasample("no caption", BLACK, DetDataSample(), draw_gt=False, out_file=str(tmp_path / "plain.png"))
    assert read_rgb(tmp_path / "plain.png").shape == BLACK.shape


def test_validation_draws_to_the_back_ends(model_files, tmp_path):
    config, weights = model_files["resc"]
    cfg = Config.fromfile(config)
    cfg.val_dataloader.batch_size = 2
    cfg.val_dataloader.dataset.update(num_images=2, data_root=str(tmp_path))
    cfg.default_hooks.visualization.update(draw=True, interval=3)
    cfg.visualizer.name = "validation"
    cfg.work_dir, cfg.load_from = str(tmp_path), weights
    RUNNERS.build(cfg).val()
    assert sorted(path.name for path in tmp_path.glob("*/vis_data/vis_image/*")) == ["val_0_0.png", "val_3_0.png"]


def test_rounds_add_up_word_pieces_and_undo_the_letterbox():
    geometry = {"ori_shape": (100, 200), "img_shape": (64, 64), "scale_factor": (0.32, 0.32), "pad_offset": (0, 16)}
    heat = torch.zeros(1, 1, 8, 8)
    heat[0, 0, 2, 6] = 1  # the image's top row of cells
    extras = dict(
        word_attention=torch.tensor([[[0, 0.5, 0.25, 0.25, 0], [0, 0.125, 0.5, 0.375, 0]]]),
        token_offsets=torch.tensor([[[0, 0], [0, 3], [4, 7], [7, 10], [0, 0]]]),
        heat_maps=heat,
    )
    found = Predictions(0, np.array([[0, 50, 20, 90]]), np.ones(1), [[[0, 10]]], labels=np.zeros(1), extras=extras)
    (rounds,) = rounds_of(found, "red zither", geometry)
    assert rounds.words == ["red", "zither"]
    assert rounds.weights.tolist() == [[0.5, 0.5], [0.125, 0.875]]
    assert rounds.region == pytest.approx((0, 2, 8, 6))
    last_map = draw_rounds(BLACK[:100, :200], [rounds])[-160:, -320:].astype(int)
    rows, columns = np.nonzero(last_map[..., 0] - last_map[..., 1:].max(-1) > 50)  # the peak is red
    assert (rows.mean(), columns.mean()) == pytest.approx((20, 260), abs=3)
