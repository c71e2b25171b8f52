"""Synthetic scans for tests: a phantom, and any HU array as a DICOM series or a NIfTI file.

Arrays are (slice, row, column) in patient orientation, lowest slice first, like the working grid.
"""

import copy
import uuid
from pathlib import Path

import imagecodecs
import nibabel
import numpy as np
import pydicom
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate

from ctloc_db.imaging.read import read_scans

ENCODERS = {
    uid.JPEGLosslessSV1: lambda pixels: imagecodecs.jpeg8_encode(
        pixels.view("u2"), lossless=True, predictor=1, bitspersample=16
    ),
    uid.JPEGLSLossless: lambda pixels: imagecodecs.jpegls_encode(pixels.view("u2")),
    uid.JPEG2000Lossless: lambda pixels: imagecodecs.jpeg2k_encode(
        pixels, codecformat="J2K", reversible=True
    ),
}


def make_phantom(slices=12, size=64, seed=0):
    """A noisy, asymmetric body in which every slice is distinct."""
    z, y, x = np.meshgrid(np.linspace(0, 1, slices), *[np.linspace(-1, 1, size)] * 2, indexing="ij")
    hu = np.full(z.shape, -1000.0)
    hu[(x / 0.8) ** 2 + (y / 0.6) ** 2 < 1] = -90
    hu[(x / 0.7) ** 2 + (y / 0.5) ** 2 < 1] = 40
    hu[np.hypot(x + 0.35, y + 0.1) < 0.1 + 0.15 * z] = -800
    hu[np.hypot(x - 0.3 * z, y - 0.3) < 0.12] = 600
    return (hu + np.random.default_rng(seed).normal(0, 5, hu.shape)).astype(np.int16)


def load_grid(path):
    """The working grid and `z_mm` of the one volume at a path, such as a corpus volume."""
    (volume,) = read_scans(path)
    return volume.read_grid(range(len(volume))), volume.z_mm


def generate_uid():
    return f"2.25.{uuid.uuid4().int}"


def make_datasets(hu, z_mm=None, pixel_mm=2.5, **tags):
    """A CT series in memory. `z_mm` is a step (5 by default) or each slice's z.

    Further keywords set attributes: None removes one, and a function is called with the slice's index.
    """
    z_mm = 5.0 if z_mm is None else z_mm
    z_mm = np.arange(len(hu)) * z_mm if np.isscalar(z_mm) else z_mm
    row_mm, column_mm = np.broadcast_to(pixel_mm, 2).tolist()
    _, rows, columns = hu.shape
    corner = [round(-(columns - 1) * column_mm / 2, 4), round(-(rows - 1) * row_mm / 2, 4)]
    attributes = {
        "SOPClassUID": uid.CTImageStorage,
        "SOPInstanceUID": lambda index: generate_uid(),
        "StudyInstanceUID": generate_uid(),
        "SeriesInstanceUID": generate_uid(),
        "FrameOfReferenceUID": generate_uid(),
        "PatientID": uuid.uuid4().hex[:12],
        "Modality": "CT",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "InstanceNumber": lambda index: index + 1,
        "ImagePositionPatient": lambda index: [*corner, round(float(z_mm[index]), 4)],
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [row_mm, column_mm],
        "Rows": rows,
        "Columns": columns,
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PixelRepresentation": 1,
        "RescaleSlope": 1,
        "RescaleIntercept": -1024,
        "PixelData": lambda index: (np.rint(hu[index]) + 1024).astype("<i2").tobytes(),
    }
    series = [Dataset() for _ in hu]
    for dataset in series:
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return set_tags(series, **attributes | tags)


def set_tags(series, **tags):
    """Changes attributes in place, by the rules of `make_datasets`."""
    for index, dataset in enumerate(series):
        for keyword, value in tags.items():
            if (value := value(index) if callable(value) else value) is None:
                dataset.pop(keyword, None)
            else:
                setattr(dataset, keyword, value)
    return series


def transcode_series(series, syntax):
    """Changes the transfer syntax of uncompressed datasets in place."""
    for dataset in series:
        if syntax == uid.RLELossless:
            dataset.compress(syntax, generate_instance_uid=False)
        elif syntax in ENCODERS:
            frames = dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns)
            dataset.PixelData = encapsulate([bytes(ENCODERS[syntax](frame)) for frame in frames])
            dataset["PixelData"].VR = "OB"
        elif syntax == uid.ExplicitVRBigEndian:
            dataset.PixelData = dataset.pixel_array.byteswap().tobytes()
        dataset.file_meta.TransferSyntaxUID = syntax
    return series


def make_enhanced_dataset(series):
    """The series as one Enhanced CT dataset, with its frames in the order given."""

    def make_functional_groups(source, **macros):
        item = Dataset()
        for sequence, keywords in macros.items():
            setattr(item, sequence, set_tags([Dataset()], **{name: source.get(name) for name in keywords}))
        return item

    shared = {
        "PlaneOrientationSequence": ["ImageOrientationPatient"],
        "PixelMeasuresSequence": ["PixelSpacing"],
    }
    per_frame = {
        "PlanePositionSequence": ["ImagePositionPatient"],
        "PixelValueTransformationSequence": ["RescaleSlope", "RescaleIntercept"],
    }
    removed = {keyword: None for keywords in (shared | per_frame).values() for keyword in keywords}
    return set_tags(
        [copy.deepcopy(series[0])],
        SOPClassUID=uid.EnhancedCTImageStorage,
        NumberOfFrames=len(series),
        SharedFunctionalGroupsSequence=[make_functional_groups(series[0], **shared)],
        PerFrameFunctionalGroupsSequence=[make_functional_groups(dataset, **per_frame) for dataset in series],
        PixelData=b"".join(dataset.PixelData for dataset in series),
        **removed,
    )[0]


def save_datasets(directory, series, prefix=""):
    """Writes `series` into `directory`, and returns `directory`."""
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    for index, dataset in enumerate(series):
        pydicom.dcmwrite(directory / f"{prefix}{index:04}.dcm", dataset, enforce_file_format=True)
    return directory


def write_series(directory, hu, z_mm=None, pixel_mm=2.5, syntax=uid.ExplicitVRLittleEndian, **tags):
    """Writes a DICOM series: `write_series(directory, *load_grid(corpus_volume), PatientID="a")`."""
    return save_datasets(directory, transcode_series(make_datasets(hu, z_mm, pixel_mm, **tags), syntax))


def make_nifti(hu, step_mm=5.0, pixel_mm=2.5):
    """A NIfTI image, to be saved with `.to_filename(path)`."""
    return nibabel.Nifti1Image(hu.T, np.diag([-pixel_mm, -pixel_mm, step_mm, 1]))
