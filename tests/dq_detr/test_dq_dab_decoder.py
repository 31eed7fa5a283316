"""With single queries and no text, the decoder is mmdet's DAB-DETR decoder."""

import pytest
import torch
from mmdet.models.layers import MLP, DABDetrTransformerDecoder, SinePositionalEncoding, inverse_sigmoid

from dq_detr.decoder import DualQueryDecoder
from dq_detr.memory import Memory
from mmground.models import ImageFeatures, TextFeatures

WIDTH, HEADS, LAYERS = 32, 4, 3


def interleaved(coordinates):
    """Our channel for each one of mmdet's sine code, which has y before x and interleaves sines and cosines."""
    within = torch.arange(WIDTH // 2).reshape(2, -1).T.flatten()
    return torch.cat([within + WIDTH // 2 * coordinate for coordinate in coordinates])


def their_decoder(ours):
    attention = dict(embed_dims=WIDTH, num_heads=HEADS)
    layer = dict(
        self_attn_cfg=dict(attention, cross_attn=False),
        cross_attn_cfg=dict(attention, cross_attn=True),
        ffn_cfg=dict(embed_dims=WIDTH, feedforward_channels=48),
    )
    theirs = DABDetrTransformerDecoder(num_layers=LAYERS, layer_cfg=layer, query_dim=4, query_scale_type="cond_elewise")
    box, yx = MLP(WIDTH, WIDTH, 4, 3), interleaved((1, 0))

    def copy(target, source, inputs=slice(None), outputs=slice(None)):
        target.weight.data = source.weight.data[outputs][:, inputs] if source.weight.dim() == 2 else source.weight.data
        target.bias.data = torch.zeros_like(target.bias) if source.bias is None else source.bias.data[outputs]

    for target, source in zip(box.layers, ours.box[::2], strict=True):
        copy(target, source)
    copy(theirs.ref_point_head.layers[0], ours.anchor_position[0], inputs=interleaved((1, 0, 2, 3)))
    copy(theirs.ref_point_head.layers[1], ours.anchor_position[2])
    copy(theirs.query_scale.layers[0], ours.position_scale[0])
    copy(theirs.query_scale.layers[1], ours.position_scale[2], outputs=yx)
    copy(theirs.ref_anchor_head.layers[0], ours.reference_size[0])
    copy(theirs.ref_anchor_head.layers[1], ours.reference_size[2])
    for target, source in zip(theirs.layers, ours.layers, strict=True):
        for their_part, part in (
            (target.self_attn, source.self_attention),
            (target.cross_attn, source.cross_attention),
        ):
            names = {"qcontent_proj": "q_proj", "kcontent_proj": "k_proj", "v_proj": "v_proj", "out_proj": "out_proj"}
            for their_name, name in (names | {"qpos_proj": "q_position_proj"}).items():
                if getattr(part, name) is not None:
                    copy(getattr(their_part, their_name), getattr(part, name))
        copy(target.self_attn.kpos_proj, source.self_attention.k_position_proj)
        copy(target.cross_attn.kpos_proj, source.cross_attention.k_position_proj, inputs=yx)
        copy(target.cross_attn.qpos_sine_proj, source.cross_attention.q_sine_proj, inputs=yx)
        copy(target.ffn.layers[0][0], source.ffn.fc1)
        copy(target.ffn.layers[1], source.ffn.fc2)
        for norm, add in zip(target.norms, (source.add_self, source.add_cross, source.ffn.add), strict=True):
            copy(norm, add.norm)
    return theirs, box


@pytest.mark.parametrize("seed", range(3))
def test_boxes_and_their_gradients_equal_mmdets(seed):
    torch.manual_seed(seed)
    like_dab = dict(separate_positions=True, share_scales=True, look_forward_twice=True)
    ours = DualQueryDecoder(
        WIDTH, 5, LAYERS, HEADS, 48, 0.0, dual_queries=False, attention=dict(position_temperature=20), **like_dab
    )
    torch.nn.init.normal_(ours.box[-1].weight, std=0.1)  # so that the anchors move
    theirs, box = their_decoder(ours)

    maps, no_token = torch.randn(2, WIDTH, 3, 4, requires_grad=True), torch.zeros(2, 1, dtype=torch.bool)
    texts = TextFeatures(torch.randn(2, 1, WIDTH), no_token, no_token, torch.zeros(2, 1, 2))
    memory = Memory.build(ImageFeatures((maps,)), texts)
    queries, _ = ours.start_queries(memory)
    found = torch.stack(ours.run_decoder(queries, memory)[0])

    is_padding = torch.zeros(2, 3, 4, dtype=torch.bool)
    positions = SinePositionalEncoding(WIDTH // 2, temperature=20, normalize=True, offset=-0.5)(is_padding)
    states, references = theirs(
        query=queries.content[:, 0],
        key=maps.flatten(2).transpose(1, 2),
        query_pos=ours.start.anchor_logits.expand(2, -1, -1),
        key_pos=positions.flatten(2).transpose(1, 2),
        reg_branches=box,
        key_padding_mask=is_padding.flatten(1),
    )
    wanted = (box(states) + inverse_sigmoid(references)).sigmoid()
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    gradients = [
        torch.autograd.grad(boxes.square().sum(), [maps, ours.start.anchor_logits]) for boxes in (found, wanted)
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
