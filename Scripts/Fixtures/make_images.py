"""Writes images of many kinds, and what DALI's decoder makes of them, to Tests/Data/Pipeline/Decoder.

It needs DALI 1.53, Pillow, and libjpeg-turbo's cjpeg on the path.
"""

import io
import struct
import subprocess
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from nvidia.dali import Pipeline, fn, types
from PIL import Image

FOLDER = Path(__file__).resolve().parents[2] / "Tests/Data/Pipeline/Decoder"
JPEG_SIZE = (19, 21)
PNG_SIZE = (9, 11)
ADAM7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
VARIANTS: dict[str, dict[str, Any]] = {
    "rgb": {"output_type": types.RGB},
    "bgr": {"output_type": types.BGR},
    "gray": {"output_type": types.GRAY},
    "ycbcr": {"output_type": types.YCbCr},
    "any": {"output_type": types.ANY_DATA},
    "fast": {"use_fast_idct": True},
}

random = np.random.default_rng(1)


def noise(size: tuple[int, int], channels: int, bits: int = 8) -> NDArray[np.int64]:
    return random.integers(0, 1 << bits, (*size, channels))


def pillow_jpeg(mode: str, **options: Any) -> bytes:
    file = io.BytesIO()
    pixels = noise(JPEG_SIZE, len(mode)).astype(np.uint8)
    Image.frombytes(mode, JPEG_SIZE[::-1], pixels.tobytes()).save(file, "JPEG", **options)
    return file.getvalue()


def cjpeg(*options: str, size: tuple[int, int] = JPEG_SIZE) -> bytes:
    portable: bytes = b"P6 %d %d 255\n" % size[::-1] + noise(size, 3).astype(np.uint8).tobytes()
    return subprocess.run(["cjpeg", *options], input=portable, capture_output=True, check=True).stdout


def jpegs() -> dict[str, bytes]:
    rotated = Image.Exif()
    rotated[0x0112] = 6
    cmyk = pillow_jpeg("CMYK")
    adobe = cmyk.index(b"Adobe")
    return {
        "444": cjpeg("-sample", "1x1"),
        "422": cjpeg("-sample", "2x1"),
        "420": cjpeg("-sample", "2x2"),
        "440": cjpeg("-sample", "1x2"),
        "411": cjpeg("-sample", "4x1"),
        "narrow": cjpeg("-sample", "2x2", size=(19, 3)),
        "grey": cjpeg("-grayscale"),
        "rgb": cjpeg("-rgb"),
        "optimized": cjpeg("-optimize"),
        "progressive": cjpeg("-progressive"),
        "restarts": cjpeg("-restart", "1B"),
        "arithmetic": cjpeg("-arithmetic"),
        "trailing": cjpeg() + b"bytes after the end",
        "exif": pillow_jpeg("RGB", exif=rotated),
        "cmyk": cmyk,
        "cmyk_plain": cmyk[: adobe - 4] + cmyk[adobe + 12 :],
        "ycck": cmyk[: adobe + 11] + b"\2" + cmyk[adobe + 12 :],
    }


def chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(colour_type: int, bits: int, extra: bytes = b"", *, interlaced: bool = False) -> bytes:
    pixels = noise(PNG_SIZE, {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[colour_type], bits)
    pixels[0, 0] = 1  # The colour that tRNS makes transparent.
    rows = b""
    for top, left, down, across in ADAM7 if interlaced else [(0, 0, 1, 1)]:
        for row in pixels[top::down, left::across]:
            rows += b"\0" + np.packbits(row.reshape(-1, 1) >> np.arange(bits)[::-1] & 1).tobytes()
    header = struct.pack(">IIBBBBB", *PNG_SIZE[::-1], bits, colour_type, 0, 0, interlaced)
    palette = chunk(b"PLTE", random.bytes(3 << bits)) if colour_type == 3 else b""
    chunks = chunk(b"IHDR", header) + palette + extra + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks


def pngs() -> dict[str, bytes]:
    return {
        **{f"grey{bits}": png(0, bits) for bits in (1, 2, 4, 8, 16)},
        **{f"palette{bits}": png(3, bits) for bits in (1, 4, 8)},
        **{f"rgb{bits}": png(2, bits) for bits in (8, 16)},
        **{f"rgba{bits}": png(6, bits) for bits in (8, 16)},
        "grey_alpha": png(4, 8),
        "interlaced": png(2, 8, interlaced=True),
        "grey_trns": png(0, 8, chunk(b"tRNS", b"\0\1")),
        "rgb_trns": png(2, 8, chunk(b"tRNS", b"\0\1" * 3)),
        "palette_trns": png(3, 4, chunk(b"tRNS", random.bytes(9))),
        "gamma": png(2, 8, chunk(b"gAMA", struct.pack(">I", 45455))),
        "trailing": png(2, 8) + b"bytes after the end",
    }


def decode(file: bytes, arguments: dict[str, Any]) -> NDArray[np.uint8]:
    pipeline = Pipeline(batch_size=1, num_threads=1, device_id=None, prefetch_queue_depth=1)
    with pipeline:
        source = fn.external_source(lambda: [np.frombuffer(file, np.uint8)])
        pipeline.set_outputs(fn.decoders.image(source, **arguments))
    return np.array(pipeline.run()[0][0])


def expected(name: str, file: bytes, variant: str) -> NDArray[np.uint8]:
    """DALI's result, except in two cases where it disagrees with its own RGB."""
    if (name, variant) == ("rgba16.png", "any"):
        return np.array(Image.open(io.BytesIO(file)))
    if name.startswith(("cmyk", "ycck")) and variant == "ycbcr":
        lossless = io.BytesIO()
        Image.fromarray(decode(file, VARIANTS["rgb"])).save(lossless, "PNG")
        file = lossless.getvalue()
    return decode(file, VARIANTS[variant])


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    files = {f"{name}.jpg": file for name, file in jpegs().items()}
    files |= {f"{name}.png": file for name, file in pngs().items()}
    for name, file in files.items():
        (FOLDER / name).write_bytes(file)
    for variant in VARIANTS:
        # Each image's three extents, which are small, and then its pixels, in the order of the files' names.
        images = [expected(name, files[name], variant) for name in sorted(files)]
        (FOLDER / f"{variant}.bin").write_bytes(b"".join(bytes(image.shape) + image.tobytes() for image in images))

    (FOLDER / "12bit.jpeg").write_bytes(cjpeg("-precision", "12"))


if __name__ == "__main__":
    main()
