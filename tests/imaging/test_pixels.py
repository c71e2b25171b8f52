"""Transfer syntaxes, stored values, and decoder processes."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate, generate_frames

from ctloc_db.errors import RefusalError
from ctloc_db.imaging import limits
from ctloc_db.imaging.dicom import decoders
from ctloc_db.imaging.read import read_datasets, read_scans
from tests.support.phantom import (
    ENCODERS,
    load_grid,
    make_datasets,
    make_enhanced_dataset,
    make_phantom,
    save_datasets,
    transcode_series,
    write_series,
)
from tests.support.reading import get_outcomes, read_whole_grid

HU = make_phantom(4)
HU[:, 0, :5] = -3024  # negative as stored
EXPECTED_HU = HU.clip(-1024)
COMPRESSED_SYNTAXES = [uid.RLELossless, *ENCODERS]
SYNTAXES = [
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
    *COMPRESSED_SYNTAXES,
]


@pytest.mark.parametrize("syntax", SYNTAXES, ids=lambda syntax: syntax.keyword)
@pytest.mark.parametrize("is_multi_frame", [False, True])
def test_all_syntaxes_decode_to_same_pixels(syntax, is_multi_frame, tmp_path):
    series = transcode_series(
        [make_enhanced_dataset(make_datasets(HU)[::-1])] if is_multi_frame else make_datasets(HU), syntax
    )
    (in_memory,), (on_disk,) = read_datasets(series), read_scans(save_datasets(tmp_path, series))
    assert np.array_equal(read_whole_grid(on_disk), EXPECTED_HU)
    assert np.array_equal(read_whole_grid(in_memory), EXPECTED_HU)
    assert on_disk.fingerprint() == in_memory.fingerprint()
    assert [image.frame for image in on_disk.images] == ([3, 2, 1, 0] if is_multi_frame else [None] * 4)


@pytest.mark.parametrize("option", ["+e1", "+el"])
def test_dcmtk_jpeg_lossless_is_decoded(option, tmp_path):
    uncompressed_file = write_series(tmp_path, HU[:1]) / "0000.dcm"
    try:
        subprocess.run(
            ["dcmcjpeg", option, "+fs", "1", uncompressed_file, tmp_path / "compressed"], check=True
        )
    except FileNotFoundError:
        pytest.skip("needs dcmtk")
    assert np.array_equal(load_grid(tmp_path / "compressed")[0], EXPECTED_HU[:1])


@pytest.mark.parametrize("has_offset_table", [False, True])
def test_multi_fragment_frames_are_decoded(has_offset_table):
    (dataset,) = transcode_series([make_enhanced_dataset(make_datasets(HU))], uid.JPEGLSLossless)
    frames = list(generate_frames(dataset.PixelData, number_of_frames=len(HU)))
    dataset.PixelData = encapsulate(frames, fragments_per_frame=3, has_bot=has_offset_table)
    assert np.array_equal(read_whole_grid(next(read_datasets([dataset]))), EXPECTED_HU)


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.HTJ2KLossless, lambda pixels: imagecodecs.htj2k_encode(pixels, reversible=True)),
        ("1.2.840.10008.1.2.4.110", lambda pixels: imagecodecs.jpegxl_encode(pixels, lossless=True)),
    ],
    ids=["htj2k", "jpeg-xl"],
)
def test_htj2k_and_jpeg_xl_are_decoded(syntax, encode):
    (dataset,) = make_datasets(EXPECTED_HU[:1], PixelRepresentation=0)
    dataset.PixelData = encapsulate([bytes(encode(dataset.pixel_array))])
    dataset.file_meta.TransferSyntaxUID = syntax
    assert np.array_equal(read_whole_grid(next(read_datasets([dataset]))), EXPECTED_HU[:1])


def test_twelve_bit_lossy_jpeg_is_decoded():
    (dataset,) = make_datasets(EXPECTED_HU[:1], BitsStored=12, HighBit=11, PixelRepresentation=0)
    compressed = imagecodecs.jpeg8_encode(dataset.pixel_array, level=100, bitspersample=12)
    dataset.PixelData = encapsulate([bytes(compressed)])
    dataset.file_meta.TransferSyntaxUID = uid.JPEGExtended12Bit
    assert np.abs(read_whole_grid(next(read_datasets([dataset]))) - EXPECTED_HU[:1]).max() <= 2


@pytest.mark.parametrize("is_signed", [0, 1])
def test_unused_high_bits_are_dropped(is_signed):
    stored = (EXPECTED_HU + (0 if is_signed else 1024)).view("u2") & 0x0FFF | 0x4000
    tags = {"BitsStored": 12, "PixelRepresentation": is_signed, "RescaleIntercept": 0 if is_signed else -1024}
    (volume,) = read_datasets(make_datasets(EXPECTED_HU, PixelData=lambda i: stored[i].tobytes(), **tags))
    assert np.array_equal(read_whole_grid(volume), EXPECTED_HU)


def test_padding_range_preserves_tissue_with_same_values():
    hu = EXPECTED_HU.copy()
    hu[:, :3] = np.arange(64) % 20 + 30
    series = make_datasets(hu)
    for dataset in series:
        dataset.add_new("PixelPaddingValue", "SS", 1024 + 49)
        dataset.add_new("PixelPaddingRangeLimit", "SS", 1024 + 30)
    grid = read_whole_grid(next(read_datasets(series)))
    assert (grid[:, :3] == -1024).all()
    assert np.array_equal(grid[:, 3:], EXPECTED_HU[:, 3:])


def test_blank_slice_is_accepted():
    (volume,) = read_datasets(make_datasets(np.zeros((1, 32, 32)), RescaleIntercept=0))
    assert (read_whole_grid(volume) == -1024).all()


@pytest.mark.parametrize(
    "syntax", [uid.ExplicitVRLittleEndian, *COMPRESSED_SYNTAXES], ids=lambda syntax: syntax.keyword
)
def test_truncated_file_affects_only_its_slice(syntax, tmp_path):
    file = write_series(tmp_path, HU, syntax=syntax) / "0002.dcm"
    file.write_bytes(file.read_bytes()[:-900])
    (volume,) = read_scans(tmp_path)
    grid = read_whole_grid(volume)
    assert volume.unreadable == {2: "The pixel data is truncated"}
    assert np.array_equal(grid[[0, 1, 3]], EXPECTED_HU[[0, 1, 3]])
    assert (grid[2] == -1024).all()
    assert get_outcomes(read_scans(file)) == ["unreadable"]
    with pytest.raises(RefusalError, match="truncated"):
        list(volume.read_full([2]))


@pytest.mark.parametrize("syntax", COMPRESSED_SYNTAXES, ids=lambda syntax: syntax.keyword)
def test_corrupt_stream_affects_only_its_slice(syntax):
    series = transcode_series(make_datasets(HU), syntax)
    frame = next(generate_frames(series[1].PixelData, number_of_frames=1))
    series[1].PixelData = encapsulate([frame[: len(frame) // 2]])
    (volume,) = read_datasets(series)
    assert np.array_equal(read_whole_grid(volume)[[0, 2, 3]], EXPECTED_HU[[0, 2, 3]])
    assert list(volume.unreadable) == [1]


def test_refusal_names_unsupported_syntax():
    series = make_datasets(HU)
    for dataset in series:
        dataset.file_meta.TransferSyntaxUID = uid.MPEG2MPML
    with pytest.raises(RefusalError, match=uid.MPEG2MPML) as refusal:
        read_whole_grid(next(read_datasets(series)))
    assert refusal.value.reason == "no-decoder"


def test_decoder_crash_affects_only_current_slice():
    (volume,) = read_datasets(transcode_series(make_datasets(HU), uid.JPEGLSLossless))
    volume.read_grid([0])
    process = decoders.pool.idle[-1].process
    process.send_signal(signal.SIGSTOP)
    threading.Timer(0.3, process.kill).start()
    assert (volume.read_grid([1]) == -1024).all()
    assert "crashed" in volume.unreadable[1]
    assert np.array_equal(read_whole_grid(volume), EXPECTED_HU)
    assert volume.unreadable == {}


def test_decoder_is_terminated_on_timeout(monkeypatch):
    (volume,) = read_datasets(
        transcode_series(make_datasets(make_phantom(1, 1024), pixel_mm=0.5), uid.JPEG2000Lossless)
    )
    monkeypatch.setattr(limits, "DECODE_TIMEOUT_S", 1e-5)
    with pytest.raises(RefusalError, match="hung"):
        read_whole_grid(volume)


def test_dead_idle_decoder_is_replaced():
    (volume,) = read_datasets(transcode_series(make_datasets(HU), uid.JPEGLSLossless))
    volume.read_grid([0])
    for child in decoders.pool.idle:
        child.process.kill()
        child.process.wait()
    assert np.array_equal(read_whole_grid(volume), EXPECTED_HU)


def test_read_grid_is_thread_safe(tmp_path):
    (volume,) = read_scans(write_series(tmp_path, HU, syntax=uid.JPEG2000Lossless))
    index_pairs = [[n % 4, (n + 1) % 4] for n in range(24)]
    with ThreadPoolExecutor(6) as executor:
        assert np.array_equal(list(executor.map(volume.read_grid, index_pairs)), EXPECTED_HU[index_pairs])


def test_script_without_main_guard_decodes_after_fork(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, sys\n"
        "from ctloc_db.imaging.read import read_scans\n"
        "(volume,) = read_scans(sys.argv[1])\n"
        "volume.read_grid(range(4))\n"
        "if os.fork(): os.wait()\n"
        "slow_imports = {'pydicom', 'imagecodecs', 'nibabel', 'requests'} & set(sys.modules)\n"
        "print(volume.read_grid(range(4)).sum(), volume.unreadable, slow_imports)\n"
    )
    directory = write_series(tmp_path / "scan", HU, syntax=uid.JPEGLSLossless)
    process = subprocess.run([sys.executable, script, directory], capture_output=True, text=True, timeout=60)
    assert process.stdout.splitlines() == [f"{EXPECTED_HU.sum()} {{}} set()"] * 2, process.stderr
