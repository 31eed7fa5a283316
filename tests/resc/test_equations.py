import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from resc import (
    AnchorBoxes,
    ConcatConvFusion,
    DenseBoxes,
    RecursiveFusion,
    RoundState,
    SpatialSubQuery,
    StripRefine,
    SubQueryLearner,
    SubQueryModulation,
)
from resc.extensions.dense_boxes import vote
from resc.layers import ConvLSTM, coordinate_map
from resc.losses import coverage_loss, diversity_loss
from resc.sub_query import masked_softmax, unread_share

REFCOCO = [(373, 326), (156, 198), (116, 90), (59, 119), (62, 45), (30, 61), (33, 23), (16, 30), (10, 13)]


def test_worked_example_of_the_targets():
    maps, box = [torch.zeros(1, 45, 32, 32)], torch.tensor([[50.0, 60, 150, 200]]) / 256
    slot, terms = AnchorBoxes(REFCOCO).targets(maps, box)
    assert slot.item() == (16 * 32 + 12) * 9 + 1
    assert terms[0].tolist() == pytest.approx([0.5, 0.25, 0.040822, 0.138883], abs=1e-5)
    losses = AnchorBoxes(REFCOCO).loss(maps, box)
    assert losses.confidence.item() == pytest.approx(math.log(9216))
    assert losses.box.item() == pytest.approx(5 * (0.25**2 + 0.040822**2 + 0.138883**2), abs=1e-4)


def test_three_maps_share_the_anchors():
    maps = [torch.zeros(1, 15, side, side) for side in (32, 16, 8)]
    slot, _ = AnchorBoxes(REFCOCO[::-1]).targets(maps, torch.tensor([[50.0, 60, 150, 200]]) / 256)
    assert slot.item() == (32 * 32 + 16 * 16 + 4 * 8 + 3) * 3 + 1


def test_regularisers_and_history_by_hand():
    attention = torch.tensor([[[0.5, 0.5, 0, 0], [0.75, 0, 0.25, 0]]])
    assert diversity_loss(attention).item() == pytest.approx(2 * 0.375**2)
    assert coverage_loss(attention, torch.tensor([[True, True, True, False]])).item() == pytest.approx(0.5 + 0.75)
    assert unread_share(attention.unbind(1), "max").tolist() == [[0.25, 0.5, 0.75, 1]]
    assert unread_share(attention.unbind(1), "sum").tolist() == [[0, 0.5, 0.75, 1]]


def test_a_loud_special_token_takes_nothing_from_the_words():
    weights = masked_softmax(torch.tensor([[500.0, 0, 0]]), torch.tensor([[False, True, True]]))
    assert weights.tolist() == [[0, 0.5, 0.5]]


def test_coordinates_put_the_row_first():
    assert coordinate_map(torch.zeros(1, 1, 4, 8))[0, :, 1, 6].tolist() == [
        -0.5,
        0.5,
        0,
        0.75,
        -0.25,
        0.625,
        0.25,
        0.125,
    ]


def test_modulation_equals_eq_3_written_out_with_its_gradients():
    fusion, visual, query = SubQueryModulation(6), torch.randn(3, 6, 4, 5, requires_grad=True), torch.randn(3, 1, 1, 6)
    gamma, beta = fusion.scale_and_shift(query).tanh().view(3, 12, 1, 1).chunk(2, 1)
    joined = torch.cat([visual, coordinate_map(visual).expand(3, -1, -1, -1)], 1)
    expected = visual + F.relu(F.instance_norm(fusion.conv(joined)) * gamma + beta)
    actual = fusion(visual, fusion.prepare(visual), query)
    inputs = [visual, fusion.conv.weight, fusion.scale_and_shift.weight]
    gradients = [torch.autograd.grad(output.square().mean(), inputs) for output in (actual, expected)]
    torch.testing.assert_close([actual, *gradients[0]], [expected, *gradients[1]])
    with torch.no_grad():
        torch.testing.assert_close(fusion(visual, fusion.prepare(visual), query), expected)


def test_concat_conv_equals_a_convolution_of_the_concatenation():
    fusion, visual, query = ConcatConvFusion(6, residual=False, norm=None), torch.randn(2, 6, 4, 5), torch.randn(2, 6)
    parts = [visual, query[..., None, None].expand_as(visual), coordinate_map(visual).expand(2, -1, -1, -1)]
    expected = F.conv2d(torch.cat(parts, 1), fusion.weight, fusion.bias).relu()
    torch.testing.assert_close(fusion(visual, fusion.prepare(visual), query[:, None, None]), expected)


