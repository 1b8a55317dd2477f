"""TensorRT's EfficientNMS_TRT, against its definition in NumPy."""

import numpy as np
import pytest
from harness import Model, assert_close
from onnx import helper

f32 = np.float32
MOST_CANDIDATES = 5000


def ordered(boxes):
    low, high = boxes[..., :2], boxes[..., 2:]
    return np.concatenate([np.minimum(low, high), np.maximum(low, high)], axis=-1)


def overlap(a, b):
    common = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
    return common and common / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - common)


def decoded(boxes, anchors, box_coding):
    if not box_coding:
        return boxes if anchors is None else ordered(boxes) + ordered(anchors)
    centres, sizes = boxes[..., :2], boxes[..., 2:]
    if anchors is not None:
        centres = centres * anchors[..., 2:] + anchors[..., :2]
        sizes = np.exp(sizes) * anchors[..., 2:]
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=-1)


def detect(boxes, scores, anchors=None, **given):
    batch, count, classes = scores.shape[:3]
    most = given.get("max_output_boxes", 100)
    scores = scores.reshape(batch, count, classes)
    chances = 1 / (1 + np.exp(-scores)) if given.get("score_activation") else scores
    corners = decoded(
        boxes if boxes.ndim == 4 else boxes[:, :, None],
        None if anchors is None else anchors[:, :, None],
        np.any(given.get("box_coding", 0)),
    )
    corners = np.broadcast_to(corners, (batch, count, classes, 4))
    takes_part = chances >= given.get("score_threshold", 0.5)
    takes_part &= np.arange(classes) != given.get("background_class", -1)
    results = (
        np.zeros((batch, 1), np.int32),
        np.zeros((batch, most, 4), boxes.dtype),
        np.zeros((batch, most), boxes.dtype),
        np.zeros((batch, most), np.int32),
    )
    for image in range(batch):
        best = np.argsort(-scores[image][takes_part[image]], kind="stable")[:MOST_CANDIDATES]
        kept = {}
        for box, label in np.argwhere(takes_part[image])[best]:
            own, at = ordered(corners[image, box, label]).astype(f32), results[0][image, 0]
            rivals = kept.setdefault(0 if given.get("class_agnostic") else label, [])
            if at == most or any(
                overlap(own, r) >= given.get("iou_threshold", 0.5) for r in rivals
            ):
                continue
            rivals.append(own)
            results[0][image] += 1
            results[1][image, at] = corners[image, box, label]
            results[2][image, at] = chances[image, box, label]
            results[3][image, at] = label
    return results


class Detector(Model):
    def __init__(self):
        super().__init__(17)
        self.domains.append(helper.make_opsetid("TRT", 1))
        self.expected = {}
        self.random = np.random.default_rng(0)

    def uniform(self, *shape, scale=1):
        return self.random.random(shape, f32) * scale

    def add(self, *arrays, domain="TRT", **attributes):
        names = self.node("EfficientNMS_TRT", *map(self.input, arrays), outputs=4, **attributes)
        self.nodes[-1].domain = domain
        self.expected |= zip(self.output(*names), detect(*arrays, **attributes), strict=True)
        return names


def test_every_attribute_and_form_of_input(cpu):
    m = Detector()
    boxes, scores = m.uniform(2, 40, 4, scale=10), m.uniform(2, 40, 3)
    m.add(boxes, scores)
    m.add(boxes, scores, domain="", plugin_version="1", plugin_namespace="", max_output_boxes=7)
    m.add(boxes, scores, class_agnostic=1, iou_threshold=0.2, max_output_boxes=200)
    # YOLOv6 and YOLOv7 write lists of one.
    m.add(boxes, scores, background_class=[1], box_coding=[1], score_threshold=0.1)
    m.add(boxes[:, :, None], scores[..., None] * 6 - 3, score_activation=1, score_threshold=0.25)
    m.add(boxes, scores - 2, score_activation=1, score_threshold=0.0)
    m.add(m.uniform(2, 40, 3, 4), scores)
    m.add(boxes.astype(np.float16), scores.astype(np.float16))
    for box_coding in (0, 1):
        for anchors in (m.uniform(1, 40, 4, scale=10), m.uniform(2, 40, 4, scale=10)):
            m.add(m.uniform(2, 40, 4), scores, anchors, box_coding=box_coding)
    m.add(boxes, np.where(scores < 0.3, np.nan, scores))
    m.add(boxes, scores, score_threshold=2.0)
    m.add(boxes[:, :0], scores[:, :0])
    assert_close(cpu.run(m), m.expected)


def test_meeting_a_threshold_counts(cpu):
    m = Detector()
    count, *_ = m.add(f32([[[0, 0, 2, 2], [0, 0, 2, 1], [5, 5, 6, 6]]]), f32([[[1], [1], [0.5]]]))
    assert m.expected[count] == 2
    assert_close(cpu.run(m), m.expected)


def test_only_the_best_candidates_take_part(cpu):
    m = Detector()
    for copies in (MOST_CANDIDATES - 1, MOST_CANDIDATES):
        boxes = f32([[[0, 0, 1, 1]] * copies + [[5, 5, 6, 6]]])
        count, *_ = m.add(boxes, f32([[[1]] * copies + [[0.9]]]))
        assert m.expected[count] == 1 + (copies < MOST_CANDIDATES)
    assert_close(cpu.run(m), m.expected)


def test_classes_stay_apart_across_panels(device):
    m = Detector()
    boxes, scores = m.uniform(2, 370, 4) + f32([0, 0, 3, 3]), m.uniform(2, 370, 3)
    scores[0] -= 0.9  # few pass, which saves time
    m.add(boxes, scores, score_threshold=0.0, iou_threshold=0.65)
    assert_close(device.run(m), m.expected)


@pytest.mark.real_gpu
@pytest.mark.parametrize("class_agnostic", [0, 1])
def test_at_the_size_of_a_real_detector(gpu, class_agnostic):
    m = Detector()
    boxes, scores = m.uniform(2, 8400, 4) * f32([640, 640, 200, 200]), m.uniform(2, 8400, 80) ** 64
    m.add(boxes, scores, box_coding=1, score_threshold=0.25, class_agnostic=class_agnostic)
    assert_close(gpu.run(m), m.expected, atol=1e-4)


def test_no_shape_waits_for_the_detections(cpu):
    m = Detector()
    count, boxes, *_ = m.add(m.uniform(1, 20, 4), m.uniform(1, 20, 2))
    m.output(m.node("Neg", boxes), m.node("Neg", count))
    # Inspecting stops where the host would wait.
    assert any("Neg1" in launch["nodes"] for launch in cpu.inspect(m))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(1, 5, 4), (1, 2, 5)], "float32 boxes of 1x5x4 do not fit scores of 1x2x5"),
        ([(1, 5, 3, 4), (1, 5, 2)], "boxes of 1x5x3x4 do not fit"),
        ([(1, 5, 4), (1, 5, 2), (5, 4)], "anchors of 5x4 do not fit"),
    ],
)
def test_inputs_that_do_not_fit(cpu, shapes, message):
    m = Model()
    m.output(m.node("EfficientNMS_TRT", *(m.input(np.ones(shape, f32)) for shape in shapes)))
    assert message in cpu.refusal(m)
