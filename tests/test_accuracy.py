import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tfexport.bench.accuracy import ApMeter, as_truth
from tfexport.bench.boxes import BoxErrors
from tfexport.labels import coco_labels
from tfexport.runtime.detections import Detections


def scene(random):
    count = random.integers(0, 12)
    xywh = np.hstack([random.uniform(0, 300, (count, 2)), random.uniform(8, 160, (count, 2))])
    classes = random.integers(0, 4, count)
    labels = coco_labels(np.column_stack([xywh, xywh[:, 2] * xywh[:, 3] * 0.7, random.random(count) < 0.1, classes]))
    picked = random.integers(0, count, random.choice([0, 10, 300])) if count else []
    guessed = xywh[picked] + random.normal(0, 2, (len(picked), 4))
    guessed[:, 2:] += guessed[:, :2]
    scores = np.sort(random.random(len(picked)).round(2))[::-1]  # with ties
    wrong = random.random(len(picked)) < 0.2
    return labels, Detections(guessed.astype(np.float32), scores.astype(np.float32), classes[picked] + wrong)


@pytest.mark.parametrize("seed", range(4))
def test_map_equals_pycocotools(seed):
    random, meter, annotations, results = np.random.default_rng(seed), ApMeter(), [], []
    for image in range(15):
        labels, found = scene(random)
        meter.add(labels, found)
        for box, area, crowd, kind in zip(labels.xywh, labels.area, labels.crowd, labels.class_id, strict=True):
            where = {"id": len(annotations) + 1, "image_id": image, "category_id": int(kind)}
            annotations.append({**where, "bbox": box.tolist(), "area": area, "iscrowd": int(crowd)})
        for box, score, kind in zip(as_truth(found).xywh, found.confidence, found.class_id, strict=True):
            results.append({"image_id": image, "category_id": int(kind), "bbox": box.tolist(), "score": score})
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": index} for index in range(15)],
        "categories": [{"id": index} for index in range(5)],
        "annotations": annotations,
    }
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    ours = meter.result()
    assert [ours.overall, ours.small, ours.medium, ours.large] == pytest.approx(100 * evaluation.stats[[0, 3, 4, 5]])


def test_box_errors():
    def boxes(*rows):
        table = np.array(rows, np.float32)
        return Detections(table[:, :1] + np.float32([0, 0, 100, 100]), table[:, 1], table[:, 2].astype(np.int64))

    errors = BoxErrors()
    errors.add(
        boxes((0, 0.9, 0), (200, 0.8, 0), (400, 0.5, 0), (600, 0.251, 0)),
        boxes((0, 0.8, 0), (210, 0.8, 0), (400, 0.5, 1), (600, 0.249, 0)),
    )
    assert (errors.boxes, errors.missed, errors.extra, errors.moved) == (4, 1, 1, 1)
    assert errors.score_drift == pytest.approx(0.1)