def test_each_cell_of_the_spatial_variant_is_the_learner_on_that_cell():
    spatial, learner = SpatialSubQuery(8, 2), SubQueryLearner(8, 2)
    learner.load_state_dict(spatial.state_dict())
    words, is_word, visual = torch.randn(2, 4, 8), torch.ones(2, 4, dtype=torch.bool), torch.randn(2, 8, 3, 5)
    earlier = torch.rand(2, 3, 5, 4)
    expected = learner(RoundState(words, is_word, visual[..., 1:2, 3:4], [earlier[:, 1, 3]]))
    torch.testing.assert_close(spatial(RoundState(words, is_word, visual, [earlier]))[:, 1, 3], expected)


def test_conv_lstm_agrees_with_torch():
    ours, peer, steps = ConvLSTM(3), nn.LSTM(3, 3), torch.randn(4, 2, 3)
    order = torch.arange(12).view(4, 3)[[0, 1, 3, 2]].flatten()  # torch has the candidate before the output gate
    ours.conv.weight.data = torch.cat([peer.weight_ih_l0, peer.weight_hh_l0], 1)[order, :, None, None].detach()
    ours.conv.bias.data = (peer.bias_ih_l0 + peer.bias_hh_l0)[order].detach()
    torch.testing.assert_close(torch.stack(ours(list(steps[..., None, None])))[..., 0, 0], peer(steps)[0])


def test_strips_add_one_term_for_the_row_and_one_for_the_column():
    visual = torch.randn(2, 8, 3, 5)
    added = StripRefine(8, strip_dims=8)(visual) - visual
    torch.testing.assert_close(added, added[:, :, :1] + added[..., :1] - added[:, :, :1, :1])


@pytest.mark.parametrize("name", ["SubQueryLearner", "Spatial", "Average", "PerWord", "SingleHead", "MultiHead"])
def test_attention_ignores_padding_and_the_rest_of_the_batch(name):
    block = RecursiveFusion(8, sub_query={"type": name if "SubQuery" in name else f"{name}SubQuery"}).eval()
    visual, words = torch.randn(2, 8, 4, 6), torch.randn(2, 7, 8)
    is_word = torch.tensor([[0, 1, 1, 0, 0, 0, 0], [0, 1, 1, 1, 1, 1, 0]], dtype=torch.bool)
    alone = block(visual[1:], words[:1, :4], is_word[:1, :4])
    words[0, ~is_word[0]] = 1000
    together = block(visual, words, is_word, image_index=torch.tensor([1, 0]))
    count = len(alone.maps)
    torch.testing.assert_close(together.maps[-1][:1], alone.maps[-1], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(together.word_attention[:1, :count, :4], alone.word_attention)
    torch.testing.assert_close(alone.word_attention[0, :, 1:3].sum(-1), torch.ones(count))


def test_the_larger_group_outvotes_the_most_confident_cell():
    boxes = torch.tensor([[[0, 0, 0.2, 0.2], [0.5, 0.5, 0.9, 0.9], [0.5, 0.5, 0.9, 0.92]]])
    winners, shares = vote(boxes, torch.tensor([[0.4, 0.3, 0.3]]), 2)
    torch.testing.assert_close(winners[0], torch.tensor([[0.5, 0.5, 0.9, 0.91], [0, 0, 0.2, 0.2]]), atol=0.005, rtol=0)
    assert shares[0].tolist() == pytest.approx([0.6, 0.4], abs=0.02)


def test_descending_the_dense_loss_decodes_to_the_box():
    boxes = torch.tensor([[0.1, 0.2, 0.7, 0.9], [0.51, 0.02, 0.56, 0.08]])  # the second holds no cell's centre
    raw, dense = torch.zeros(2, 5, 4, 6, requires_grad=True), DenseBoxes()
    optimiser = torch.optim.Adam([raw])
    for step in range(150):
        optimiser.param_groups[0]["lr"] = 0.3 * (1 - step / 150) ** 2
        optimiser.zero_grad()
        losses = dense.loss([raw], boxes)
        (losses.confidence + losses.box).sum().backward()
        optimiser.step()
    torch.testing.assert_close(dense.decode([raw], 1)[0][:, 0], boxes, atol=0.01, rtol=0)
