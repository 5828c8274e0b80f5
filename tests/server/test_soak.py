from benchmarks.serving_load import exported
from benchmarks.serving_soak import KINDS, soak


def test_mixed_requests_each_get_the_right_answer_and_memory_levels_off(models, tmp_path):
    report = soak(exported(models.checkpoint("tiny"), tmp_path), requests=300, distinct=12)
    assert report.kinds.keys() == KINDS.keys()
    assert report.wrong == []
    assert report.megabytes[-1] < 1.25 * report.megabytes[4]
