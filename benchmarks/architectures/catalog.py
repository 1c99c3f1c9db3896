"""The architectures, each with a constructor and a generator of inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from exports.exporters import Inputs
from torch import nn

CLASS_COUNT = 10
VOCABULARY_SIZE = 100
TOKEN_COUNT = 12
CALIBRATION_BATCH_SIZE = 8
# The standard deviation that is added to a parameter whose elements are all equal.
PARAMETER_NOISE = 0.1

ENCODER = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 64,
    "initializer_range": 0.1,
}
TEXT_ENCODER = ENCODER | {"vocab_size": VOCABULARY_SIZE}
ENCODER_DECODER = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
}
RESNET_BACKBONE = {"embedding_size": 16, "hidden_sizes": [16, 32, 32, 64], "depths": [1, 1, 1, 1]}
WAVEFORM_ENCODER = TEXT_ENCODER | {
    "conv_dim": (16, 16, 16),
    "conv_kernel": (10, 3, 3),
    "conv_stride": (5, 2, 2),
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 4,
}
SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


@dataclass(frozen=True)
class Architecture:
    name: str
    domain: str
    create_module: Callable[[], nn.Module]
    # Takes the batch size.
    generate_inputs: Callable[[int], Inputs]
    # Whether the values of the inputs decide the shapes of the outputs, as after NMS.
    has_data_dependent_shapes: bool = False

    def build_module(self) -> nn.Module:
        """Return the seeded module in eval mode, with weights that let every branch matter."""
        torch.manual_seed(0)
        module = self.create_module().eval().requires_grad_(False)
        for parameter in module.parameters():
            if parameter.min() == parameter.max():
                parameter += PARAMETER_NOISE * torch.randn_like(parameter)
        calibrate_batch_norms(module, self.generate_inputs(CALIBRATION_BATCH_SIZE))
        return module


def calibrate_batch_norms(module: nn.Module, inputs: Inputs) -> None:
    """Set the running statistics to those of `inputs`, so that activations keep their scale."""
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.train()
    module(*inputs)
    module.eval()


class TensorInterface(nn.Module):
    """Calls a model with positional tensors, and returns the selected fields of its result."""

    def __init__(self, model: nn.Module, keywords: list[str], fields: list[str]) -> None:
        super().__init__()
        self.model = model
        self.keywords = keywords
        self.fields = fields

    def forward(self, x: torch.Tensor, y: torch.Tensor | None = None) -> tuple[torch.Tensor, ...]:
        result = self.model(**dict(zip(self.keywords, (x, y), strict=False)))
        if isinstance(result, list):  # torchvision's detectors give one dict per image
            result = result[0]
        return tuple(result[field] for field in self.fields)


def create_timm_model(name: str, **options: Any) -> nn.Module:
    import timm

    return timm.create_model(name, num_classes=CLASS_COUNT, **options)


def create_torchvision_model(name: str, **options: Any) -> nn.Module:
    import torchvision

    return torchvision.models.get_model(name, num_classes=CLASS_COUNT, **options)


def create_lraspp() -> nn.Module:
    model = create_torchvision_model("lraspp_mobilenet_v3_large", weights_backbone=None)
    return TensorInterface(model, ["input"], ["out"])


def create_torchvision_detector(name: str, **options: Any) -> nn.Module:
    model = create_torchvision_model(name, weights_backbone=None, **options)
    return TensorInterface(model, ["images"], ["boxes", "scores", "labels"])


def create_transformers_model(
    class_name: str, keywords: list[str], fields: list[str], **options: Any
) -> nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**options))
    return TensorInterface(model, keywords, fields) if fields else model


def create_transformers_detector(class_name: str, **options: Any) -> nn.Module:
    return create_transformers_model(
        class_name, ["pixel_values"], ["logits", "pred_boxes"], num_labels=CLASS_COUNT, **options
    )


def create_text_model(class_name: str, field: str, **options: Any) -> nn.Module:
    keywords = ["input_ids", "attention_mask"]
    return create_transformers_model(class_name, keywords, [field], **options)


def generate_floats(*shape: int) -> Callable[[int], Inputs]:
    return lambda batch_size: (torch.randn(batch_size, *shape),)


def generate_token_ids(batch_size: int) -> torch.Tensor:
    return torch.randint(3, VOCABULARY_SIZE, (batch_size, TOKEN_COUNT))


def generate_padded_text(batch_size: int) -> Inputs:
    lengths = torch.randint(TOKEN_COUNT // 2, TOKEN_COUNT, (batch_size, 1))
    return generate_token_ids(batch_size), (torch.arange(TOKEN_COUNT) < lengths).long()


def generate_text_pair(batch_size: int) -> Inputs:
    return generate_token_ids(batch_size), generate_token_ids(batch_size)


def generate_spectrogram_and_text(batch_size: int) -> Inputs:
    return torch.randn(batch_size, 16, 40), generate_token_ids(batch_size)


generate_images = generate_floats(3, 64, 64)
generate_waveforms = generate_floats(800)

VISION_MODELS = {
    "efficientnetv2": partial(create_timm_model, "tf_efficientnetv2_b0", depth_multiplier=0.2),
    "convnextv2": partial(create_timm_model, "convnextv2_atto", depths=(1, 1, 1, 1)),
    "swin": partial(
        create_timm_model,
        "swin_tiny_patch4_window7_224",
        img_size=64,
        window_size=4,
        embed_dim=24,
        depths=(2, 2),
        num_heads=(3, 6),
    ),
    "mobilevit": partial(create_timm_model, "mobilevit_xxs"),
    "eva02": partial(
        create_timm_model, "eva02_tiny_patch14_224", img_size=64, depth=2, head_init_scale=1.0
    ),
    "resnest": partial(create_timm_model, "resnest14d", channels=(16, 32, 32, 64)),
    "googlenet": partial(
        create_torchvision_model,
        "googlenet",
        aux_logits=False,
        transform_input=True,
        init_weights=False,
    ),
    "lraspp": create_lraspp,
    "segformer": partial(
        create_transformers_model,
        "SegformerForSemanticSegmentation",
        ["pixel_values"],
        ["logits"],
        depths=[1, 1, 1, 1],
        decoder_hidden_size=32,
    ),
}

DETECTORS = {
    "yolos": partial(
        create_transformers_detector,
        "YolosForObjectDetection",
        image_size=[96, 96],
        num_detection_tokens=8,
        **ENCODER,
    ),
    "detr": partial(
        create_transformers_detector,
        "DetrForObjectDetection",
        backbone_config={"model_type": "resnet", "out_features": ["stage4"], **RESNET_BACKBONE},
        num_queries=8,
        init_std=0.1,
        **ENCODER_DECODER,
    ),
    "rt_detr": partial(
        create_transformers_detector,
        "RTDetrForObjectDetection",
        backbone_config={
            "model_type": "rt_detr_resnet",
            "out_indices": [2, 3, 4],
            **RESNET_BACKBONE,
        },
        encoder_hidden_dim=32,
        encoder_in_channels=[32, 32, 64],
        decoder_in_channels=[32, 32, 32],
        num_queries=8,
        initializer_range=0.1,
        **ENCODER_DECODER,
    ),
}

DETECTORS_WITH_NMS = {
    "ssdlite": partial(
        create_torchvision_detector,
        "ssdlite320_mobilenet_v3_large",
        detections_per_img=10,
        topk_candidates=10,
    ),
    "faster_rcnn": partial(
        create_torchvision_detector,
        "fasterrcnn_mobilenet_v3_large_320_fpn",
        min_size=96,
        max_size=96,
        rpn_post_nms_top_n_test=10,
        box_detections_per_img=10,
    ),
}

TEXT_MODELS = {
    "distilbert": partial(
        create_text_model,
        "DistilBertForSequenceClassification",
        "logits",
        vocab_size=VOCABULARY_SIZE,
        dim=32,
        n_layers=2,
        n_heads=4,
        hidden_dim=64,
        initializer_range=0.1,
    ),
    "deberta_v2": partial(
        create_text_model,
        "DebertaV2Model",
        "last_hidden_state",
        relative_attention=True,
        position_buckets=8,
        pos_att_type=["p2c", "c2p"],
        **TEXT_ENCODER,
    ),
    "modernbert": partial(
        create_text_model,
        "ModernBertModel",
        "last_hidden_state",
        local_attention=8,
        **TEXT_ENCODER,
        **SPECIAL_TOKENS,
    ),
    "qwen3": partial(
        create_text_model,
        "Qwen3ForCausalLM",
        "logits",
        num_key_value_heads=2,
        head_dim=8,
        use_cache=False,
        **TEXT_ENCODER,
    ),
    "mamba": partial(
        create_text_model,
        "MambaForCausalLM",
        "logits",
        vocab_size=VOCABULARY_SIZE,
        hidden_size=32,
        num_hidden_layers=1,
        use_cache=False,
    ),
}

create_t5 = partial(
    create_transformers_model,
    "T5ForConditionalGeneration",
    ["input_ids", "decoder_input_ids"],
    ["logits"],
    vocab_size=VOCABULARY_SIZE,
    d_model=32,
    d_kv=8,
    d_ff=64,
    num_layers=1,
    num_heads=4,
    use_cache=False,
)
create_whisper = partial(
    create_transformers_model,
    "WhisperForConditionalGeneration",
    ["input_features", "decoder_input_ids"],
    ["logits"],
    vocab_size=VOCABULARY_SIZE,
    num_mel_bins=16,
    max_source_positions=20,
    decoder_start_token_id=1,
    init_std=0.1,
    use_cache=False,
    **ENCODER_DECODER,
    **SPECIAL_TOKENS,
)
create_wav2vec2 = partial(
    create_transformers_model, "Wav2Vec2ForCTC", ["input_values"], ["logits"], **WAVEFORM_ENCODER
)
create_conformer = partial(
    create_transformers_model,
    "Wav2Vec2ConformerForCTC",
    ["input_values"],
    ["logits"],
    **WAVEFORM_ENCODER,
)
create_hifigan = partial(
    create_transformers_model,
    "SpeechT5HifiGan",
    [],
    [],
    model_in_dim=16,
    upsample_initial_channel=32,
    upsample_rates=[4, 4],
    upsample_kernel_sizes=[8, 8],
    resblock_kernel_sizes=[3, 7],
    resblock_dilation_sizes=[[1, 3], [1, 3]],
    initializer_range=0.1,
)


def create_encodec_encoder() -> nn.Module:
    options = {"hidden_size": 16, "num_filters": 4, "upsampling_ratios": [4, 2]}
    return create_transformers_model("EncodecModel", [], [], **options).encoder


ARCHITECTURES = [
    *(Architecture(name, "vision", new, generate_images) for name, new in VISION_MODELS.items()),
    *(Architecture(name, "detection", new, generate_images) for name, new in DETECTORS.items()),
    *(
        Architecture(name, "detection", new, generate_images, has_data_dependent_shapes=True)
        for name, new in DETECTORS_WITH_NMS.items()
    ),
    *(Architecture(name, "text", new, generate_padded_text) for name, new in TEXT_MODELS.items()),
    Architecture("t5", "text", create_t5, generate_text_pair),
    Architecture("whisper", "speech", create_whisper, generate_spectrogram_and_text),
    Architecture("wav2vec2", "speech", create_wav2vec2, generate_waveforms),
    Architecture("conformer", "speech", create_conformer, generate_waveforms),
    Architecture("hifigan", "speech", create_hifigan, generate_floats(20, 16)),
    Architecture("encodec", "speech", create_encodec_encoder, generate_floats(1, 200)),
]
