"""Looks in a file's bytes for audio that libsndfile would leave out without a word.

These functions move the file's position, so they are for before the decoder starts or after it has ended.
"""

import os
import re
import struct
from typing import BinaryIO

# How a recording starts. Each is too long to turn up in samples by chance.
_STARTS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        rb"RIFF....WAVE",
        rb"RIFX....WAVE",
        rb"RF64....WAVE",
        rb"riff\x2e\x91\xcf\x11",
        rb"NIST_1A\n",
        rb"FORM....AIF[FC]",
        rb"fLaC[\x00\x80]\x00\x00\x22",
        rb"OggS\x00\x02.{20}\x01.(?:\x01vorbis|OpusHead|\x7fFLAC|Speex)",
    )
]
_LONGEST_START, _LONGEST_OGG_PAGE = 36, 2**16
# The name and size that begin a chunk, by the file's first bytes.
_CHUNKS = {b"RIFF": "<4sI", b"RF64": "<4sI", b"RIFX": ">4sI", b"FORM": ">4sI", b"caff": ">4sQ"}
_BLOCK = 2**18


def is_joined(file: BinaryIO) -> bool:
    """Whether a second recording starts inside the file, as after `cat a.ogg b.ogg`."""
    first = _after_tags(file, 0)
    head = _read(file, first, _LONGEST_START)
    return any(
        start.search(_read(file, offset, _BLOCK + _LONGEST_START))
        for start in _STARTS
        if start.match(head)
        for offset in range(first + 1, _size(file), _BLOCK)
    )


def unread_bytes(file: BinaryIO) -> int:
    """How much follows the file's position, once the tags there are passed."""
    return max(_size(file) - _after_tags(file, file.tell()), 0)


def mp3_states_length(file: BinaryIO) -> bool:
    """Without this header in its first frame, the decoder guesses an MP3's length from its size."""
    return bool(re.search(rb"Xing|Info", _read(file, _after_tags(file, 0), 44)))


def ogg_lacks_end(file: BinaryIO) -> bool:
    """Whether the last page is incomplete, or is not marked as the end of its stream."""
    tail = _read(file, max(_size(file) - _LONGEST_OGG_PAGE, 0), _LONGEST_OGG_PAGE)
    _, found, page = tail.rpartition(b"OggS\0")
    if not found:
        return False
    # After the marker come the flags, 20 other bytes, the number of segments, and the size of each.
    if len(page) < 22 or not page[0] & 4:
        return True
    return len(page) < 22 + page[21] + sum(page[22 : 22 + page[21]])


def _after_tags(file: BinaryIO, offset: int) -> int:
    chunk = _CHUNKS.get(_read(file, 0, 4)) if offset else None
    end = _size(file)
    while offset < end and (size := _tag_size(_read(file, offset, _BLOCK), chunk, end - offset)):
        offset += size
    return offset


def _tag_size(data: bytes, chunk: str | None, room: int) -> int:
    """The length of the padding, tag or chunk that `data` starts with, or 0 if it may be audio."""
    if data.startswith(b"\0"):
        return len(data) - len(data.lstrip(b"\0"))
    if chunk and len(data) >= (header := struct.calcsize(chunk)):
        name, size = struct.unpack_from(chunk, data)
        if re.fullmatch(rb"[ -~]{4}", name) and name not in _CHUNKS and header + size <= room:
            return header + size + size % 2
    if re.match(rb"ID3[\x02-\x04]\x00.[\x00-\x7f]{4}", data, re.DOTALL):
        return 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(data[6:10])))
    if data.startswith(b"APETAGEX"):
        return 32 + int.from_bytes(data[12:16], "little")
    if lyrics := re.match(rb"LYRICSBEGIN.*?LYRICS(200|END)", data, re.DOTALL):
        return lyrics.end()
    return 128 if data.startswith(b"TAG") else 0


def _read(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)


def _size(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size
