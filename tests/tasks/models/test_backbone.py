import pytest
import timm
import torch
import torchvision

from tasks.backbones.pretrained import (
    check_backbone,
    convert_to_half,
    download_weights,
    get_timm_name,
    read_weights,
)
from tasks.models.backbone import Backbone
from tasks.recipe import Recipe
from tasks.runtime.errors import InputError


def create_images(size, channel_count=3):
    return 255 * torch.rand(2, channel_count, size, size, generator=torch.Generator().manual_seed(0))


def is_close(actual, expected):
    return (actual - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(
    ("backbone", "options"), [("resnet18", {}), ("mobilenetv2", {}), ("dinov2", {"img_size": 56})]
)
def test_features_equal_those_of_the_pretrained_timm_model(backbone, options):
    model = Backbone(backbone, Recipe(size=56), 3, download_weights(backbone)).eval()
    reference = timm.create_model(get_timm_name(backbone), pretrained=True, num_classes=0, **options).eval()
    normalize = torchvision.transforms.Normalize(
        reference.pretrained_cfg["mean"], reference.pretrained_cfg["std"]
    )
    assert is_close(model(create_images(56)), reference(normalize(create_images(56) / 255)))


def test_a_transformer_accepts_any_size_and_channel_count():
    model = Backbone(
        "dinov2", Recipe(size=33, drop_stages=10, pooling="mean_max"), 5, download_weights("dinov2")
    )
    assert model(create_images(33, 5)).shape == (2, 2 * 384)
    assert len(model.model.blocks) == 2


@pytest.mark.parametrize(("backbone", "options"), [("googlenet", {"init_weights": False}), ("alexnet", {})])
def test_torchvision_backbones_load_a_weights_file(backbone, options, tmp_path):
    reference = torchvision.models.get_model(backbone, **options).eval()
    torch.save(reference.state_dict(), tmp_path / "weights.pth")
    model = Backbone(backbone, Recipe(), 3, read_weights(tmp_path / "weights.pth")).eval()
    classifier = reference.fc if backbone == "googlenet" else reference.classifier[-1]
    assert is_close(
        classifier(model(create_images(64))), reference((create_images(64) - model.mean) / model.std)
    )


def test_weights_of_another_network_raise_an_error():
    with pytest.raises(RuntimeError, match="Missing key"):
        Backbone("resnet18", Recipe(), 3, download_weights("mobilenetv2"))


def test_the_error_names_a_file_without_weights(tmp_path):
    for name in "notes.pth", "notes.safetensors":
        (tmp_path / name).write_text("not weights")
        with pytest.raises(InputError, match=f"{name} is neither"):
            read_weights(tmp_path / name)


def test_the_error_for_unpublished_weights_suggests_the_weights_flag():
    with pytest.raises(InputError, match="--weights resnet200=FILE"):
        download_weights("resnet200")


def test_a_mistyped_backbone_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean 'resnet18'"):
        check_backbone("ResNet-18")


def test_a_running_variance_beyond_the_float16_range_is_preserved():
    assert convert_to_half({"running_var": torch.tensor([1e6])})["running_var"] == 1e6
