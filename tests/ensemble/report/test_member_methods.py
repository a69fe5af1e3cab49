from ensemble.report.member_methods import describe_candidate
from tasks.recipe import Candidate, Recipe


def describe(**recipe):
    candidate = Candidate(colorization="rgb", backbone="resnet18", recipe=Recipe(**recipe), seed=0)
    return describe_candidate(candidate, dict.fromkeys(candidate.members.values(), 0.5))


def test_a_fine_tuned_network_is_described_with_its_default_rate():
    assert describe(turns=1, balance=0) == (
        "The network resnet18.tv_in1k, with its pretrained weights, received the colorization “rgb”, resized "
        "and padded to 64 × 64 px. It was fine-tuned for 6 epochs by AdamW, with batches of 32, a weight "
        "decay of 0.01 and a one-cycle learning rate that peaked at 0.001 (5e-05 without batch "
        "normalization); the rate of the new layers was 0.005. Training images were not augmented. "
        "The features were classified by its linear layer (weight 0.50)."
    )


def test_a_view_is_described_and_any_other_field_is_named():
    text = describe(
        frozen=True, heads=["ridge"], fit="squash", orientation=1, resolution=32, pose_aware=False
    )
    assert "resized without padding to 64 × 64 px, rotated by 90° and resampled to 32 px." in text
    assert "It used pose_aware = False." in text
