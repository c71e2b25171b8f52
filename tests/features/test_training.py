import numpy as np
import pytest

from ctloc_db import starter
from ctloc_db.anatomy.organs import OrganLabel
from ctloc_db.features import spine
from ctloc_db.features.body import crop_square, find_body_centre
from ctloc_db.features.learned import DISTANCE_UNIT_MM, LearnedDescriptor, pack_networks, unpack_networks
from ctloc_db.features.onnx_check import check_network
from ctloc_db.inference.atlas_file import read_atlas
from tests.support.phantom import load_grid, make_phantom

torch = pytest.importorskip("torch", reason="needs the train extra")

from ctloc_db.features.training.augment import Augmenter  # noqa: E402
from ctloc_db.features.training.negatives import generate_negative  # noqa: E402
from ctloc_db.features.training.network import CROP_SIZE, FineTunedNetwork, load_base_and_tuned  # noqa: E402
from ctloc_db.features.training.organ_targets import OrganTargets, compute_organ_loss  # noqa: E402
from ctloc_db.features.training.spine_network import SpineNetwork  # noqa: E402
from ctloc_db.features.training.train import train_network  # noqa: E402
from ctloc_db.features.training.train_spine import train_spine  # noqa: E402
from ctloc_db.features.training.volume import TrainingVolume  # noqa: E402


def make_training_volume(slice_count=30, lowest_mm=1100, step_mm=10.0, **organs):
    z_mm = np.arange(slice_count) * step_mm
    return TrainingVolume(make_phantom(slice_count, 100), z_mm, lowest_mm + z_mm, organs)


def test_onnx_network_matches_pytorch_and_round_trips():
    volume = make_training_volume(liver=OrganLabel(50, 200))
    descriptor = LearnedDescriptor(weights := train_network([volume], 3))
    crops = np.array(
        [crop_square(pixels, find_body_centre(pixels), CROP_SIZE) for pixels in volume.grid], np.float32
    )
    network = load_base_and_tuned(weights)[0].eval()
    with torch.no_grad():
        expected = np.hstack(list(network(torch.from_numpy(crops)[:, None]).values()))
    np.testing.assert_allclose(descriptor.extract_features(volume.grid), expected, atol=1e-4)
    assert network.to_onnx() == weights and descriptor.organs == ("liver",)


def test_spine_probabilities_match_pytorch():
    volume = make_training_volume(lowest_mm=1020, step_mm=15.0)
    assert train_spine([volume], 2) == b""
    halves = unpack_networks(train_spine([volume] * 5, 2))
    descriptor = LearnedDescriptor(weights := pack_networks([train_network([volume], 1), *halves]))
    check_network(weights)
    boxes = [
        crop_square(pixels, spine.find_spine_centre(pixels, find_body_centre(pixels)), spine.BOX_SIZE)
        for pixels in volume.grid
    ]
    sides = spine.split_sides(spine.compute_radiograph_rows(np.array(boxes)))
    with torch.no_grad():
        logits = SpineNetwork.from_onnx(*halves).eval()(torch.from_numpy(np.stack([sides, sides[::-1]])))
    actual = descriptor.read_spine(descriptor.extract_features(volume.grid))
    np.testing.assert_allclose(actual, logits.softmax(-1).mean(0), atol=1e-5)


@pytest.mark.parametrize("lowest_mm", [300, 1100, 1400])
@pytest.mark.parametrize("slice_count", [1, 2, 30])
def test_augmented_images_are_finite_and_keep_height(slice_count, lowest_mm):
    volume, augmenter = make_training_volume(slice_count, lowest_mm), Augmenter(np.random.default_rng(0))
    for index in np.arange(80) % slice_count:
        augmented = augmenter.augment_slice(volume, index)
        assert abs(augmented.shift_mm) <= 1.5
        for image in (augmented.image, generate_negative(augmenter, volume, index)):
            assert (
                image.shape == (CROP_SIZE, CROP_SIZE)
                and image.dtype == np.float32
                and np.isfinite(image).all()
            )


