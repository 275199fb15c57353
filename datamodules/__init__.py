"""PyTorch Lightning DataModules for text-to-image training."""

from typing import TYPE_CHECKING

from t2i_tokenizers.lazy import lazy_exports

if TYPE_CHECKING:
    from datamodules.batch import Batch
    from datamodules.callbacks.throughput import ThroughputCallback
    from datamodules.callbacks.vqgan import VQGANTokenizationCallback
    from datamodules.errors import DataError
    from datamodules.load.stream import bucket_stream
    from datamodules.modules.features import JDBFeatureDataModule, MSCOCOFeatureDataModule
    from datamodules.modules.images import DPOPairDataModule, ImageTextDataModule
    from datamodules.modules.mixed import MixedDataModule
    from datamodules.modules.packed import PackedDataModule

__all__ = [
    "Batch",
    "DPOPairDataModule",
    "DataError",
    "ImageTextDataModule",
    "JDBFeatureDataModule",
    "MSCOCOFeatureDataModule",
    "MixedDataModule",
    "PackedDataModule",
    "ThroughputCallback",
    "VQGANTokenizationCallback",
    "bucket_stream",
]
__getattr__ = lazy_exports(
    __name__,
    {
        "Batch": "batch",
        "DPOPairDataModule": "modules.images",
        "DataError": "errors",
        "ImageTextDataModule": "modules.images",
        "JDBFeatureDataModule": "modules.features",
        "MSCOCOFeatureDataModule": "modules.features",
        "MixedDataModule": "modules.mixed",
        "PackedDataModule": "modules.packed",
        "ThroughputCallback": "callbacks.throughput",
        "VQGANTokenizationCallback": "callbacks.vqgan",
        "bucket_stream": "load.stream",
    },
)
