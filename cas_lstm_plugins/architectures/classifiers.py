"""The CAS-LSTM paper's classifiers, each with the settings of its best row, and two smaller ones."""

from collections.abc import Mapping

from cas_lstm_plugins.architectures.base import Architecture, Settings

_COMMON: Settings = {
    "task": "cas_classification",
    "criterion": "cas_classification_loss",
    "batch_size": 128,
    "required_batch_size_multiple": 1,
    "clip_norm": 5.0,
    "best_checkpoint_metric": "accuracy",
    "maximize_best_checkpoint_metric": True,
}
# A checkpoint is three times the weights, and the mean of a classifier's last ones is seldom better than its best.
_FEW_CHECKPOINTS: Settings = {"keep_last_epochs": 1, "keep_interval_updates": 1}
_ADAM: Settings = {**_COMMON, "optimizer": "cas_adam", "lr": 0.001, "lr_scheduler": "cosine"}
# The paper has pretrained vectors. Random ones must move much further, so they are stored small and scaled up.
_FROM_SCRATCH: Settings = {"embeddings": "trained", "embed_init": 0.02, "embed_scale": 5.0}


def _pairs(corpus: str, settings: Settings) -> Architecture:
    return Architecture(
        model="cas_classifier",
        task="classification",
        summary=f"the paper's model for {corpus}: {settings.get('num_layers', 2)} layers of 300 in each direction",
        settings={"embed_dropout": 0.15, **settings},
        preset={**_ADAM, **_FEW_CHECKPOINTS, "l2_penalty": 0.002},
        epochs=10,
        validations_per_epoch=10,
        without_vectors=_FROM_SCRATCH,
    )


def _sentiment(corpus: str, width: int) -> Architecture:
    head: Settings = {"head_size": 300, "head_norm": "none", "head_dropout": 0.5}
    return Architecture(
        model="cas_classifier",
        task="classification",
        summary=f"the paper's model for {corpus}: 2 layers of {width} in each direction",
        settings={"hidden_size": width, "embeddings": "trained", "embed_dropout": 0.5, **head},
        preset={
            **_COMMON,
            **_FEW_CHECKPOINTS,
            "optimizer": "adadelta",
            "lr": 1.0,
            "lr_scheduler": "cas_plateau",
            "lr_patience": 10,
            "l2_penalty": 0.005,
        },
        epochs=50,
        validations_per_epoch=2,
        without_vectors={**_FROM_SCRATCH, "embed_init": 0.01, "embed_scale": 10.0},
    )


ARCHITECTURES: Mapping[str, Architecture] = {
    "cas_classifier_tiny": Architecture(
        model="cas_classifier",
        task="classification",
        summary="2 layers of 32 in each direction; trains quickly, for tests and toy data",
        settings={"hidden_size": 32, "embed_dim": 32, "head_size": 64, "embeddings": "trained"},
        preset={**_ADAM, "lr": 0.005, "batch_size": 32, "l2_penalty": 0.001},
        epochs=10,
        validations_per_epoch=1,
    ),
    "cas_classifier_small": Architecture(
        model="cas_classifier",
        task="classification",
        summary="2 layers of 64 in each direction, beside a bag of words; for a few thousand rows of your own",
        settings={
            "hidden_size": 64,
            "embed_dim": 128,
            "embeddings": "trained",
            "embed_init": 0.01,
            "embed_dropout": 0.5,
            "head_layers": 0,
            "head_norm": "none",
            "head_dropout": 0.5,
            "bag_share": 0.75,
        },
        preset={
            **_COMMON,
            **_FEW_CHECKPOINTS,
            "optimizer": "cas_adam",
            "lr": 0.002,
            "lr_scheduler": "fixed",
            "batch_size": 32,
            "average_after": 1,
            "average_power": 2,
            "patience": 4,
        },
        epochs=6,
        validations_per_epoch=1,
    ),
    "cas_classifier_snli": _pairs("SNLI", {"num_layers": 3, "head_layers": 2, "head_dropout": 0.15}),
    "cas_classifier_mnli": _pairs("MultiNLI", {"head_layers": 2, "head_dropout": 0.2}),
    "cas_classifier_quora": _pairs("Quora", {"pair_features": "symmetric", "head_dropout": 0.2}),
    "cas_classifier_sst2": _sentiment("SST-2", width=150),
    "cas_classifier_sst5": _sentiment("SST-5", width=300),
}
