"""PyTorch Lightning DataModules for text-to-image training."""

from typing import TYPE_CHECKING

from t2i_tokenizers.lazy import lazy_exports

if TYPE_CHECKING:
    from datamodules.callbacks.throughput import ThroughputCallback
    from datamodules.callbacks.vqgan import VQGANTokenizationCallback
    from datamodules.errors import DataError
    from datamodules.load.batch import Batch
    from datamodules.load.stream import bucket_stream
    from datamodules.modules.kinds import (
        DPOPairDataModule,
        ImageTextDataModule,
        JDBFeatureDataModule,
        MixedDataModule,
        MSCOCOFeatureDataModule,
        PackedDataModule,
    )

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
        "Batch": "load.batch",
        "DPOPairDataModule": "modules.kinds",
        "DataError": "errors",
        "ImageTextDataModule": "modules.kinds",
        "JDBFeatureDataModule": "modules.kinds",
        "MSCOCOFeatureDataModule": "modules.kinds",
        "MixedDataModule": "modules.kinds",
        "PackedDataModule": "modules.kinds",
        "ThroughputCallback": "callbacks.throughput",
        "VQGANTokenizationCallback": "callbacks.vqgan",
        "bucket_stream": "load.stream",
    },
)
