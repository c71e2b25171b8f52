"""Streams a request's files to one file on disk: a single file unchanged, and several as a zip.

Client file names thus never become paths, and a detached header can still reference its voxel file.
"""

import asyncio
import posixpath
import shutil
import zipfile
from pathlib import Path
from typing import IO

from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from ctloc_db.errors import UsageError
from ctloc_db.imaging.limits import MIB, check_limit
from ctloc_db.web.limits import Limits

_DEFAULT_FILENAME = "upload"
_MAX_FILENAME_LENGTH = 500
_NO_FILES_MESSAGE = "Send the scan's files as multipart/form-data, or one file as the body."


async def receive_upload(request: Request, directory: Path, limits: Limits) -> tuple[Path, str]:
    """Returns the written file and its client-side name: the file name or the common directory."""
    content_type, options = parse_options_header(request.headers.get("content-type"))
    writer = _UploadWriter(directory, limits.upload_files)
    try:
        multipart = (
            _MultipartReader(options.get(b"boundary", b""), writer)
            if content_type == b"multipart/form-data"
            else None
        )
        if not multipart:
            writer.start_file(_DEFAULT_FILENAME)
        write = multipart.write if multipart else writer.write
        chunks, buffer = request.stream(), bytearray()
        while chunk := await asyncio.wait_for(anext(chunks, b""), limits.stalled_s):
            buffer += chunk
            if len(buffer) >= MIB:
                await run_in_threadpool(write, bytes(buffer))
                buffer.clear()
        await run_in_threadpool(write, bytes(buffer))
    except FormParserError:
        raise UsageError("The multipart body is malformed.") from None
    except TimeoutError:
        raise HTTPException(408, f"The upload stalled: no data for {limits.stalled_s:g} s") from None
    finally:
        writer.close()
    if multipart and not multipart.is_complete:
        raise UsageError("The multipart body is truncated or malformed.")
    if not (writer.names if multipart else writer.path.stat().st_size):
        raise UsageError(_NO_FILES_MESSAGE)
    return writer.path, posixpath.commonpath(list(writer.names)) or f"{len(writer.names)} files"


class _UploadWriter:
    def __init__(self, directory: Path, max_files: int) -> None:
        self.path, self._max_files = directory / "file", max_files
        self.names: dict[str, None] = {}
        self._zip: zipfile.ZipFile | None = None
        self._stream: IO[bytes] | None = None

    def start_file(self, name: str) -> None:
        check_limit("The number of files", len(self.names) + 1, self._max_files)
        name = (
            "".join(filter(str.isprintable, name[-_MAX_FILENAME_LENGTH:])).replace("\\", "/").strip("/")
            or _DEFAULT_FILENAME
        )
        while name in self.names:
            name = f"{len(self.names) + 1}/{name}"
        if self._stream:
            self._stream.close()
        if self.names:
            self._zip = self._zip or self._convert_to_zip()
            self._stream = self._zip.open(name, "w", force_zip64=True)
        else:
            self._stream = self.path.open("xb")
        self.names[name] = None

    def write(self, data: bytes) -> None:
        assert self._stream
        self._stream.write(data)

    def close(self) -> None:
        for resource in (self._stream, self._zip):
            if resource:
                resource.close()

    def _convert_to_zip(self) -> zipfile.ZipFile:
        first_path, self.path = self.path, self.path.with_name("files")
        archive = zipfile.ZipFile(self.path, "x")
        with (
            first_path.open("rb") as source,
            archive.open(next(iter(self.names)), "w", force_zip64=True) as member,
        ):
            shutil.copyfileobj(source, member)
        first_path.unlink()
        return archive


class _MultipartReader:
    """Writes each file part to `writer`, regardless of its field name."""

    def __init__(self, boundary: bytes, writer: _UploadWriter) -> None:
        self._writer = writer
        self._header_name = self._header_value = self._disposition = b""
        self.is_complete = False
        self.write = MultipartParser(
            boundary,
            {
                "on_header_field": self._on_header_field,
                "on_header_value": self._on_header_value,
                "on_header_end": self._on_header_end,
                "on_headers_finished": self._on_headers_finished,
                "on_part_data": lambda data, start, end: writer.write(data[start:end]),
                "on_end": lambda: setattr(self, "is_complete", True),
            },
        ).write

    def _on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header_name = self._header_value = b""

    def _on_headers_finished(self) -> None:
        name = parse_options_header(self._disposition)[1].get(b"filename")
        self._disposition = b""
        if name is None:
            raise UsageError("Every part must be a file (curl: -F file=@PATH). Options go in the query.")
        self._writer.start_file(name.decode(errors="replace"))
