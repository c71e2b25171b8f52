"""Writes RTSTRUCT and SEG files as planning systems and dcmqi save them."""

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pydicom.pixels import pack_bits


def read_series(directory):
    datasets = (pydicom.dcmread(path) for path in directory.iterdir())
    return sorted((item for item in datasets if item.Modality == "CT"), key=get_z_mm)


def get_z_mm(image):
    return float(image.ImagePositionPatient[2])


def make_item(**attributes):
    item = Dataset()
    item.update(attributes)
    return item


def write_rtstruct(path, series, rois, types=(), frame_uid=None):
    """`rois` maps a name to the indices of the slices of `series` that have a circular contour."""
    first, types = series[0], dict(types)
    frame_uid = frame_uid or first.FrameOfReferenceUID
    images = [
        make_item(ReferencedSOPClassUID=image.SOPClassUID, ReferencedSOPInstanceUID=image.SOPInstanceUID)
        for image in series
    ]
    referenced_series = make_item(SeriesInstanceUID=first.SeriesInstanceUID, ContourImageSequence=images)
    study = make_item(
        ReferencedSOPInstanceUID=first.StudyInstanceUID, RTReferencedSeriesSequence=[referenced_series]
    )
    angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)

    def make_contour(index):
        points = [20 * np.cos(angles), 20 * np.sin(angles), np.full(12, get_z_mm(series[index]))]
        return make_item(
            ContourImageSequence=[images[index]],
            ContourGeometricType="CLOSED_PLANAR",
            NumberOfContourPoints=12,
            ContourData=np.round(points, 2).T.ravel().tolist(),
        )

    numbered = list(enumerate(rois, 3))
    dataset = make_item(
        SpecificCharacterSet="ISO_IR 100",
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=uid.generate_uid(),
        Modality="RTSTRUCT",
        PatientID=first.PatientID,
        StudyInstanceUID=first.StudyInstanceUID,
        SeriesInstanceUID=uid.generate_uid(),
        ReferencedFrameOfReferenceSequence=[
            make_item(FrameOfReferenceUID=frame_uid, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=[
            make_item(ROINumber=number, ReferencedFrameOfReferenceUID=frame_uid, ROIName=name)
            for number, name in numbered
        ],
        ROIContourSequence=[
            make_item(ReferencedROINumber=number, ContourSequence=list(map(make_contour, rois[name]))[::-1])
            for number, name in numbered[::-1]
        ],
        RTROIObservationsSequence=[
            make_item(ReferencedROINumber=number, RTROIInterpretedType=types.get(name, "ORGAN"))
            for number, name in numbered
        ],
    )
    return save_dataset(dataset, path, uid.ImplicitVRLittleEndian)


def write_seg(path, series, labels, segments, kind, syntax):
    """`labels` numbers `segments` from 1. Each is a label, and optionally a coded side after a comma."""
    first, frames, frame_groups, descriptions = series[0], [], [], []
    for number, segment in enumerate(segments, 1):
        label, _, side = segment.partition(",")
        code = make_item(CodeMeaning=label)
        code.SegmentedPropertyTypeModifierCodeSequence = [make_item(CodeMeaning=side)] if side else []
        descriptions.append(
            make_item(SegmentNumber=number, SegmentLabel=label, SegmentedPropertyTypeCodeSequence=[code])
        )
    numbers = range(1, len(segments) + 1)
    for number in [None] if kind == "LABELMAP" else numbers:
        pixels = labels if number is None else (labels == number) * np.uint8(1 if kind == "BINARY" else 200)
        for index in np.flatnonzero(pixels.any(axis=(1, 2)))[::-1]:
            position = make_item(ImagePositionPatient=series[index].ImagePositionPatient)
            groups = make_item(PlanePositionSequence=[position])
            if number:
                groups.SegmentIdentificationSequence = [make_item(ReferencedSegmentNumber=number)]
            frames.append(pixels[index])
            frame_groups.append(groups)
    shared_groups = make_item(
        PlaneOrientationSequence=[make_item(ImageOrientationPatient=first.ImageOrientationPatient)],
        PixelMeasuresSequence=[make_item(PixelSpacing=first.PixelSpacing)],
    )
    bit_count = 1 if kind == "BINARY" else 8
    dataset = make_item(
        SOPClassUID=uid.SegmentationStorage,
        SOPInstanceUID=uid.generate_uid(),
        Modality="SEG",
        FrameOfReferenceUID=first.FrameOfReferenceUID,
        ReferencedSeriesSequence=[make_item(SeriesInstanceUID=first.SeriesInstanceUID)],
        SegmentationType=kind,
        MaximumFractionalValue=255,
        SegmentSequence=descriptions,
        SharedFunctionalGroupsSequence=[shared_groups],
        PerFrameFunctionalGroupsSequence=frame_groups,
        NumberOfFrames=len(frames),
        Rows=first.Rows,
        Columns=first.Columns,
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        PixelRepresentation=0,
        BitsAllocated=bit_count,
        BitsStored=bit_count,
        HighBit=bit_count - 1,
        PixelData=pack_bits(np.array(frames)) if bit_count == 1 else np.array(frames).tobytes(),
    )
    return save_dataset(dataset, path, syntax)


def save_dataset(dataset, path, syntax):
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian if syntax.is_compressed else syntax
    if syntax.is_compressed:
        dataset.compress(syntax)
    dataset.save_as(path, enforce_file_format=True)
    return path