def test_organ_bounds_are_exact_only_where_an_end_is_labelled():
    complete, truncated = (
        make_training_volume(liver=OrganLabel(50, 200)),
        make_training_volume(liver=OrganLabel(None, 200)),
    )
    unlabelled = make_training_volume(lungs=OrganLabel(None, 100))
    targets = OrganTargets([complete, truncated, unlabelled])
    assert targets.organs == ("liver",)
    for volume, z_mm, expected in [
        (complete, 0, [[-50, -50], [200, 200]]),
        (truncated, 100, [[100, 130], [100, 100]]),
        (unlabelled, 280, [[215, 245], [-95, -65]]),
    ]:
        np.testing.assert_allclose(targets.get_bounds(volume, z_mm, 1100 + z_mm), [expected])


def test_organ_loss_is_least_at_labelled_distance_and_ignores_censored_distance():
    def compute_loss(predicted_mm, bounds_mm):
        outputs = torch.tensor([[[0, 0, *[predicted_mm / DISTANCE_UNIT_MM] * 2, 0, 0]]])
        return compute_organ_loss(outputs, torch.tensor([[[bounds_mm] * 2]], dtype=torch.float32)).item()

    assert min(range(-60, 61), key=lambda predicted_mm: compute_loss(predicted_mm, (-23, -23))) == -23
    assert compute_loss(150, (400, 400)) == pytest.approx(compute_loss(400, (400, 400)), abs=1e-4)


def test_fine_tuning_preserves_features_at_other_heights(shared):
    weights = unpack_networks(read_atlas(starter.ATLAS).models[0].row.descriptor.weights)[0]
    base, copy = load_base_and_tuned(weights)
    torch.nn.init.normal_(copy.embed.weight)
    heights_mm = torch.arange(171) * 10
    tuned = FineTunedNetwork(base, copy, (heights_mm > 1000) & (heights_mm < 1300)).to_onnx()
    check_network(tuned)
    for name, is_preserved in (("openkbp-24", True), ("crlm-1004", False)):
        grid = load_grid(shared / "corpus" / "volumes" / f"{name}.nii.gz")[0][-40:-10]
        base_features, tuned_features = (
            LearnedDescriptor(onnx_bytes).extract_features(grid)[:, :96] for onnx_bytes in (weights, tuned)
        )
        assert ((base_features * tuned_features).sum(1) > 0.999).tolist() == [is_preserved] * 30
    assert [network.to_onnx() for network in load_base_and_tuned(tuned)] == [base.to_onnx(), copy.to_onnx()]


def test_fine_tuning_preserves_outputs_of_organs_without_labels():
    volume = make_training_volume(liver=OrganLabel(50, 200), spleen=OrganLabel(100, 180))
    weights = train_network([volume], 1)
    tuned = train_network([make_training_volume(liver=OrganLabel(20, 100))], 3, weights, fine_tune=True)
    before, after = (
        descriptor.read_organs(descriptor.extract_features(volume.grid[:3]))
        for descriptor in map(LearnedDescriptor, (weights, tuned))
    )
    assert [np.allclose(before[organ], after[organ], atol=1e-5) for organ in before] == [False, True]


@pytest.mark.slow
def test_short_training_separates_head_from_abdomen_in_unseen_patients(shared):
    def load_volume(name, lowest_mm):
        grid, z_mm = load_grid(shared / "corpus" / "volumes" / f"{name}.nii.gz")
        return TrainingVolume(grid[-40:-10], z_mm[-40:-10], lowest_mm + z_mm[-40:-10])

    descriptor = LearnedDescriptor(
        train_network([load_volume("openkbp-24", 1305), load_volume("hcc-006", 1054)], 40)
    )
    head, other_head, trunk, other_trunk = (
        descriptor.extract_features(load_volume(name, 0).grid)[:, :96].mean(0)
        for name in ("openkbp-24", "openkbp-30", "hcc-006", "hcc-011")
    )
    assert other_head @ head > other_head @ trunk + 0.1
    assert other_trunk @ trunk > other_trunk @ head + 0.1
