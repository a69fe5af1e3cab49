"""Short names for timm models."""

# The ResNets are torchvision's original weights, which fine-tune faster than timm's defaults.
SHORT_NAMES = {
    "resnet18": "resnet18.tv_in1k",
    "resnet50": "resnet50.tv_in1k",
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "vgg16": "vgg16.tv_in1k",
    "convnext": "convnext_tiny.fb_in22k_ft_in1k",
    "dinov2": "vit_small_patch14_dinov2.lvd142m",
    "dinov2_base": "vit_base_patch14_dinov2.lvd142m",
    "dinov2_registers": "vit_small_patch14_reg4_dinov2.lvd142m",
    "clip": "vit_base_patch32_clip_quickgelu_224.openai",
    "efficientnetv2": "tf_efficientnetv2_s.in21k_ft_in1k",
}
STATISTICS_BACKBONE = "statistics"  # `tasks.models.statistics`, which has no weights.


def get_timm_name(backbone: str) -> str:
    return SHORT_NAMES.get(backbone, backbone)
