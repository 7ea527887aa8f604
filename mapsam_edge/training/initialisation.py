"""The start of a run: its dataset, and a trainer for a new or an initial model."""

import copy
import math
from typing import NamedTuple

import torch
from msgspec import structs

from mapsam_edge.labels.provenance import Provenance, get_provenance
from mapsam_edge.models import incremental_model, pretrained, thin_bundle
from mapsam_edge.models.cell_network import TILE_SIZES
from mapsam_edge.models.checkpoint import build_network, load_checkpoint, restore_network
from mapsam_edge.models.thin_unet import ThinUNet
from mapsam_edge.training import presets
from mapsam_edge.training.config import TrainingConfig
from mapsam_edge.training.dataset import TrainingDataset, downsample_samples, load_dataset
from mapsam_edge.training.events import Phase
from mapsam_edge.training.network_trainers import MapSamTrainer, UNetTrainer
from mapsam_edge.training.plots import save_label_plot
from mapsam_edge.training.sampling import count_valid_pixels
from mapsam_edge.training.split import split_dataset
from mapsam_runtime.bundle import Bundle
from mapsam_runtime.errors import InputError
from mapsam_runtime.files import hash_file
from mapsam_runtime.model import GeometryType, Model, TileSizes

# Divisors of the learning rate, for fine-tuning a bundle and the studio's incremental model
_BUNDLE_LR_DIVISOR, _STUDIO_LR_DIVISOR = 6, 3
_GEOMETRY_NAMES = {GeometryType.LINES: "lines", GeometryType.POLYGONS: "areas"}


class InitialState(NamedTuple):
    trainer: UNetTrainer | MapSamTrainer
    dataset: TrainingDataset
    provenance: Provenance  # The training data of the initial model or the teacher, and `dataset`
    weights_sha256: str | None  # Of SAM, the teacher or the initial thin network
    initial_network: ThinUNet | None = None  # A copy that training and resuming do not change


def initialise_thin(config: TrainingConfig) -> InitialState:
    path, learning_rate = config.initial_model_path, presets.THIN_LEARNING_RATE
    network, provenance, sha256 = None, None, None
    if teacher := config.teacher:
        model, dataset = teacher.model, TrainingDataset(teacher.model, [])
        if config.data_paths:
            dataset = load_dataset(config.data_paths, None, model, config.label_options, False)
        # The validation samples stay at full scale: the exported student is scored on them.
        samples = dataset.train_samples
        samples[:] = downsample_samples(samples, model.downsample_factor)
        provenance, sha256 = get_provenance(teacher.predictor.source), teacher.sha256
    elif path is None:
        dataset = _read_dataset(config, None)
    elif path.suffix != ".safetensors":
        bundle = Bundle.open(path)
        network = thin_bundle.load_thin_network(bundle)
        dataset = _read_dataset(config, bundle.model)
        provenance, sha256 = get_provenance(bundle.source), bundle.sha256
        learning_rate /= _BUNDLE_LR_DIVISOR
    else:  # Only the weights are reused. Scale and geometry statistics come from the labels.
        if not (saved_model := incremental_model.load_incremental_model(path)):
            raise InputError(f"{path}: this is not a studio project's model; omit --from.")
        (network, metadata), dataset = saved_model, _read_dataset(config, None)
        if metadata.model.features != dataset.model.features:
            raise InputError(
                f"{path}: the model predicts {metadata.model.display_name}, but the labels are of "
                f"{dataset.model.display_name}; omit --from."
            )
        provenance, sha256 = [], hash_file(path)
        learning_rate /= _STUDIO_LR_DIVISOR
    dataset = dataset if teacher else split_dataset(dataset, provenance)
    torch.manual_seed(config.seed)
    initial_network = copy.deepcopy(network).to(config.device) if network else None
    network = (network or ThinUNet(len(dataset.model.features))).to(config.device)
    arguments = presets.Budget(config.steps), config.seed, learning_rate, presets.CONSISTENCY_WEIGHT
    trainer = UNetTrainer(network, dataset.model, dataset.train_samples, *arguments)
    provenance = (provenance or []) + dataset.provenance
    return InitialState(trainer, dataset, provenance, sha256, initial_network)


def initialise_mapsam(config: TrainingConfig) -> InitialState:
    checkpoint = load_checkpoint(path) if (path := config.initial_model_path) else None
    preset = presets.build_preset(config.mapsam_options, checkpoint.config if checkpoint else None)
    tile_sizes = TileSizes.from_fixed_size(preset.network.tile_size)
    dataset = _read_dataset(config, checkpoint.model if checkpoint else None, tile_sizes)
    preset = preset.adapt_to_model(dataset.model)
    provenance = get_provenance(checkpoint.training) if checkpoint else None
    if preset.uses_holdout:
        dataset = split_dataset(dataset, provenance)
    base = pretrained.load_base(config.base_path)
    torch.manual_seed(config.seed)
    if path and checkpoint:
        network = restore_network(path, structs.replace(checkpoint, config=preset.network), base)
    else:
        network = build_network(preset.network, base)
    model, samples = dataset.model, dataset.train_samples
    epoch_steps = math.ceil(count_valid_pixels(samples) / tile_sizes.largest**2 / preset.batch_size)
    max_steps = config.steps or preset.default_steps or preset.default_epochs * epoch_steps
    budget = presets.Budget(None if config.minutes else max_steps)
    trainer = MapSamTrainer(network.to(config.device), model, samples, budget, config.seed, preset)
    return InitialState(trainer, dataset, (provenance or []) + dataset.provenance, base.sha256)


def _read_dataset(
    config: TrainingConfig, initial_model: Model | None, tile_sizes: TileSizes = TILE_SIZES
) -> TrainingDataset:
    """Load the labels at the working scale, and plot them before training starts."""
    model, factor = Model(config.features, tile_sizes), config.downsample_factor
    if initial_model:
        model = structs.replace(initial_model, tiles=tile_sizes)
        if len(config.features) == len(model.features) == 1:  # Only a single feature is renamed.
            model = structs.replace(model, features=config.features)
        elif config.features and set(config.features) != set(model.features):
            raise InputError(
                f"{config.initial_model_path}: the model predicts {model.display_name}, but "
                f"--feature is {', '.join(config.features)}; omit --feature or --from."
            )
        if factor not in (None, model.downsample_factor):
            raise InputError(
                f"{config.initial_model_path}: --from keeps the model's working scale, "
                f"{1 / model.downsample_factor:g}; omit --working-scale."
            )
        factor = model.downsample_factor
    config.report_progress(Phase.READING_LABELS, 0)
    paths, options = config.data_paths, config.label_options
    dataset = load_dataset(paths, config.validation_path, model, options, not initial_model)
    if dataset.background_classes:
        config.log_message(f"Counted as background: {', '.join(dataset.background_classes)}.")
    dataset = dataset.to_working_scale(factor)
    if (factor := dataset.model.downsample_factor) > 1:
        config.log_message(f"Working at 1/{factor} scale; the results have the scans' full scale.")
    save_label_plot(plot_path := config.get_sibling_path(".labels.png"), dataset)
    for index, fraction in enumerate(dataset.foreground_fractions):
        name, stats = dataset.model.features[index], dataset.model.geometry_stats[index]
        config.log_message(
            f"{name}: {_GEOMETRY_NAMES[stats.geometry_type]} about {stats.width:.0f} px wide, on "
            f"{fraction:.1%} of the labelled area."
        )
    config.log_message(f"{plot_path} shows how the labels were read.")
    return dataset
