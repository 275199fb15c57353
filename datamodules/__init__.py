"""PyTorch Lightning DataModules for text-to-image training."""

from typing import TYPE_CHECKING

from t2i_tokenizers.lazy import lazy_exports

if TYPE_CHECKING:
    from datamodules.callbacks.encoding import EncodeCallback
    from datamodules.callbacks.throughput import ThroughputCallback
    from datamodules.callbacks.vqgan import VQGANTokenizationCallback
    from datamodules.errors import DataError
    from datamodules.load.batch import Batch
    from datamodules.load.captions import CaptionAugmenter
    from datamodules.load.stream import bucket_stream
    from datamodules.load.transforms import TransformContext
    from datamodules.modules.kinds import (
        DPOPairDataModule,
        ImageTextDataModule,
        JDBFeatureDataModule,
        MixedDataModule,
        MSCOCOFeatureDataModule,
        PackedDataModule,
        PromptDataModule,
    )
    from datamodules.modules.staged import StagedDataModule
__all__ = [
    "Batch",
    "CaptionAugmenter",
    "DPOPairDataModule",
    "DataError",
    "EncodeCallback",
    "ImageTextDataModule",
    "JDBFeatureDataModule",
    "MSCOCOFeatureDataModule",
    "MixedDataModule",
    "PackedDataModule",
    "PromptDataModule",
    "StagedDataModule",
    "ThroughputCallback",
    "TransformContext",
    "VQGANTokenizationCallback",
    "bucket_stream",
]
__getattr__ = lazy_exports(
    __name__,
    {
        "Batch": "load.batch",
        "CaptionAugmenter": "load.captions",
        "DPOPairDataModule": "modules.kinds",
        "DataError": "errors",
        "EncodeCallback": "callbacks.encoding",
        "ImageTextDataModule": "modules.kinds",
        "JDBFeatureDataModule": "modules.kinds",
        "MSCOCOFeatureDataModule": "modules.kinds",
        "MixedDataModule": "modules.kinds",
        "PackedDataModule": "modules.kinds",
        "PromptDataModule": "modules.kinds",
        "StagedDataModule": "modules.staged",
        "TransformContext": "load.transforms",
        "ThroughputCallback": "callbacks.throughput",
        "VQGANTokenizationCallback": "callbacks.vqgan",
        "bucket_stream": "load.stream",
    },
)
